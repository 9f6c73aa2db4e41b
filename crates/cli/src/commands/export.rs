//! Exports. They are made from a backup, so they are of one moment, and under HotStuff rest on the members' signatures.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, ensure};
use hedgerow::Administrator;
use hedgerow_database::Database;
use hedgerow_import::Files;
use hedgerow_redis::rdb::Dialect;
use hedgerow_server::etcd::passwords_unfit_for_etcd;
use hedgerow_settings::files::Draft;
use tempfile::TempDir;

use crate::arguments::Export;
use crate::output::{progress_bar, say};
use crate::signal::unless_stopped;

/// A directory beside `path` that only its owner can read, and that is removed with this.
pub(super) fn scratch_beside(path: &Path) -> anyhow::Result<TempDir> {
    let parent = std::path::absolute(path)?
        .ancestors()
        .skip(1)
        .find(|it| it.exists())
        .map(Path::to_owned)
        .unwrap_or_default();
    let scratch = tempfile::Builder::new()
        .prefix(".hedgerow-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(&parent);
    scratch.with_context(|| format!("cannot write in {}", parent.display()))
}

/// A file that is being written.
struct Output<'a> {
    path: &'a Path,
    draft: Draft,
}

impl<'a> Output<'a> {
    /// An earlier export at `path` stays until the new one is whole. Any other file stays for good.
    fn begin(path: &'a Path) -> anyhow::Result<Self> {
        if let Ok(metadata) = path.symlink_metadata() {
            let mut start = Vec::new();
            let is_read = metadata.is_file()
                && File::open(path)?.take(Files::START_BYTES).read_to_end(&mut start).is_ok();
            ensure!(
                is_read && (start.is_empty() || Files::can_start_with(&start)),
                "{} exists, and is no export",
                path.display()
            );
        }
        Ok(Self { path, draft: Draft::new(path)? })
    }

    /// `write` returns how many keys it has written.
    fn finish(self, write: impl FnOnce(&mut dyn Write) -> io::Result<u64>) -> anyhow::Result<()> {
        let mut output = BufWriter::new(&self.draft.file);
        let keys = write(&mut output).and_then(|keys| output.flush().map(|()| keys));
        let keys = keys.with_context(|| format!("cannot write {}", self.path.display()))?;
        drop(output);
        self.draft.publish()?;
        say!("Wrote {keys} keys to {}.", self.path.display());
        Ok(())
    }
}

pub(crate) async fn run(export: Export) -> anyhow::Result<()> {
    ensure!(export.redis != export.etcd, "--redis and --etcd need a file each");
    let administrator = Administrator::open(&export.dir)?;
    let redis = export.redis.as_deref().map(Output::begin).transpose()?;
    let etcd = export.etcd.as_deref().map(Output::begin).transpose()?;
    let scratch = scratch_beside(
        export.redis.as_ref().or(export.etcd.as_ref()).context("no file is named")?,
    )?;
    let backup = scratch.path().join("backup");
    unless_stopped(administrator.backup(&backup, progress_bar("Copying"))).await?;
    let (input, store) = (File::open(&backup)?, scratch.path().join("store"));
    let mut offline = hedgerow::offline::open_backup(
        input,
        "the copy",
        &store,
        Database::default(),
        progress_bar("Opening"),
    )?;
    fs::remove_file(backup)?;

    if let Some(file) = redis {
        let now = offline.now();
        let dataset = offline.machine.take_redis_dataset(now);
        ensure!(
            export.server.is_some() || !dataset.needs_dialect(),
            "some hashes have fields that expire, which Redis and Valkey save differently; give --for redis or --for valkey"
        );
        file.finish(|output| {
            dataset.write(export.server.map_or(Dialect::Valkey, Into::into), output)
        })?;
    }
    if let Some(file) = etcd {
        let dataset = offline.machine.take_etcd_dataset();
        file.finish(|output| dataset.write(output).map(|()| dataset.keys() as u64))?;
        let unfit = Vec::from_iter(passwords_unfit_for_etcd(dataset.accounts()));
        ensure!(
            unfit.is_empty(),
            "etcd cannot check the passwords of {unfit:?}; set them again with `etcdctl user passwd`, to at most 71 bytes, and export again"
        );
    }
    Ok(())
}
