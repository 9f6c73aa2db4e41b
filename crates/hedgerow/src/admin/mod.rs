//! What the holder of the administrator's key can do to a running cluster.

mod backup;
mod backup_file;
mod backup_stream;
mod bootstrap;
mod founding;
mod introduction;
mod membership;
mod protocol;
mod renewal;
mod response_times;
mod restore;
mod service;
mod signed;
mod skipping;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hedgerow_net::{AdminConnection, Endpoint, KeyFiles, Principal};
use hedgerow_replica::{Contact, LightClient, MemberId, REQUEST_TIMEOUT};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

pub use self::backup::Backup;
pub use self::backup_file::{BackupFile, BackupWriter};
pub use self::backup_stream::BackupStream;
pub use self::bootstrap::Bootstrap;
use self::protocol::{Answer, Failure, Question};
pub use self::renewal::renew;
use self::response_times::ResponseTimes;
pub use self::restore::{
    VerifiedBackup, open_backup, restore, restore_by, restore_from, verify_backup,
};
pub(crate) use self::service::Service;
use crate::cluster::{ADMINISTRATOR, CLUSTER_FILE, Hex, Settings};
use crate::{Cause, Client, Error, Member, Status};

/// How long a refusal that may pass is given to do so.
const PATIENCE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Acts on the cluster whose directory [`init`](crate::init) wrote, with the keys in it.
pub struct Administrator {
    directory: PathBuf,
    settings: Settings,
    endpoint: Arc<Endpoint>,
    response_times: ResponseTimes,
}

impl std::fmt::Debug for Administrator {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Administrator").finish_non_exhaustive()
    }
}

/// Each member of the latest epoch that any has reached, and its answer.
#[derive(Default)]
struct Survey {
    answers: Vec<(hedgerow_net::Member, Result<Status, Error>)>,
    /// Under HotStuff, what shows that they are the members.
    light_client: Option<LightClient>,
    /// The status with the latest epoch, even from a member that has replaced the one that was asked.
    latest: Option<Status>,
}

/// A member that has answered a survey.
struct Reached {
    route: hedgerow_net::Member,
    status: Status,
}

impl Survey {
    fn members(&self) -> impl Iterator<Item = Contact> {
        let contact = |hedgerow_net::Member { id, name, address }| Contact {
            id: MemberId(id),
            name,
            address,
            key: None,
        };
        self.answers.iter().map(|(route, _)| route.clone()).map(contact)
    }

    fn find(&self, name: &str) -> Result<Contact, Error> {
        self.members().find(|member| member.name == name.trim()).ok_or_else(|| {
            let names = Vec::from_iter(self.members().map(|member| member.name)).join(", ");
            Error::refused(format!("there is no member {name:?}, only {names}"))
        })
    }

    fn reached(&self) -> impl Iterator<Item = Reached> {
        let reached =
            |(route, answer): (_, Result<_, _>)| Some(Reached { route, status: answer.ok()? });
        self.answers.iter().cloned().filter_map(reached)
    }

    fn learners(&self) -> Vec<String> {
        if let Some(light_client) = &self.light_client {
            return light_client.latest().learners.iter().map(|it| it.name.clone()).collect();
        }
        let latest = self.reached().map(|it| it.status).max_by_key(|status| status.epoch);
        latest
            .into_iter()
            .flat_map(|it| it.members)
            .filter(|it| !it.voter)
            .map(|it| it.name)
            .collect()
    }

    fn ready(&self) -> Vec<Reached> {
        self.reached().filter(|member| member.status.ready).collect()
    }
}

/// Asks every member of the cluster in `directory` for its status, with the administrator's key.
/// One that is silent for two seconds counts as unreachable, or for longer if the others' answers show
/// slow links or none comes. Each answer is one member's word, but its
/// [conflicts](Status::conflicts) have been checked.
pub async fn survey(
    directory: impl AsRef<Path>,
) -> Result<Vec<(Member, Result<Status, Error>)>, Error> {
    let Survey { answers, .. } = Administrator::open(directory)?.survey().await;
    answers
        .into_iter()
        .map(|(it, answer)| Ok((Member::new(&it.name, &it.address)?, answer)))
        .collect()
}

impl Administrator {
    /// Reads the settings and the administrator's key in `directory`.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self, Error> {
        let directory = directory.as_ref().to_owned();
        let settings = Settings::read_private(&directory.join(CLUSTER_FILE))?;
        let keys = KeyFiles::within(&directory, ADMINISTRATOR);
        let endpoint = settings.endpoint(Principal::Administrator, keys)?.into();
        Ok(Self { directory, settings, endpoint, response_times: ResponseTimes::default() })
    }

    /// Refuses what takes the cluster's own authority, if its members have certificates from another.
    fn check_has_authority(settings: &Settings) -> Result<(), Error> {
        let advice = "these members have their operator's certificates; use `etcdctl member`, and \
                      renew the certificates with their authority";
        if settings.host_keys.is_some() { Err(Error::refused(advice)) } else { Ok(()) }
    }

    /// As [`Node::propose`](crate::Node::propose), through any member that is ready. Under HotStuff,
    /// the default client's key signs it.
    pub async fn propose(&self, command: impl Into<Vec<u8>>) -> Result<Vec<u8>, Error> {
        if self.settings.signing.is_some() {
            return Ok(Client::connect(&self.directory).await?.propose(command).await?);
        }
        let members = self.survey_quorum().await?.ready();
        self.insist(&members, &Question::Command(command.into()), false).await
    }

    /// As [`Node::query`](crate::Node::query).
    pub async fn query(&self, query: impl Into<Vec<u8>>) -> Result<Vec<u8>, Error> {
        if self.settings.signing.is_some() {
            return Ok(Client::connect(&self.directory).await?.query(query).await?);
        }
        let members = self.survey_quorum().await?.ready();
        self.insist(&members, &Question::Query(query.into()), true).await
    }

    /// Another copy of this directory may have changed the members, so their word counts first.
    async fn survey(&self) -> Survey {
        let routes = |members: Vec<Contact>| {
            Vec::from_iter(members.into_iter().map(|it| self.settings.route_to(it)))
        };
        if let Some((signing, validator_set)) =
            self.settings.signing.as_ref().zip(self.settings.validator_set())
        {
            let mut light_client = LightClient::new(validator_set, self.settings.domain(signing));
            self.trace(&mut light_client).await;
            let members = routes(light_client.latest().members().cloned().collect());
            let Survey { mut answers, .. } = self.ask_status(members, &Survey::default()).await;
            for status in answers.iter_mut().filter_map(|(_, answer)| answer.as_mut().ok()) {
                signed::correct(status, &light_client);
            }
            return Survey { answers, light_client: Some(light_client), latest: None };
        }
        let mut listed =
            self.ask_status(routes(self.settings.members.clone()), &Survey::default()).await;
        let Some(latest) = listed.latest.take().filter(|status| status.epoch > 0) else {
            return listed;
        };
        let contacts = latest.members.into_iter().filter_map(|member| {
            let id = MemberId(member.id.parse::<Hex<16>>().ok()?.0 as u64);
            Some(Member::new(&member.name, &member.address).ok()?.with_id(id))
        });
        self.ask_status(routes(contacts.collect()), &listed).await
    }

    async fn ask_status(&self, routes: Vec<hedgerow_net::Member>, known: &Survey) -> Survey {
        let (mut calls, mut answers, began) = (JoinSet::new(), Vec::new(), Instant::now());
        for (place, route) in routes.into_iter().enumerate() {
            let known = known.answers.iter().find(|(asked, _)| *asked == route);
            if known.is_none() {
                let (endpoint, route) = (self.endpoint.clone(), route.clone());
                calls.spawn(async move { (place, status_of(&endpoint, &route).await) });
            }
            let silence = || Err(Error::network("it did not answer in time"));
            answers.push((route, known.map_or_else(silence, |(_, answer)| answer.clone())));
        }
        let mut latest = None::<Status>;
        while let Some((place, answer)) = self.response_times.next(&mut calls, began).await {
            latest = latest.into_iter().chain(answer.clone()).max_by_key(|status| status.epoch);
            let answer = answer.and_then(|status| check_sender(status, &answers[place].0));
            if let Ok(status) = &answer {
                self.response_times.on_answer(began.elapsed());
                for peer in status.members.iter().filter(|peer| peer.reachable) {
                    self.response_times.on_round_trip(Duration::from_micros(peer.round_trip_us));
                }
                self.notice_founding(status);
            }
            answers[place].1 = answer;
        }
        Survey { answers, light_client: None, latest }
    }

    /// A survey in which some member that does not lie is ready.
    async fn survey_quorum(&self) -> Result<Survey, Error> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let survey = self.survey().await;
            let max_byzantine = survey
                .light_client
                .as_ref()
                .map_or(0, |light_client| light_client.latest().max_byzantine());
            if survey.ready().len() > max_byzantine {
                return Ok(survey);
            }
            if Instant::now() >= deadline {
                let (up, all) = (survey.reached().count(), survey.answers.len());
                let silent = survey.answers.iter().find_map(|(member, answer)| {
                    answer.as_ref().err().map(|error| format!(" ({}: {error})", member.name))
                });
                let cause = silent.unwrap_or_default();
                // Rebuilding needs a member that answers, and loses writes if the others are only out of reach.
                let advice =
                    if up > 0 { "; if it is gone for good, see `hedgerow rebuild`" } else { "" };
                return Err(Error::refused(format!(
                    "no quorum: {up} of {all} members answer{cause}, and none is ready{advice}"
                )));
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    async fn ask_within(
        &self,
        patience: Duration,
        route: &hedgerow_net::Member,
        question: &Question,
    ) -> Answer {
        let answer = timeout(patience, ask(&self.endpoint, route, question)).await;
        answer.unwrap_or(Err(Failure::Unknown("it did not answer in time".into())))
    }

    /// Asks `members` in turn, until one gives an answer that will not change.
    async fn insist(
        &self,
        members: &[Reached],
        question: &Question,
        may_repeat: bool,
    ) -> Result<Vec<u8>, Error> {
        let (deadline, mut is_in_doubt) = (Instant::now() + PATIENCE, false);
        for Reached { route, .. } in members.iter().cycle() {
            let patience = REQUEST_TIMEOUT + 2 * self.response_times.patience();
            let failure = match self.ask_within(patience, route, question).await {
                Ok(reply) => return Ok(reply.into()),
                Err(failure) => failure,
            };
            is_in_doubt |= matches!(failure, Failure::Unknown(_));
            let is_over = matches!(failure, Failure::Final(_)) || Instant::now() >= deadline;
            if is_in_doubt && (is_over || !may_repeat) {
                return Err(Error::outcome_unknown(format!(
                    "it is unknown whether that took effect: {failure}"
                )));
            } else if is_over {
                return Err(Error::Refused(Cause::of(failure)));
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        unreachable!("some member is ready")
    }
}

async fn status_of(endpoint: &Endpoint, member: &hedgerow_net::Member) -> Result<Status, Error> {
    let json = ask(endpoint, member, &Question::Status).await;
    let json = json.map_err(|cause| Error::Network(Cause::of(cause)))?;
    serde_json::from_slice(&json).map_err(|_| Error::network("its status is malformed"))
}

/// A key for a host does not show who has answered.
fn check_sender(status: Status, member: &hedgerow_net::Member) -> Result<Status, Error> {
    match u64::from_str_radix(&status.id, 16) == Ok(member.id) {
        true => Ok(status),
        false => Err(Error::network(format!("{} answers at this address", status.name))),
    }
}

/// The caller limits how long it waits.
async fn ask(endpoint: &Endpoint, member: &hedgerow_net::Member, question: &Question) -> Answer {
    let connection = AdminConnection::open(endpoint, member).await;
    let mut connection = connection.map_err(|cause| Failure::Passing(cause.to_string()))?;
    protocol::ask(&mut connection, question, Duration::MAX).await
}
