//! The list of members, changes to it, and moving the lead.

use std::net::IpAddr;
use std::time::Duration;

use hedgerow::drop_in::{self, MemberChange, Refusal};
use hedgerow::{Engine, MemberStatus, Status};
use hedgerow_etcd::proto::{
    Done, Member, MemberAddRequest, MemberAddResponse, MemberList, MemberListRequest,
    MemberRequest, MoveLeaderRequest,
};
use hedgerow_etcd::{Code, Error, Op};
use tokio::time::{sleep, timeout};
use url::{Host, Url};

use super::caller::Caller;
use super::{RETRY_PAUSE, Server};

/// How long a promotion or a new leader may take to show.
const EFFECT_TIMEOUT: Duration = Duration::from_secs(30);
const EFFECT_POLL: Duration = Duration::from_millis(10);

/// How often a change is made again, after another has come first.
const OVERTAKINGS_MAX: usize = 8;

/// What the URLs of a cluster's peers are like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerUrls {
    /// They are `https`, and peers show their operator's certificates.
    Secure,
    /// They are `http`, and peers prove nothing. So all are on loopback.
    Loopback,
}

impl PeerUrls {
    /// The `HOST:PORT` in a peer's URL, or why it cannot be one.
    pub fn address(self, url: &str) -> Result<String, String> {
        let malformed = || format!("the peer URL {url:?} must be https://HOST:PORT");
        let parsed =
            Url::parse(url.trim()).ok().filter(|it| it.path() == "/").ok_or_else(malformed)?;
        let (host, port) =
            parsed.host().zip(parsed.port_or_known_default()).ok_or_else(malformed)?;
        let is_loopback = match host {
            Host::Domain(name) => name == "localhost",
            Host::Ipv4(address) => address.is_loopback(),
            Host::Ipv6(address) => IpAddr::from(address).to_canonical().is_loopback(),
        };
        match (self, parsed.scheme()) {
            (Self::Secure, "https") => Ok(format!("{host}:{port}")),
            (Self::Loopback, "http" | "https") if is_loopback => Ok(format!("{host}:{port}")),
            (Self::Loopback, "http" | "https") => Err(format!(
                "the peer URL {url} is beyond loopback, where peers must use mutual TLS; give every member \
                 https:// peer URLs, --peer-cert-file, --peer-key-file and --peer-trusted-ca-file"
            )),
            _ => Err(malformed()),
        }
    }
}

/// Tools take a cluster without a leader for broken, and Rabia never has one. So a voter may stand in.
pub(super) fn leader_of(status: &Status) -> Option<&MemberStatus> {
    let leads = |it: &&MemberStatus| {
        status.leader.as_ref().map_or(it.voter && it.reachable, |name| *name == it.name)
    };
    status.members.iter().find(leads).filter(|_| status.quorum)
}

fn find(status: &Status, id: u64) -> Result<&MemberStatus, Error> {
    status.members.iter().find(|member| member.number() == id).ok_or(Error::NO_MEMBER)
}

fn only_address(peer_urls: PeerUrls, urls: &[String]) -> Result<String, Error> {
    let [url] = urls else {
        return Err(if urls.is_empty() {
            Error::BAD_MEMBER_URLS
        } else {
            Error::malformed("a member has one peer URL")
        });
    };
    match Url::parse(url).is_ok_and(|it| it.has_host()) {
        true => peer_urls.address(url).map_err(Error::malformed),
        false => Err(Error::BAD_MEMBER_URLS),
    }
}

impl Server {
    pub(super) async fn announce(&self, urls: Vec<String>) {
        let me = Member { id: self.me, client_ur_ls: urls, ..Default::default() };
        // The query lets later ones be answered without a quorum.
        for op in [Op::Announce, Op::Ping] {
            while self.revision(op, &Caller::default(), &me).await.is_err() {
                sleep(RETRY_PAUSE).await;
            }
        }
        // Scripts and test containers wait for these words of etcd's.
        tracing::info!("ready to serve client requests");
    }

    fn show(&self, member: &MemberStatus) -> Member {
        let is_plain = self.terms.peer_urls == Some(PeerUrls::Loopback);
        let id = member.number();
        Member {
            id,
            name: if member.is_unstarted() { String::new() } else { member.name.clone() },
            peer_ur_ls: vec![format!(
                "{}://{}",
                if is_plain { "http" } else { "https" },
                member.address
            )],
            client_ur_ls: self.view.gauges.borrow().urls.get(&id).cloned().unwrap_or_default(),
            // One that is to vote is shown as it was asked for, until it starts and catches up.
            is_learner: member.learner || !(member.voter || member.is_unstarted()),
        }
    }

    fn list(&self, status: &Status) -> MemberList {
        let mut members = Vec::from_iter(status.members.iter().map(|member| self.show(member)));
        members.sort_by_key(|member| member.id);
        MemberList { header: None, members }
    }

    /// It has every change that was answered before, and the caller has passed the `check`.
    async fn current_status(&self, check: Op, caller: &Caller) -> Result<Status, Error> {
        self.revision(check, caller, &()).await?;
        self.node.status().await.ok_or(Error::STOPPED)
    }

    pub(super) async fn members(
        &self,
        caller: &Caller,
        request: MemberListRequest,
    ) -> Result<MemberList, Error> {
        if request.linearizable {
            self.check_not_learner().await?;
            return Ok(self.list(&self.current_status(Op::MayEnter, caller).await?));
        }
        self.check_login(caller).await?;
        Ok(self.list(&self.node.status().await.ok_or(Error::STOPPED)?))
    }

    /// Lets a caller change the members, unless that takes keys which only the administrator can make.
    async fn begin_change(
        &self,
        caller: &Caller,
        instead: &str,
    ) -> Result<(PeerUrls, Status), Error> {
        match (self.terms.peer_urls, self.current_status(Op::MayAdminister, caller).await) {
            (_, Err(denial)) if denial.code != Code::UNAVAILABLE => Err(denial),
            (None, _) => Err(Error::new(Code::UNIMPLEMENTED, instead)),
            (Some(peer_urls), status) => Ok((peer_urls, status?)),
        }
    }

    async fn change(&self, change: MemberChange) -> Result<(), Error> {
        for _ in 0..OVERTAKINGS_MAX {
            return Err(match drop_in::change_members(&self.node, change.clone()).await? {
                Ok(()) => return Ok(()),
                Err(Refusal::Overtaken) => continue,
                Err(Refusal::Unknown) => Error::NO_MEMBER,
                Err(Refusal::Taken(_)) => Error::PEER_URL_EXISTS,
                Err(Refusal::LastVoter) => Error::TOO_FEW_STARTED,
                Err(refusal @ Refusal::NoQuorum { .. }) => {
                    tracing::warn!(%refusal, "refused a change of the members");
                    Error::UNHEALTHY
                }
                Err(refusal) => Error::new(Code::FAILED_PRECONDITION, refusal),
            });
        }
        Err(Error::TOO_MANY_REQUESTS)
    }

    async fn changed_status(&self, change: MemberChange) -> Result<Status, Error> {
        self.change(change).await?;
        self.current_status(Op::Ping, &Caller::default()).await.map_err(Error::after_effects)
    }

    /// Polls until the status shows an effect.
    async fn until(&self, has_effect: impl Fn(&Status) -> bool) -> Result<Status, Error> {
        let poll = async {
            loop {
                match self.node.status().await.ok_or(Error::STOPPED)? {
                    status if has_effect(&status) => return Ok(status),
                    _ => sleep(EFFECT_POLL).await,
                }
            }
        };
        timeout(EFFECT_TIMEOUT, poll).await.unwrap_or(Err(Error::TIMED_OUT))
    }

    pub(super) async fn add_member(
        &self,
        caller: &Caller,
        request: MemberAddRequest,
    ) -> Result<MemberAddResponse, Error> {
        let (peer_urls, _) = self.begin_change(caller, "run `hedgerow member add`").await?;
        let (id, address) = (rand::random(), only_address(peer_urls, &request.peer_ur_ls)?);
        let change =
            MemberChange::add(id, &address, request.is_learner).map_err(Error::malformed)?;
        let status = self.changed_status(change).await?;
        let member = Some(self.show(find(&status, id)?));
        Ok(MemberAddResponse { header: None, member, members: self.list(&status).members })
    }

    pub(super) async fn remove_member(
        &self,
        caller: &Caller,
        request: MemberRequest,
    ) -> Result<MemberList, Error> {
        let (_, mut status) = self.begin_change(caller, "run `hedgerow member remove`").await?;
        self.change(MemberChange::remove(find(&status, request.id)?)).await?;
        // This member may be the one, and can then ask nothing more.
        status.members.retain(|member| member.number() != request.id);
        Ok(self.list(&status))
    }

    pub(super) async fn update_member(
        &self,
        caller: &Caller,
        request: MemberRequest,
    ) -> Result<MemberList, Error> {
        let instead = "run `hedgerow member add` and `hedgerow member remove`";
        let (peer_urls, status) = self.begin_change(caller, instead).await?;
        let address = only_address(peer_urls, &request.peer_ur_ls)?;
        let change =
            MemberChange::update(find(&status, request.id)?, &address).map_err(Error::malformed)?;
        Ok(self.list(&self.changed_status(change).await?))
    }

    pub(super) async fn promote_member(
        &self,
        caller: &Caller,
        request: MemberRequest,
    ) -> Result<MemberList, Error> {
        let instead = "a member from `hedgerow member add` gets its vote by itself";
        let (_, status) = self.begin_change(caller, instead).await?;
        let learner = find(&status, request.id)?;
        if !self.show(learner).is_learner {
            return Err(Error::NOT_LEARNER);
        } else if !learner.reachable || learner.lagging {
            return Err(Error::LEARNER_NOT_READY);
        }
        self.change(MemberChange::promote(learner)).await?;
        let has_vote = |status: &Status| find(status, request.id).is_ok_and(|it| it.voter);
        Ok(self.list(&self.until(has_vote).await?))
    }

    pub(super) async fn move_leader(
        &self,
        caller: &Caller,
        request: MoveLeaderRequest,
    ) -> Result<Done, Error> {
        let status = self.current_status(Op::MayAdminister, caller).await?;
        if status.engine.parse() == Ok(Engine::Rabia) {
            return Err(Error::new(
                Code::FAILED_PRECONDITION,
                "rabia has no leader, so any member can be stopped",
            ));
        } else if leader_of(&status).is_none_or(|leader| leader.number() != self.me) {
            return Err(Error::NOT_LEADER);
        }
        let heir = find(&status, request.target_id).ok().filter(|it| it.voter && it.reachable);
        let heir = heir.ok_or(Error::BAD_TRANSFEREE)?;
        drop_in::nominate(&self.node, heir).await?;
        self.until(|status| status.leader.as_ref() == Some(&heir.name)).await?;
        Ok(Done::default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_url_without_certificates_must_be_on_loopback() {
        for (url, address) in
            [("http://localhost:2380", "localhost:2380"), (" http://[::1]:80/ ", "[::1]:80")]
        {
            assert_eq!(PeerUrls::Loopback.address(url).as_deref(), Ok(address));
            assert!(PeerUrls::Secure.address(url).unwrap_err().contains("must be https://"));
        }
        for url in
            ["https://10.0.0.1:2380", "https://0.0.0.0:2380", "https://localhost.example:2380"]
        {
            assert!(PeerUrls::Loopback.address(url).unwrap_err().contains("--peer-cert-file"));
            assert_eq!(PeerUrls::Secure.address(url).as_deref(), Ok(&url[8..]));
        }
    }
}
