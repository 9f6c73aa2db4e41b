//! Importing a snapshot or a data directory, which is read to its end before the target is touched.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use hedgerow::offline::Offline;
use hedgerow_database::Database;
use hedgerow_etcd::proto::{Accounts, ImportRequest, ImportedLease};
use hedgerow_etcd::snapshot::{self, SnapshotFile};
use hedgerow_etcd::{Caller, Command, Op, open_reply};
use prost::Message;

use super::link::Link;
use super::pages::{Keys, PAGE_BYTES, key_after};
use super::target::batches;
use super::{ALL_KEYS, Copier, leases, open_target, verify};
use crate::files::paths_in;
use crate::report::fraction;
use crate::{Import, Input, Mode, Progress, Protocol, Report};

fn open(Input { name, file }: Input) -> anyhow::Result<SnapshotFile<File>> {
    SnapshotFile::open(file).with_context(|| format!("cannot read {name}"))
}

pub(crate) fn check_file(database: Input) -> anyhow::Result<String> {
    Ok(format!("{} keys", open(database)?.keys()))
}

/// etcd saves its file some time after it has logged a write, and catches up when it starts.
fn list_later_writes(
    log: Option<&Path>,
    applied_index: u64,
    report: &mut Report,
) -> anyhow::Result<()> {
    let Some(log) = log else { return Ok(()) };
    if !log.is_dir() {
        report
            .missing
            .push("any writes that are only in etcd's log, which is not beside this file".into());
        return Ok(());
    }
    let mut count = 0;
    for path in paths_in(log)?.into_iter().filter(|it| it.extension().is_some_and(|it| it == "wal"))
    {
        let writes = File::open(&path)
            .and_then(|file| snapshot::count_later_writes(BufReader::new(file), applied_index));
        count += writes.with_context(|| format!("cannot read {}", path.display()))?;
    }
    report.missing.extend((count > 0).then(|| {
        format!("up to {count} writes that are only in etcd's log: start etcd on that directory, and import it or a snapshot")
    }));
    Ok(())
}

fn summarize(Accounts { enabled, users, roles }: &Accounts, report: &mut Report) {
    if !users.is_empty() || !roles.is_empty() {
        let login = if *enabled { " Clients must log in." } else { "" };
        report.summary.push(format!(
            "Copied {} users and {} roles.{login}",
            users.len(),
            roles.len()
        ));
    }
}

pub(crate) async fn run_on_file(
    database: Input,
    log: Option<PathBuf>,
    import: &Import,
    report: &mut Report,
) -> anyhow::Result<()> {
    let link = Link::open_any(&import.targets(Protocol::Etcd)?, &import.tls).await?;
    let mut file = open(database)?;
    list_later_writes(log.as_deref(), file.applied_index, report)?;
    let total = file.keys() as u64;
    if import.mode == Mode::Verify {
        return verify::file(&mut file, &link, report).await;
    }
    let target = open_target(link, file.revision, import, report).await?;
    let mut copier = Copier::new(&target);
    copier.copy_keys(Keys::of_file(&mut file), total, report).await?;
    copier
        .finish(file.leases.iter().map(leases::renewed).collect(), import.replace, report)
        .await?;
    // These come last, since they may ask the importer itself to log in.
    summarize(&file.accounts, report);
    target.set_accounts(file.accounts).await.context("cannot copy the users and roles")
}

pub(crate) fn fill(
    database: Input,
    log: Option<PathBuf>,
    mut offline: Offline<Database>,
    report: &mut Report,
) -> anyhow::Result<Offline<Database>> {
    let mut file = open(database)?;
    list_later_writes(log.as_deref(), file.applied_index, report)?;
    // The new cluster has another id, so it will move its revision on as after any restore.
    let (command, revision) =
        (Command { cluster: 0, op: Op::Import, caller: Caller::default() }, file.revision);
    let mut import = |request: ImportRequest| -> anyhow::Result<()> {
        let reply =
            offline.run(command.with(&ImportRequest { revision, ..request }.encode_to_vec()));
        Ok(open_reply(reply.map_err(|fault| anyhow!("{fault}"))?).map(drop)?)
    };
    let leases = Vec::from_iter(file.leases.iter().map(leases::renewed));
    batches::<ImportedLease>(&leases)
        .try_for_each(|it| import(ImportRequest { leases: it.into(), ..Default::default() }))?;
    let (mut next, mut keys) = (Some(ALL_KEYS.start), 0);
    while let Some(first) = next {
        let kvs = file.read_from(&first, PAGE_BYTES)?;
        next = kvs.last().map(|last| key_after(&last.key));
        batches(&kvs)
            .try_for_each(|it| import(ImportRequest { kvs: it.into(), ..Default::default() }))?;
        keys += kvs.len() as u64;
        report.show(Progress::Walking {
            doing: "Copying",
            keys,
            bytes: None,
            fraction: fraction(keys, file.keys() as u64),
        });
    }
    report.summary.push(format!(
        "Copied {keys} keys and {} leases, as of revision {revision}.",
        leases.len()
    ));
    summarize(&file.accounts, report);
    import(ImportRequest { accounts: Some(file.accounts), ..Default::default() })?;
    Ok(offline)
}
