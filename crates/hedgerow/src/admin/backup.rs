//! Taking a backup.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hedgerow_disk::OsDirectory;
use hedgerow_net::AdminConnection;
use hedgerow_replica::{Attestation, Fault, LightClient, Seed};

use super::backup_file::{BackupFile, BackupHeader, BackupWriter, Framer};
use super::protocol::{Question, ask};
use super::{Administrator, Reached};
use crate::{Cause, Client, Error};

/// A member saves a checkpoint first, and may be saving another just then.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);

const UNSIGNED: &str = "it did not deliver the checkpoint that the members have signed";

/// In bytes a second. A member that may lie is given up below this.
const RATE_MIN: u64 = 100_000;

/// What shows that a copy holds every command that was answered.
#[derive(Clone, Copy)]
enum Assurance<'a> {
    None,
    /// Its member has asked a quorum first.
    Quorum,
    /// Enough members have signed it, at the position `floor` or later.
    Attested {
        light_client: &'a LightClient,
        floor: u64,
    },
}

/// Where a copy goes.
struct Destination<'a> {
    /// Begins the backup anew.
    open: &'a mut (dyn FnMut() -> Result<Box<dyn BackupWriter>, Error> + Send),
    /// Under HotStuff the copy is checked in a directory beside this path.
    scratch: &'a Path,
}

/// A store that is rebuilt from a copy, only to be checked.
struct Trial {
    seed: Seed,
    attestation: Attestation,
    _scratch: Scratch,
    began: Instant,
}

impl Trial {
    fn new(beside: &Path, hash_key: [u8; 16], attestation: Attestation) -> Result<Self, Error> {
        let path = beside.with_added_extension(format!("{:08x}.check", rand::random::<u32>()));
        let scratch = Scratch(path);
        let directory = Arc::new(OsDirectory::lock(&scratch.0).map_err(Error::from_fault)?);
        let seed = Seed::begin(directory, hash_key).map_err(Error::from_fault)?;
        Ok(Self { seed, attestation, _scratch: scratch, began: Instant::now() })
    }

    /// Takes the chunk that brings the copy to that many `bytes`.
    fn refutes(&mut self, chunk: &[u8], bytes: u64) -> Result<bool, Error> {
        if self.began.elapsed() > 3 * ANSWER_TIMEOUT + Duration::from_secs(bytes / RATE_MIN) {
            return Ok(true);
        }
        match self.seed.add(chunk) {
            Err(Fault::Store(hedgerow_store::Error::BadTransfer(_))) => Ok(true),
            added => {
                added.map(|()| bytes > self.attestation.bytes_max()).map_err(Error::from_fault)
            }
        }
    }
}

/// A directory that is removed with this.
struct Scratch(PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// What a backup holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Backup {
    /// The member that it was taken from.
    pub member: String,
    /// How many decisions that had applied.
    pub applied: u64,
}

impl Administrator {
    /// Writes a backup that holds every command that was answered before this call, while the
    /// cluster goes on. `progress` is told the bytes so far, and about how many there will be.
    ///
    /// Under HotStuff it is checked against the members' signatures, which takes as much space again.
    pub async fn backup(
        &self,
        file: impl AsRef<Path>,
        progress: impl FnMut(u64, u64),
    ) -> Result<Backup, Error> {
        let file = file.as_ref();
        self.backup_into(|| Ok(Box::new(BackupFile::create(file)?)), file, progress).await
    }

    /// As [`backup`](Self::backup), into what `open` returns. That is called again if a member fails part way.
    ///
    /// Under HotStuff the copy is checked in a directory whose name is that of `scratch` with an extension.
    pub async fn backup_into(
        &self,
        mut open: impl FnMut() -> Result<Box<dyn BackupWriter>, Error> + Send,
        scratch: impl AsRef<Path>,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Backup, Error> {
        let destination = &mut Destination { open: &mut open, scratch: scratch.as_ref() };
        let survey = self.survey_quorum().await?;
        let (mut sources, mut assurance) = (survey.ready(), Assurance::Quorum);
        if let Some(light_client) = &survey.light_client {
            let floor = Client::connect(&self.directory).await?.position().await?;
            assurance = Assurance::Attested { light_client, floor };
        }
        // The leader has more to do than the others, and a copy of a damaged store fails.
        sources.sort_by_key(|Reached { status, .. }| {
            (
                status.own().is_some_and(|own| own.damaged),
                status.leader.as_ref() == Some(&status.name),
            )
        });
        let (last, others) = sources.split_last().expect("some member is ready");
        for source in others {
            match self.copy(source, assurance, destination, &mut progress).await {
                Err(Error::Network(why)) => tracing::warn!("{why}; trying another"),
                outcome => return outcome,
            }
        }
        self.copy(last, assurance, destination, progress).await
    }

    /// Writes a backup of a cluster whose quorum is gone for good, from the member that has applied
    /// most. Commands that were answered but had not reached it are lost.
    pub async fn salvage(
        &self,
        file: impl AsRef<Path>,
        progress: impl FnMut(u64, u64),
    ) -> Result<Backup, Error> {
        let survey = self.survey().await;
        if survey.reached().any(|it| it.status.quorum && it.status.halt.is_none()) {
            return Err(Error::refused("the cluster has a quorum, so it needs no rebuilding"));
        }
        // The data of one that waits to rejoin may be rolled back, so it is taken only if it is started to be salvaged.
        let survivors = survey.reached().filter(|it| it.status.epoch > 0 && !it.status.rejoining);
        if survey.light_client.is_some() && survey.reached().count() > 1 {
            let why = "this takes one member's word, so stop all but the one that you trust";
            return Err(Error::refused(why));
        }
        let best = survivors.max_by_key(|it| it.status.applied);
        let best =
            best.ok_or(Error::network("no member with data answers; start one that has survived, with --salvage if it was rolled back"))?;
        if best.status.halt.is_some() {
            return Err(Error::refused(format!(
                "{} has halted; start it alone with --salvage, or if it is, with a release that does not panic",
                best.route.name
            )));
        }
        let file = file.as_ref();
        let open = &mut || Ok(Box::new(BackupFile::create(file)?) as _);
        self.copy(&best, Assurance::None, &mut Destination { open, scratch: file }, progress).await
    }

    async fn copy(
        &self,
        source: &Reached,
        assurance: Assurance<'_>,
        destination: &mut Destination<'_>,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Backup, Error> {
        let member = source.route.name.clone();
        let failed = |cause: &dyn std::fmt::Display| {
            Error::network(format!("cannot copy member {member}: {cause}"))
        };
        let mut connection =
            AdminConnection::open(&self.endpoint, &source.route).await.map_err(|it| failed(&it))?;
        let mut ask = async |question| {
            ask(&mut connection, &question, ANSWER_TIMEOUT).await.map_err(|it| failed(&it))
        };
        let needs_quorum = !matches!(assurance, Assurance::None);
        let header = ask(Question::Backup { needs_quorum }).await?;
        let BackupHeader { position, bytes, hash_key } =
            postcard::from_bytes(&header).map_err(|it| failed(&it))?;
        let mut trial = None;
        if let Assurance::Attested { light_client, floor } = assurance {
            let attestation =
                postcard::from_bytes(&ask(Question::Attestation).await?).unwrap_or(None);
            let is_true = |it: &Attestation| light_client.attested_position(it) == Some(position);
            let attestation = attestation
                .filter(is_true)
                .filter(|_| position >= floor && hash_key == self.settings.hash_key());
            trial = Some(Trial::new(
                destination.scratch,
                hash_key,
                attestation.ok_or_else(|| failed(&UNSIGNED))?,
            )?);
        }
        let (mut writer, mut framer) = ((destination.open)()?, Framer::default());
        let unwritable = |cause| Error::Storage(Cause::within("cannot write the backup", cause));
        writer.write_all(&framer.frame(&header)).map_err(unwritable)?;
        let mut copied = 0;
        while let Some(chunk) = Some(ask(Question::Chunk).await?).filter(|it| !it.is_empty()) {
            copied += chunk.len() as u64;
            if trial.as_mut().map_or(Ok(false), |trial| trial.refutes(&chunk, copied))? {
                return Err(failed(&UNSIGNED));
            }
            writer.write_all(&framer.frame(&chunk)).map_err(unwritable)?;
            progress(copied, bytes.max(copied));
        }
        if trial.is_some_and(|it| !it.seed.matches(&it.attestation)) {
            return Err(failed(&UNSIGNED));
        }
        // Without its end no copy passes for a backup, so that comes only once all is checked.
        writer.write_all(&framer.frame(&[])).and_then(|()| writer.finish()).map_err(unwritable)?;
        Ok(Backup { member, applied: position })
    }
}
