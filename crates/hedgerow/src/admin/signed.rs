//! Administering a HotStuff cluster, whose members are believed only for what enough have signed.

use std::path::PathBuf;

use hedgerow_consensus::{Evidence, MEMBERS_MAX, Scheme, Signer, Verifier};
use hedgerow_net::{Authority, KeyFiles, SigningKey};
use hedgerow_replica::{Change, ClientKey, Handover, Lineage, Lineup, PeerId};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::protocol::{Answer, Failure, Question};
use super::{Administrator, PATIENCE, RETRY_PAUSE, Survey, ask};
use crate::cluster::{ADMINISTRATOR, AUTHORITY, ClientHome, files, keys};
use crate::{Conflict, Error, Member, PublicKey, Status};

fn has_had(lineup: &Lineup, change: &Change) -> bool {
    let has = |id: &PeerId| lineup.members().any(|member| member.id == *id);
    match change {
        Change::Add(new) | Change::Replace(_, new) => has(&new.id),
        Change::Remove(id) => !has(id),
        Change::Admit(client) => lineup.clients.contains(client),
        Change::Revoke(name) => lineup.clients.iter().all(|client| client.name != *name),
        Change::Engine(engine) => *engine == crate::Engine::HotStuff,
    }
}

impl Administrator {
    /// Lets a key sign commands, and returns the directory that it has written for its holder. If
    /// only the public half is given, the holder puts the other there as `client.key`.
    pub async fn add_client(
        &mut self,
        name: &str,
        key: Option<&PublicKey>,
    ) -> Result<PathBuf, Error> {
        let name = Member::check_name(name, "client")?;
        let (survey, (key, secret)) =
            (self.survey_signed().await?, keys::given_or_new(key, Scheme::Ed25519)?);
        let authority = Authority::read(&KeyFiles::within(&self.directory, AUTHORITY))?;
        let path = ClientHome::path_within(&self.directory, name);
        let admitted = async {
            let mut settings = self.settings.clone();
            survey.lineage.iter().for_each(|lineage| settings.follow(lineage.latest()));
            let drafts = ClientHome::draft(&path, &settings, (&key, secret.as_ref()), &authority)?;
            let lineup =
                self.change(&survey, Change::Admit(ClientKey { name: name.into(), key })).await?;
            files::publish(drafts).map(|()| lineup)
        };
        let lineup = files::in_directory(&path, admitted).await?;
        self.record(Vec::new(), lineup).map(|()| path)
    }

    /// From now on the cluster runs no command that this client's key has signed.
    pub async fn remove_client(&mut self, name: &str) -> Result<(), Error> {
        let (names, name) = (self.clients().await?, name.trim());
        if !names.iter().any(|known| known == name) {
            let names = names.join(", ");
            return Err(Error::Refused(format!("there is no client {name:?}, only {names}")));
        }
        let lineup = self.change(&self.survey_quorum().await?, Change::Revoke(name.into())).await?;
        self.record(Vec::new(), lineup)
    }

    /// The names of the keys that may sign commands.
    pub async fn clients(&self) -> Result<Vec<String>, Error> {
        let lineage = self.survey_signed().await?.lineage.into_iter();
        Ok(lineage.flat_map(|it| it.latest().clients.clone()).map(|client| client.name).collect())
    }

    async fn survey_signed(&self) -> Result<Survey, Error> {
        match self.settings.signing {
            Some(_) => self.survey_quorum().await,
            None => {
                Err(Error::Refused("only hotstuff has client keys; see `hedgerow user`".into()))
            }
        }
    }

    /// Follows the members' handovers as far as any of them leads.
    pub(super) async fn trace(&self, lineage: &mut Lineage) {
        loop {
            let (mut calls, epoch) = (JoinSet::new(), lineage.latest().epoch);
            let began = Instant::now();
            for member in lineage.latest().members() {
                let (endpoint, route) =
                    (self.endpoint.clone(), self.settings.route_to(member.clone()));
                let call = async move { ask(&endpoint, &route, &Question::Handovers(epoch)).await };
                calls.spawn(call);
            }
            // So many answers include one of an honest member that has kept up.
            let mut awaited = 2 * lineage.latest().liars() + 1;
            while awaited > 0
                && let Some(answer) = self.pace.next(&mut calls, began).await
            {
                let Ok(bytes) = answer else { continue };
                self.pace.on_answer(began.elapsed());
                let _ = lineage
                    .follow(&postcard::from_bytes::<Vec<Handover>>(&bytes).unwrap_or_default());
                awaited -= 1;
            }
            if lineage.latest().epoch == epoch {
                return;
            }
        }
    }

    async fn offer(&self, route: &hedgerow_net::Member, question: &Question) -> Answer {
        self.ask_within(self.pace.patience(), route, question).await
    }

    /// A signature cannot be taken back, so none is given until an honest member would go along.
    async fn try_change(
        &self,
        routes: &[hedgerow_net::Member],
        liars: usize,
        change: &Change,
    ) -> Result<(), Error> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let (mut consents, mut failures) = (0, Vec::new());
            for route in routes {
                match self.offer(route, &Question::Change(change.clone(), None)).await {
                    Ok(_) if consents == liars => return Ok(()),
                    Ok(_) => consents += 1,
                    Err(failure) => failures.push(failure),
                }
            }
            let finals = failures.iter().filter(|it| matches!(it, Failure::Final(_))).count();
            if finals > liars || Instant::now() >= deadline {
                let reasons = Vec::from_iter(failures.iter().map(Failure::to_string));
                let commonest = reasons
                    .iter()
                    .max_by_key(|&one| reasons.iter().filter(|&it| it == one).count());
                return Err(Error::Refused(commonest.cloned().unwrap_or_default()));
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// Hands the change to one member after another, until a lineup shows it.
    pub(super) async fn sign_change(
        &self,
        routes: &[hedgerow_net::Member],
        mut lineage: Lineage,
        change: Change,
    ) -> Result<Lineup, Error> {
        let key = SigningKey::read(&KeyFiles::within(&self.directory, ADMINISTRATOR).key)?;
        let (signer, mut tried_in) = (Signer::new(key.secret, lineage.realm()), 0);
        for route in routes.iter().cycle().take(2 * routes.len()) {
            let epoch = lineage.latest().epoch;
            if std::mem::replace(&mut tried_in, epoch) != epoch {
                self.try_change(routes, lineage.latest().liars(), &change).await?;
            }
            let warrant = Some((epoch, signer.sign(&change.statement(epoch))));
            let answer = self.offer(route, &Question::Change(change.clone(), warrant)).await;
            let wait = if answer.is_ok() { self.pace.patience() } else { RETRY_PAUSE };
            let deadline = Instant::now() + wait;
            while Instant::now() < deadline {
                self.trace(&mut lineage).await;
                if has_had(lineage.latest(), &change) {
                    return Ok(lineage.latest().clone());
                }
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
        Err(Error::OutcomeUnknown(
            "it is unknown whether that takes effect: no lineup shows it yet".into(),
        ))
    }
}

/// Puts right what the lineage says otherwise of a member's `status`.
pub(super) fn correct(status: &mut Status, lineage: &Lineage) {
    let lineup = lineage.latest();
    let reported = status.conflicts.iter().take(MEMBERS_MAX);
    status.conflicts = reported.filter_map(|it| confirm(it, lineage)).collect();
    let seats = lineup.voters.len() + usize::from(lineup.vacancies);
    (status.liars_borne, status.quorum_size) = (lineup.liars(), seats - lineup.liars());
    for member in &mut status.members {
        member.voter &= lineup.voters.iter().any(|voter| voter.name == member.name);
    }
}

/// What a member reports, as the proof shows it. `None` if that convicts no member.
fn confirm(reported: &Conflict, lineage: &Lineage) -> Option<Conflict> {
    let evidence: Evidence = postcard::from_bytes(&hex::decode(&reported.proof).ok()?).ok()?;
    let culprit = lineage.latest().members().find(|member| member.name == reported.member)?;
    let key = Verifier::new(culprit.key.as_ref()?, lineage.realm());
    evidence.convicts(&key).then(|| Conflict::new(&culprit.name, &evidence))
}
