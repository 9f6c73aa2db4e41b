//! Changing the engine, holding the version, and changing the members with their files.

use std::path::PathBuf;
use std::time::Duration;

use hedgerow_net::{Authority, KeyFiles, SigningKey};
use hedgerow_replica::{Change, Contact, MemberId, Refusal, ValidatorSet};
use tokio::time::Instant;

use super::protocol::Question;
use super::{Administrator, RETRY_PAUSE, Survey};
use crate::cluster::{AUTHORITY, CLUSTER_FILE, ClientDirectory, NodeDirectory, files};
use crate::{Cause, Engine, Error, Member, PublicKey};

/// A member that is replaced while it runs stops by itself within this time.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

impl Administrator {
    /// Writes the directory of a new member. It has no vote until it is served and has caught up,
    /// and then gets one by itself.
    pub async fn add(&mut self, member: &Member) -> Result<(), Error> {
        let (survey, (new, secret)) = (self.survey_quorum().await?, self.enrol(member)?);
        // An attempt that was interrupted leaves a learner whose keys nobody has.
        let is_orphan = |old: &Contact| {
            (&*old.name, &*old.address) == (member.name(), member.address())
                && survey.learners().contains(&old.name)
                && NodeDirectory::find(&self.directory, old).is_none()
        };
        let change = match survey.members().find(is_orphan) {
            Some(orphan) => Change::Replace(orphan.id, new.clone()),
            None => Change::Add(new.clone()),
        };
        self.admit(survey, new, secret, change).await.map(drop)
    }

    /// Takes a member out, unless too few of the others are well. It stops by itself, and its
    /// certificate is refused from then on.
    pub async fn remove(&mut self, name: &str) -> Result<(), Error> {
        let survey = self.survey_quorum().await?;
        let id = survey.find(name)?.id;
        let validator_set = self.change(&survey, Change::Remove(id)).await?;
        self.record(survey.members().filter(|member| member.id != id).collect(), validator_set)
    }

    /// Removes a member, and adds one with its name and address, new keys and no data. If the old
    /// one's data is in this directory, returns where that now is. Elsewhere, the new member moves
    /// it aside when it starts.
    pub async fn replace(&mut self, name: &str) -> Result<Option<PathBuf>, Error> {
        self.replace_with_key(name, None).await
    }

    /// As [`replace`](Self::replace), under HotStuff, for a member that may have made its own `key`.
    pub async fn replace_with_key(
        &mut self,
        name: &str,
        key: Option<&PublicKey>,
    ) -> Result<Option<PathBuf>, Error> {
        let key = key.cloned();
        let survey = self.survey_quorum().await?;
        let old = survey.find(name)?;
        let member = key.into_iter().fold(Member::new(&old.name, &old.address)?, Member::with_key);
        let (new, secret) = self.enrol(&member)?;
        self.admit(survey, new.clone(), secret, Change::Replace(old.id, new)).await
    }

    fn enrol(&self, member: &Member) -> Result<(Contact, Option<SigningKey>), Error> {
        Self::check_has_authority(&self.settings)?;
        member.enrol(
            MemberId(rand::random()),
            self.settings.signing.as_ref().map(|it| it.certificates),
        )
    }

    /// Has the cluster go on with another engine, while it serves.
    pub async fn set_engine(&self, engine: Engine) -> Result<(), Error> {
        if self.settings.signing.is_some() != (engine == Engine::HotStuff) {
            return Err(Error::refused(Cause::of(Refusal::OtherFaultModel)));
        }
        self.change(&self.survey_quorum().await?, Change::Engine(engine)).await.map(drop)
    }

    /// Keeps the cluster version from rising, so that members can try a later release and go back.
    pub async fn hold_version(&self) -> Result<(), Error> {
        self.change(&self.survey_quorum().await?, Change::HoldVersion).await.map(drop)
    }

    /// Lets the cluster version rise again, which it does once every member supports a later one.
    pub async fn release_version(&self) -> Result<(), Error> {
        self.change(&self.survey_quorum().await?, Change::ReleaseVersion).await.map(drop)
    }

    /// The files are drafted first, so that no member is added whose files cannot be written.
    async fn admit(
        &mut self,
        survey: Survey,
        new: Contact,
        secret: Option<SigningKey>,
        change: Change,
    ) -> Result<Option<PathBuf>, Error> {
        let mut settings = self.settings.clone();
        settings.members =
            survey.members().filter(|it| it.name != new.name).chain([new.clone()]).collect();
        let mut node_directory = NodeDirectory::within(&self.directory, &settings, &new, false);
        if let Change::Replace(old, _) = change {
            node_directory = node_directory.replacing(old);
        }
        let authority = Authority::read(&KeyFiles::within(&self.directory, AUTHORITY))?;
        let admitted = async {
            let mut drafts = node_directory.draft(&authority, secret.as_ref())?;
            let validator_set = self.change(&survey, change).await?;
            // It must start from a validator set that is true, which is known only now.
            if let Some(validator_set) = &validator_set {
                settings.follow(validator_set);
                drafts = NodeDirectory::within(&self.directory, &settings, &new, false)
                    .draft(&authority, secret.as_ref())?;
            }
            files::publish(drafts).map(|()| validator_set)
        };
        let validator_set = files::in_directory(node_directory.path(), admitted).await?;
        self.record(settings.members, validator_set)?;

        let deadline = Instant::now() + EXIT_TIMEOUT;
        loop {
            match node_directory.move_predecessor_aside(&node_directory.default_data()) {
                Err(Error::Locked(_)) if Instant::now() < deadline => {
                    tokio::time::sleep(RETRY_PAUSE).await
                }
                Err(Error::Locked(_)) => return Ok(None),
                moved => return moved,
            }
        }
    }

    /// Under HotStuff, returns a validator set that shows it.
    pub(super) async fn change(
        &self,
        survey: &Survey,
        change: Change,
    ) -> Result<Option<ValidatorSet>, Error> {
        // A member that removes itself may stop before it has answered.
        let is_leaving =
            |id| matches!(change, Change::Remove(old) | Change::Replace(old, _) if old.0 == id);
        let mut members = survey.ready();
        members.sort_by_key(|member| is_leaving(member.route.id));
        let mut node_directories =
            survey.members().filter_map(|member| NodeDirectory::find(&self.directory, &member));
        node_directories.try_for_each(|node_directory| node_directory.forbid_founding())?;
        match survey.light_client.clone() {
            Some(light_client) => {
                let routes = Vec::from_iter(members.into_iter().map(|member| member.route));
                self.sign_change(&routes, light_client, change).await.map(Some)
            }
            None => {
                self.insist(&members, &Question::Change(change, None), true).await.map(|_| None)
            }
        }
    }

    /// A `validator_set` counts before the `members`, and goes to the clients' directories here too.
    pub(super) fn record(
        &mut self,
        members: Vec<Contact>,
        validator_set: Option<ValidatorSet>,
    ) -> Result<(), Error> {
        match &validator_set {
            Some(validator_set) => {
                self.settings.follow(validator_set);
                let paths = validator_set
                    .clients
                    .iter()
                    .map(|it| ClientDirectory::path_within(&self.directory, &it.name));
                paths
                    .flat_map(|path| ClientDirectory::read(&path))
                    .try_for_each(|mut it| it.record(validator_set))?;
            }
            None => self.settings.members = members,
        }
        Ok(files::write(&self.directory.join(CLUSTER_FILE), &self.settings.to_string())?)
    }
}
