use std::path::{Path, PathBuf};
use std::sync::Arc;

use hedgerow_disk::OsDirectory;

use crate::cluster::NodeDirectory;
use crate::{Error, Options};

/// What [`check()`] found in files that are sound.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Findings {
    /// How many decisions the last checkpoint holds.
    pub checkpointed: u64,
    /// How many the member would have applied after replaying its log.
    pub recoverable: u64,
    /// The checkpoint's tables.
    pub tables: Vec<TableFindings>,
    /// What the next start repairs by itself, losing nothing.
    pub repairs: Vec<Repair>,
}

/// A place that was being written in a crash, or that has a sound copy.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Repair {
    /// The file.
    pub path: PathBuf,
    /// Where in it.
    pub offset: u64,
}

/// One table of a checkpoint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TableFindings {
    /// Its name.
    pub name: String,
    /// How many keys it has.
    pub keys: u64,
    /// The same on all members whose checkpoints hold the same commands.
    pub digest: [u8; 32],
}

/// Verifies the log and the store of the stopped member in `directory`, and changes nothing.
/// It blocks while it reads them whole.
pub fn check(directory: impl AsRef<Path>, options: &Options) -> Result<Findings, Error> {
    let node_directory = NodeDirectory::read(directory.as_ref())?;
    let data = options.data_of(&node_directory);
    let no_data = || Error::settings(format!("{} holds no data", data.display()));
    if !data.exists() {
        return Err(no_data());
    }
    let locked =
        Arc::new(OsDirectory::lock(&data).map_err(Error::from_fault)?.surviving_read_faults());
    let checked = hedgerow_replica::check(node_directory.config()?, options.engine_maker(), locked);
    let checked = checked.map_err(|fault| node_directory.with_remedy(Error::from_fault(fault)))?;
    let checked = checked.ok_or_else(no_data)?;
    let table = |(name, keys): (&str, u64)| {
        let digest = checked.checkpoint.table(name).digest().map_err(Error::from_fault)?;
        Ok(TableFindings { name: name.to_owned(), keys, digest })
    };
    let repair = |(path, offset): (String, u64)| Repair { path: path.into(), offset };
    Ok(Findings {
        checkpointed: checked.checkpointed,
        recoverable: checked.recoverable,
        tables: checked.checkpoint.tables().map(table).collect::<Result<_, Error>>()?,
        repairs: Vec::from_iter(checked.repairs.into_iter().map(repair)),
    })
}
