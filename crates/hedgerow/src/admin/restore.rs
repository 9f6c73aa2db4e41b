//! Checking a backup, and making a new cluster from one.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use hedgerow_disk::OsDirectory;
use hedgerow_replica::{Offline, Seed};

use super::backup_file::Reader;
use crate::cluster::{self, ClientDirectory, DEFAULT_CLIENT, files};
use crate::{Error, LogTime, Member, Protocol, StateMachine};

/// What [`verify_backup`] has found in a backup that is whole.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VerifiedBackup {
    /// How many decisions its state holds.
    pub applied: u64,
    /// Its size.
    pub bytes: u64,
}

/// Reads all of a backup, and checks that it is as it was written. Errors call it by `name`. `progress` is told the
/// bytes so far, and about how many there will be.
pub fn verify_backup(
    backup: impl Read,
    name: &str,
    mut progress: impl FnMut(u64, u64),
) -> Result<VerifiedBackup, Error> {
    let mut reader = Reader::open(backup, name)?;
    while reader.next(&mut progress)?.is_some() {}
    Ok(VerifiedBackup { applied: reader.header.position, bytes: reader.position() })
}

/// As [`init`](crate::init), but the new cluster starts with the state in the backup `file`. It has
/// an id and keys of its own, so no old member can join it, and any size.
///
/// The whole backup is verified before anything is written. `progress` is told how far it has come.
pub fn restore(
    file: impl AsRef<Path>,
    directory: impl AsRef<Path>,
    members: &[Member],
    protocol: impl Into<Protocol>,
    mut progress: impl FnMut(u64, u64),
) -> Result<(), Error> {
    let (file, protocol) = (file.as_ref(), protocol.into());
    let (open, name) =
        (|| File::open(file).map_err(Error::file("read", file)), file.display().to_string());
    cluster::check_new(directory.as_ref(), members, protocol)?;
    verify_backup(open()?, &name, |done, all| progress(done, 2 * all))?;
    restore_from(open()?, &name, directory, members, protocol, |done, all| {
        progress(all + done, 2 * all)
    })
}

/// As [`restore`], for a backup that can be read only once. If it turns out not to be whole, what has been written is
/// removed. Errors call it by `name`.
pub fn restore_from(
    backup: impl Read,
    name: &str,
    directory: impl AsRef<Path>,
    members: &[Member],
    protocol: impl Into<Protocol>,
    mut progress: impl FnMut(u64, u64),
) -> Result<(), Error> {
    let (root, protocol) = (directory.as_ref(), protocol.into());
    cluster::check_new(root, members, protocol)?;
    let mut reader = Reader::open(backup, name)?;
    create_seeded(root, members, protocol, reader.header.hash_key, |data| {
        unpack(&mut reader, data, &mut progress)?.finish(rand::random()).map_err(Error::from_fault)
    })
}

/// As [`restore`], with the state that `fill` gives a blank `machine`. If that fails, what has been written is removed.
pub fn restore_by<M: StateMachine, E: From<Error>>(
    directory: &Path,
    members: &[Member],
    protocol: Protocol,
    machine: M,
    fill: impl FnOnce(Offline<M>) -> Result<Offline<M>, E>,
) -> Result<(), E> {
    let (hash_key, now) =
        (rand::random(), UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64);
    let mut failure = None;
    let created = create_seeded(directory, members, protocol, hash_key, |data| {
        let blank = Offline::blank(lock(data)?, hash_key, machine, LogTime::from_micros(now));
        let filled = fill(blank.map_err(Error::from_fault)?).map_err(|error| failure = Some(error));
        filled
            .or(Err(Error::refused("it was not filled")))?
            .finish(rand::random())
            .map_err(Error::from_fault)
    });
    created.map_err(|error| failure.unwrap_or(error.into()))
}

/// Puts `machine` into the state of a backup, whose store is written to the empty directory `scratch`.
pub fn open_backup<M: StateMachine>(
    backup: impl Read,
    name: &str,
    scratch: &Path,
    machine: M,
    progress: impl FnMut(u64, u64),
) -> Result<Offline<M>, Error> {
    unpack(&mut Reader::open(backup, name)?, scratch, progress)?
        .open(machine)
        .map_err(Error::from_fault)
}

/// Creates a cluster whose members all start with the data directory that `seed` writes.
fn create_seeded(
    root: &Path,
    members: &[Member],
    protocol: Protocol,
    hash_key: [u8; 16],
    seed: impl FnOnce(&Path) -> Result<(), Error>,
) -> Result<(), Error> {
    let (mut seed, mut first, is_new_root) = (Some(seed), PathBuf::new(), !root.exists());
    let created = cluster::create(root, members, protocol, Some(hash_key), |node_directory| {
        let data = node_directory.default_data();
        match seed.take() {
            Some(seed) => seed(&data).map(|()| first.clone_from(&data))?,
            None => copy_directory(&first, &data)?,
        }
        node_directory.claim(&data)
    });
    if created.is_err() && seed.is_none() {
        let node_directories = members.iter().map(|member| root.join(member.name()));
        let client = ClientDirectory::path_within(root, DEFAULT_CLIENT);
        node_directories.chain([client]).for_each(|path| _ = fs::remove_dir_all(path));
        if is_new_root {
            let _ = fs::remove_dir(root);
        }
    }
    created
}

fn lock(data: &Path) -> Result<Arc<OsDirectory>, Error> {
    OsDirectory::lock(data).map(Arc::new).map_err(Error::from_fault)
}

fn unpack(
    reader: &mut Reader<'_, impl Read>,
    data: &Path,
    mut progress: impl FnMut(u64, u64),
) -> Result<Seed, Error> {
    let mut seed = Seed::begin(lock(data)?, reader.header.hash_key).map_err(Error::from_fault)?;
    while let Some(chunk) = reader.next(&mut progress)? {
        seed.add(&chunk).map_err(Error::from_fault)?;
    }
    Ok(seed)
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
