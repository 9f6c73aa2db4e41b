//! Administering a HotStuff cluster, whose members are believed only for what enough have signed.

use std::path::PathBuf;

use hedgerow_consensus::{Evidence, MEMBERS_MAX, Scheme, Signer, Verifier};
use hedgerow_net::{Authority, KeyFiles, SigningKey};
use hedgerow_replica::{
    Change, ClientKey, EpochChangeProof, LightClient, MemberId, ValidatorSet, Warrant,
};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::protocol::{Failure, Question};
use super::{Administrator, PATIENCE, RETRY_PAUSE, Survey, ask};
use crate::cluster::{ADMINISTRATOR, AUTHORITY, ClientDirectory, files, keys};
use crate::{Conflict, Error, PublicKey, Status};

impl Administrator {
    /// Lets a key sign commands, and returns the directory that it has written for its holder. If
    /// only the public half is given, the holder puts the other there as `client.key`.
    pub async fn add_client(
        &mut self,
        name: &str,
        key: Option<&PublicKey>,
    ) -> Result<PathBuf, Error> {
        let name = hedgerow_settings::names::check_name(name, "client").map_err(Error::settings)?;
        let (survey, (key, secret)) =
            (self.survey_signed().await?, keys::given_or_new(key, Scheme::Ed25519)?);
        let authority = Authority::read(&KeyFiles::within(&self.directory, AUTHORITY))?;
        let path = ClientDirectory::path_within(&self.directory, name);
        let admitted = async {
            let mut settings = self.settings.clone();
            survey
                .light_client
                .iter()
                .for_each(|light_client| settings.follow(light_client.latest()));
            let drafts =
                ClientDirectory::draft(&path, &settings, (&key, secret.as_ref()), &authority)?;
            let validator_set =
                self.change(&survey, Change::Admit(ClientKey { name: name.into(), key })).await?;
            files::publish(drafts).map(|()| validator_set)
        };
        let validator_set = files::in_directory(&path, admitted).await?;
        self.record(Vec::new(), validator_set).map(|()| path)
    }

    /// From now on the cluster runs no command that this client's key has signed.
    pub async fn remove_client(&mut self, name: &str) -> Result<(), Error> {
        let (names, name) = (self.clients().await?, name.trim());
        if !names.iter().any(|known| known == name) {
            let names = names.join(", ");
            return Err(Error::refused(format!("there is no client {name:?}, only {names}")));
        }
        let validator_set =
            self.change(&self.survey_quorum().await?, Change::Revoke(name.into())).await?;
        self.record(Vec::new(), validator_set)
    }

    /// The names of the keys that may sign commands.
    pub async fn clients(&self) -> Result<Vec<String>, Error> {
        let light_client = self.survey_signed().await?.light_client.into_iter();
        Ok(light_client
            .flat_map(|it| it.latest().clients.clone())
            .map(|client| client.name)
            .collect())
    }

    async fn survey_signed(&self) -> Result<Survey, Error> {
        match self.settings.signing {
            Some(_) => self.survey_quorum().await,
            None => Err(Error::refused("only hotstuff has client keys; see `hedgerow user`")),
        }
    }

    /// Follows the members' epoch change proofs as far as any of them leads.
    pub(super) async fn trace(&self, light_client: &mut LightClient) {
        loop {
            let (mut calls, epoch) = (JoinSet::new(), light_client.latest().epoch);
            let began = Instant::now();
            for member in light_client.latest().members() {
                let (endpoint, route) =
                    (self.endpoint.clone(), self.settings.route_to(member.clone()));
                let call = async move {
                    ask(&endpoint, &route, &Question::EpochChangeProofs(epoch)).await
                };
                calls.spawn(call);
            }
            // So many answers include one of an honest member that has kept up.
            let mut awaited = 2 * light_client.latest().max_byzantine() + 1;
            while awaited > 0
                && let Some(answer) = self.response_times.next(&mut calls, began).await
            {
                let Ok(bytes) = answer else { continue };
                self.response_times.on_answer(began.elapsed());
                let _ = light_client.follow(
                    &postcard::from_bytes::<Vec<EpochChangeProof>>(&bytes).unwrap_or_default(),
                );
                awaited -= 1;
            }
            if light_client.latest().epoch == epoch {
                return;
            }
        }
    }

    /// Whether the latest validator set shows the change. No validator set shows a hold, so for that more
    /// members must say so than may lie.
    async fn has_had(&self, validator_set: &ValidatorSet, change: &Change) -> bool {
        let has = |id: &MemberId| validator_set.members().any(|member| member.id == *id);
        match change {
            Change::Add(new) | Change::AddHeld(new) | Change::Replace(_, new) => has(&new.id),
            Change::Release(id) => validator_set.voters.iter().any(|voter| voter.id == *id),
            Change::Rename(id, name) => {
                validator_set.members().any(|it| it.id == *id && it.name == *name)
            }
            Change::Move(id, to) => {
                validator_set.members().any(|it| it.id == *id && it.address == *to)
            }
            Change::Remove(id) => !has(id),
            Change::Admit(client) => validator_set.clients.contains(client),
            Change::Revoke(name) => validator_set.clients.iter().all(|client| client.name != *name),
            Change::Engine(engine) => *engine == crate::Engine::HotStuff,
            Change::HoldVersion | Change::ReleaseVersion => {
                let routes =
                    validator_set.voters.iter().map(|it| self.settings.route_to(it.clone()));
                let survey = self.ask_status(routes.collect(), &Survey::default()).await;
                let is_held = *change == Change::HoldVersion;
                let agrees = |status: &Status| {
                    status.epoch >= validator_set.epoch && status.version_held == is_held
                };
                survey.reached().filter(|it| agrees(&it.status)).count()
                    > validator_set.max_byzantine()
            }
        }
    }

    /// A signature cannot be taken back, so none is given until an honest member would go along.
    async fn try_change(
        &self,
        routes: &[hedgerow_net::Member],
        max_byzantine: usize,
        change: &Change,
    ) -> Result<(), Error> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let (mut consents, mut failures) = (0, Vec::new());
            for route in routes {
                match self
                    .ask_within(
                        self.response_times.patience(),
                        route,
                        &Question::Change(change.clone(), None),
                    )
                    .await
                {
                    Ok(_) if consents == max_byzantine => return Ok(()),
                    Ok(_) => consents += 1,
                    Err(failure) => failures.push(failure),
                }
            }
            let finals = failures.iter().filter(|it| matches!(it, Failure::Final(_))).count();
            if finals > max_byzantine || Instant::now() >= deadline {
                let reasons = Vec::from_iter(failures.iter().map(Failure::to_string));
                let commonest = reasons
                    .iter()
                    .max_by_key(|&one| reasons.iter().filter(|&it| it == one).count());
                return Err(Error::refused(commonest.cloned().unwrap_or_default()));
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// Hands the change to one member after another, until a validator set shows it.
    pub(super) async fn sign_change(
        &self,
        routes: &[hedgerow_net::Member],
        mut light_client: LightClient,
        change: Change,
    ) -> Result<ValidatorSet, Error> {
        let key = SigningKey::read(&KeyFiles::within(&self.directory, ADMINISTRATOR).key)?;
        let (signer, mut tried_in) = (Signer::new(key.secret, light_client.domain()), 0);
        for route in routes.iter().cycle().take(2 * routes.len()) {
            let epoch = light_client.latest().epoch;
            if std::mem::replace(&mut tried_in, epoch) != epoch {
                self.try_change(routes, light_client.latest().max_byzantine(), &change).await?;
            }
            let warrant = Some(Warrant { epoch, signature: signer.sign(&change.statement(epoch)) });
            let answer = self
                .ask_within(
                    self.response_times.patience(),
                    route,
                    &Question::Change(change.clone(), warrant),
                )
                .await;
            let wait = if answer.is_ok() { self.response_times.patience() } else { RETRY_PAUSE };
            let deadline = Instant::now() + wait;
            while Instant::now() < deadline {
                self.trace(&mut light_client).await;
                if self.has_had(light_client.latest(), &change).await {
                    return Ok(light_client.latest().clone());
                }
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
        Err(Error::outcome_unknown(
            "it is unknown whether that takes effect: no validator set shows it yet",
        ))
    }
}

/// Puts right what the light client says otherwise of a member's `status`.
pub(super) fn correct(status: &mut Status, light_client: &LightClient) {
    let validator_set = light_client.latest();
    let reported = status.conflicts.iter().take(MEMBERS_MAX);
    status.conflicts = reported.filter_map(|it| confirm(it, light_client)).collect();
    let full_size = validator_set.voters.len() + usize::from(validator_set.vacancies);
    (status.liars_borne, status.quorum_size) =
        (validator_set.max_byzantine(), full_size - validator_set.max_byzantine());
    for member in &mut status.members {
        member.voter &= validator_set.voters.iter().any(|voter| voter.name == member.name);
    }
}

/// What a member reports, as the proof shows it. `None` if that convicts no member.
fn confirm(reported: &Conflict, light_client: &LightClient) -> Option<Conflict> {
    let evidence: Evidence = postcard::from_bytes(&hex::decode(&reported.proof).ok()?).ok()?;
    let culprit = light_client.latest().members().find(|member| member.name == reported.member)?;
    let key = Verifier::new(culprit.key.as_ref()?, light_client.domain());
    evidence.convicts(&key).then(|| Conflict::new(&culprit.name, &evidence))
}
