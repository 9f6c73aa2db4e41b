//! Taking a backup, and making a new cluster from one.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hedgerow_disk::OsDirectory;
use hedgerow_net::AdminLine;
use hedgerow_replica::Seed;

use super::backup_file::{BackupHeader, Reader, Writer};
use super::protocol::{Question, ask};
use super::{Administrator, Reached};
use crate::cluster::{self, files};
use crate::{Engine, Error, Member};

/// A member saves a checkpoint first, and may be saving another just then.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);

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
    pub async fn backup(
        &self,
        file: impl AsRef<Path>,
        progress: impl FnMut(u64, u64),
    ) -> Result<Backup, Error> {
        let mut sources = self.survey_quorum().await?.ready();
        // The leader has more to do than the others.
        sources.sort_by_key(|it| it.status.leader.as_ref() == Some(&it.status.name));
        self.copy(&sources[0], true, file.as_ref(), progress).await
    }

    /// The same for a cluster whose quorum is gone for good, from the member that has applied
    /// most. Commands that were answered but had not reached it are lost.
    pub async fn salvage(
        &self,
        file: impl AsRef<Path>,
        progress: impl FnMut(u64, u64),
    ) -> Result<Backup, Error> {
        let survey = self.survey().await;
        if survey.reached().any(|it| it.status.quorum) {
            return Err(Error::Refused(
                "the cluster has a quorum, so it needs no rebuilding".into(),
            ));
        }
        let survivors = survey.reached().filter(|it| it.status.epoch > 0);
        let best = survivors.max_by_key(|it| it.status.applied);
        let best = best.ok_or(Error::Network(
            "no member with data answers; start one that has survived".into(),
        ))?;
        self.copy(&best, false, file.as_ref(), progress).await
    }

    async fn copy(
        &self,
        source: &Reached,
        needs_quorum: bool,
        file: &Path,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Backup, Error> {
        let member = source.route.name.clone();
        let failed = |cause: &dyn std::fmt::Display| {
            Error::Network(format!("cannot copy member {member}: {cause}"))
        };
        let mut writer = Writer::create(file)?;
        let mut line =
            AdminLine::open(&self.endpoint, &source.route).await.map_err(|it| failed(&it))?;
        let mut ask = async |question| {
            ask(&mut line, &question, ANSWER_TIMEOUT).await.map_err(|it| failed(&it))
        };
        let header = ask(Question::Backup { needs_quorum }).await?;
        let BackupHeader { position, bytes, .. } =
            postcard::from_bytes(&header).map_err(|it| failed(&it))?;
        let (mut next, mut copied) = (header, 0);
        while !next.is_empty() {
            writer.add(&next)?;
            copied += next.len() as u64;
            progress(copied, bytes.max(copied));
            next = ask(Question::Chunk).await?;
        }
        writer.finish().map(|()| Backup { member, applied: position })
    }
}

/// As [`init`](crate::init), but the new cluster starts with the state in the backup `file`. It has
/// an id and keys of its own, so no old member can join it, and any size.
///
/// The whole backup is verified before anything is written. `progress` is told how far it has come.
pub fn restore(
    file: impl AsRef<Path>,
    directory: impl AsRef<Path>,
    members: &[Member],
    engine: Engine,
    mut progress: impl FnMut(u64, u64),
) -> Result<(), Error> {
    let (file, root) = (file.as_ref(), directory.as_ref());
    cluster::check_new(root, members)?;
    let (mut reader, BackupHeader { hash_key, .. }) = Reader::open(file)?;
    while reader.next()?.is_some() {
        progress(reader.position(), 2 * reader.size);
    }

    let mut first: Option<PathBuf> = None;
    let created = cluster::create(root, members, engine, Some(hash_key), |home| {
        let data = home.default_data();
        match &first {
            Some(first) => copy_directory(first, &data)?,
            None => unpack(file, first.insert(data.clone()), &mut progress)?,
        }
        home.claim(&data)
    });
    if created.is_err() && first.is_some() {
        members.iter().for_each(|member| _ = fs::remove_dir_all(root.join(member.name())));
    }
    created
}

fn unpack(file: &Path, data: &Path, mut progress: impl FnMut(u64, u64)) -> Result<(), Error> {
    let (mut reader, BackupHeader { hash_key, .. }) = Reader::open(file)?;
    let data = Arc::new(OsDirectory::lock(data).map_err(Error::from_fault)?);
    let mut seed = Seed::begin(data, hash_key).map_err(Error::from_fault)?;
    while let Some(chunk) = reader.next()? {
        seed.add(&chunk).map_err(Error::from_fault)?;
        progress(reader.size + reader.position(), 2 * reader.size);
    }
    seed.finish().map_err(Error::from_fault)
}

fn copy_directory(from: &Path, to: &Path) -> Result<(), Error> {
    files::ensure_directory(to)?;
    let copy = |entry: std::io::Result<fs::DirEntry>| {
        let name = entry?.file_name();
        fs::copy(from.join(&name), to.join(&name))?;
        File::open(to.join(name))?.sync_all()
    };
    let copied = fs::read_dir(from).and_then(|mut entries| entries.try_for_each(copy));
    copied.and_then(|()| File::open(to)?.sync_all()).map_err(Error::file("write", to))
}
