//! Writing a member's settings from a list of its peers, as etcd starts, where nobody has run `init`.
//!
//! A member without settings asks all its peers for them, and answers such questions meanwhile. The founder whose name
//! comes first draws new ones, but only once every other founder has said that it has none. So a founder that has lost
//! its disk finds its old cluster as long as any other has kept its own. One that founded alone has nobody to ask.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hedgerow_net::{AdminConnection, ConnectionConfig, Endpoint, Event, HostKeys, Mesh, Principal};
use hedgerow_replica::MemberId;
use hedgerow_settings::SettingsFile;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::introduction::{FoundingPlan, Introduction, Welcome};
use super::protocol::{Answer, Failure, Question, encode, receive};
use crate::cluster::{NodeDirectory, Settings};
use crate::{Cause, Engine, Error, Member};

/// A peer that has no quorum takes three seconds to say so.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const ROUND_PAUSE: Duration = Duration::from_millis(100);

/// What a member is told of its cluster by etcd's flags.
#[derive(Clone, Debug)]
pub struct Bootstrap {
    /// This member.
    pub me: Member,
    /// The members to ask, which are the founders of a new cluster. This one is among them.
    pub members: Vec<Member>,
    /// What the founders share. `None` if this member is to join a cluster that runs.
    pub founding_token: Option<String>,
    /// Where it listens for peers.
    pub peer_listen: String,
}

impl Bootstrap {
    /// Whether the member in `directory` has its settings.
    pub fn is_done(directory: &Path) -> bool {
        NodeDirectory::exists(directory)
    }

    /// Whether its peers have keys for their hosts, and not from the cluster's own authority.
    pub fn has_host_keys(directory: &Path) -> Result<bool, Error> {
        Ok(NodeDirectory::read(directory)?.settings.host_keys.is_some())
    }

    /// Has a member that has its settings use these keys from now on. Its `address` tells the administrator where it is.
    pub fn update(directory: &Path, keys: HostKeys, address: Option<&str>) -> Result<(), Error> {
        let NodeDirectory { settings: old, me, .. } = NodeDirectory::read(directory)?;
        let mut settings = Settings { host_keys: Some(keys), ..old };
        if let Some(address) = address {
            let me = Member::new(&me.name, address)?.with_id(me.id);
            settings
                .members
                .retain(|it| it.id != me.id && !it.address.eq_ignore_ascii_case(address));
            settings.members.push(me);
            settings.members.sort_by(|a, b| a.name.cmp(&b.name));
        }
        NodeDirectory::write_alone(directory, &settings)
    }

    /// Gets the settings, however long its peers take, and writes them into `directory`.
    pub async fn run(self, directory: &Path, keys: HostKeys) -> Result<(), Error> {
        Member::check_list(&self.members).map_err(Error::settings)?;
        let config = ConnectionConfig {
            cluster: ConnectionConfig::ANY_CLUSTER,
            private: 0,
            ..self.draw_settings().connection_config()
        };
        let endpoint = Endpoint::with_host_keys(config, Principal::Administrator, keys.clone())?;
        let listener = TcpListener::bind(&self.peer_listen).await.map_err(|cause| {
            let attempted = format!("cannot listen for peers on {}", self.peer_listen);
            Error::Network(Cause::within(&attempted, cause))
        })?;
        let (mesh, callers) = Mesh::start(endpoint, listener);
        let settings = tokio::select! {
            settings = self.find_settings(mesh.endpoint()) => settings,
            never = answer_as_blank(callers, self.plan()) => match never {},
        };
        mesh.close().await;
        NodeDirectory::write_alone(directory, &Settings { host_keys: Some(keys), ..settings? })
    }

    fn founders(&self) -> Vec<&Member> {
        let mut founders = Vec::from_iter(&self.members);
        founders.sort_by_key(|member| member.name());
        founders
    }

    fn plan(&self) -> Option<FoundingPlan> {
        let founders = self.founders().into_iter().map(Member::to_string).collect();
        Some(FoundingPlan { founders, token: self.founding_token.clone()? })
    }

    fn draw_settings(&self) -> Settings {
        let founders = self.founders().into_iter().map(|it| it.with_id(MemberId(rand::random())));
        Settings::new(rand::random(), rand::random(), Engine::default(), founders.collect())
            .for_member(self.me.name(), true)
    }

    async fn find_settings(&self, endpoint: Arc<Endpoint>) -> Result<Settings, Error> {
        let (plan, mut last_obstacles) = (self.plan(), Vec::new());
        let may_draw = plan.is_some() && self.founders().first() == Some(&&self.me);
        loop {
            let (mut answers, mut obstacles) = (self.ask_peers(&endpoint), Vec::new());
            while let Some(Ok((peer, answer))) = answers.join_next().await {
                match answer {
                    Ok(Welcome::Settings(text)) => {
                        let file = SettingsFile::new(&format!("what {peer} has sent"), &text);
                        return Settings::parse(&file).map_err(Error::settings);
                    }
                    Ok(Welcome::Blank(theirs)) if may_draw && theirs == plan => {}
                    Ok(Welcome::Blank(Some(theirs)))
                        if plan.as_ref().is_some_and(|it| *it != theirs) =>
                    {
                        obstacles
                            .push(format!("{peer} has another list of founders, or another token"));
                    }
                    Ok(Welcome::Blank(_)) => obstacles.push(format!("{peer} has no cluster yet")),
                    Err(Failure::Final(why)) => {
                        return Err(Error::refused(format!("{peer} refuses this member: {why}")));
                    }
                    Err(failure) => obstacles.push(format!("{peer}: {failure}")),
                }
            }
            if may_draw && obstacles.is_empty() {
                tracing::info!("no founder has a cluster, so this one draws a new id");
                return Ok(self.draw_settings());
            }
            obstacles.sort();
            if obstacles != last_obstacles {
                tracing::info!(
                    why = obstacles.join("; "),
                    "this member has no data, and waits for its peers"
                );
                last_obstacles = obstacles;
            }
            tokio::time::sleep(ROUND_PAUSE).await;
        }
    }

    fn ask_peers(&self, endpoint: &Arc<Endpoint>) -> JoinSet<(Member, Result<Welcome, Failure>)> {
        let (name, address) = (self.me.name().into(), self.me.address().into());
        let question = Question::Introduce(Introduction { name, address });
        let ask = |peer: &Member| {
            let (peer, endpoint, question) = (peer.clone(), endpoint.clone(), question.clone());
            // No certificate names an id, so any will do.
            let route = hedgerow_net::Member {
                id: 0,
                name: peer.name().into(),
                address: peer.address().into(),
            };
            async move {
                let answer =
                    timeout(ANSWER_TIMEOUT, super::ask(&endpoint, &route, &question)).await;
                let answer =
                    answer.unwrap_or(Err(Failure::Passing("it did not answer in time".into())));
                let malformed = |_| Failure::Passing("its answer is malformed".into());
                (peer, answer.and_then(|it| postcard::from_bytes(&it).map_err(malformed)))
            }
        };
        self.members.iter().filter(|&member| *member != self.me).map(ask).collect()
    }
}

async fn answer_as_blank(
    mut events: mpsc::Receiver<Event>,
    plan: Option<FoundingPlan>,
) -> Infallible {
    let answer = async |mut connection: Box<AdminConnection>, plan| {
        let answer: Answer = match receive(&mut connection, ANSWER_TIMEOUT).await? {
            Question::Introduce(_) => Ok(encode(&Welcome::Blank(plan)).into()),
            _ => Err(Failure::Passing("it has no cluster yet".into())),
        };
        connection.send(&encode(&answer)).await
    };
    let mut conversations = JoinSet::new();
    while let Some(event) = events.recv().await {
        while conversations.try_join_next().is_some() {}
        if let Event::Admin(connection) = event {
            conversations.spawn(answer(connection, plan.clone()));
        }
    }
    std::future::pending().await
}
