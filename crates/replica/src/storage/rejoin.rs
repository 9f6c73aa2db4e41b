//! The files of a member that rejoins its cluster as a newcomer.

use std::io;
use std::sync::Arc;

use hedgerow_disk::{Directory, Log, LogOptions};
use hedgerow_store::{Checkpointer, Options};

use super::checkpoint::manifest_of;
use super::record_file::{AdmissionFile, LossFile, SkipFile};
use crate::config::Config;
use crate::error::Fault;
use crate::protocol::{NodeIdentity, Record, encode};

/// Whether a member whose files are damaged has any peer that could take it back.
pub(crate) fn has_peers(directory: &Arc<dyn Directory>, config: &Config) -> Result<bool, Fault> {
    let Some(store) = open_if_sound(directory)? else { return Ok(config.has_peers) };
    let checkpoint = store.latest();
    if !checkpoint.has_hash_key(config.hash_key) {
        return Err(Fault::ForeignData);
    }
    let manifest = manifest_of(checkpoint, &mut checkpoint.note(), config.supported);
    let membership =
        manifest.ok().map(|it| it.control_state.membership).filter(|it| !it.is_blank());
    Ok(membership.map_or(config.has_peers, |it| it.members().any(|member| member.id != config.me)))
}

/// Gives up all that the member has stored, if its peers have taken it back. After a crash, the next start does it again.
pub(crate) fn start_anew_if_admitted(
    directory: &Arc<dyn Directory>,
    config: &Config,
    log_options: LogOptions,
) -> Result<(), Fault> {
    let file = AdmissionFile::within(directory.clone());
    let Some(admission) = file.read()? else { return Ok(()) };
    SkipFile::within(directory.clone()).remove()?;
    LossFile::within(directory.clone()).remove()?;
    Log::remove(&**directory)?;
    if !forget_state(directory)? {
        Checkpointer::remove(&**directory)?;
    }
    super::open_store(directory, config.hash_key)?;
    let identity = NodeIdentity::readmitted(config.cluster, config.me, admission);
    let mut log = Log::open(directory.clone(), log_options, 1, |_, _| Ok(()))?;
    log.append(&encode(&Record::Identity(identity)))?;
    Ok(file.remove()?)
}

/// Makes the store stand for a blank machine. Its tables stay, so that only what differs from them has to be fetched.
/// Returns false if the store is too damaged for that.
fn forget_state(directory: &Arc<dyn Directory>) -> Result<bool, Fault> {
    let Some(mut store) = open_if_sound(directory)? else { return Ok(false) };
    match store.save(&store.latest().freeze([]), &mut io::empty(), 1) {
        Err(error) if error.is_damage() || error.is_disk_full() => Ok(false),
        outcome => Ok(outcome.map(|()| true)?),
    }
}

fn open_if_sound(directory: &Arc<dyn Directory>) -> Result<Option<Checkpointer>, Fault> {
    if !Checkpointer::exists(&**directory)? {
        return Ok(None);
    }
    match Checkpointer::open(directory.clone(), &Options::default()) {
        Err(error) if error.is_damage() => Ok(None),
        store => Ok(Some(store?)),
    }
}
