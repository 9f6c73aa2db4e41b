//! `hedgerow etcd`: a member that is started as etcd is.

mod clients;
mod flags;
mod known_flags;
mod peers;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use hedgerow_database::AdminCommand;
use hedgerow_server::etcd::VERSION;

use self::flags::Flags;
use self::known_flags::{APPLIED, FIXED};
use self::peers::Peering;
use super::serve::{Launch, run_member};
use crate::logging;
use crate::output::say;
use crate::settings::{LogFormat, LogLevel};

pub(crate) async fn run(words: Vec<String>) -> anyhow::Result<()> {
    let text = |word: OsString| word.into_string().ok();
    let variables = std::env::vars_os().filter_map(|(name, value)| text(name).zip(text(value)));
    let flags = Flags::read(words, variables)?;
    if flags.switch("help")? == Some(true) {
        print_help();
        return Ok(());
    } else if flags.switch("version")? == Some(true) {
        say!("etcd Version: {VERSION}\nHedgerow Version: {}", env!("CARGO_PKG_VERSION"));
        return Ok(());
    }
    flags.check_none_is_refused()?;
    let levels = [
        ("debug", LogLevel::Debug),
        ("info", LogLevel::Info),
        ("warn", LogLevel::Warn),
        ("error", LogLevel::Error),
        ("panic", LogLevel::Error),
        ("fatal", LogLevel::Error),
    ];
    let formats = [("json", LogFormat::Json), ("console", LogFormat::Text)];
    let format = flags.choice("log-format", &formats)?.or(Some(LogFormat::Json));
    logging::start(flags.choice("log-level", &levels)?, format, false)?;
    if !flags.not_needed().is_empty() {
        tracing::info!(
            flags = flags.not_needed().join(" "),
            "these flags are not needed here, and do nothing"
        );
    }
    for (name, instead) in FIXED.iter().filter(|(name, _)| flags.text(name).is_some()) {
        tracing::warn!("--{name} does nothing here: {instead}");
    }
    if !flags.unknown.is_empty() {
        tracing::warn!(
            names = flags.unknown.join(" "),
            "these are no settings of etcd's, and do nothing"
        );
    }
    run_member(prepare(&flags), format).await
}

fn print_help() {
    say!(
        "Run one member with etcd's flags, ETCD_ variables or file\n\nUsage: hedgerow etcd [FLAGS]\n"
    );
    let width = APPLIED.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    APPLIED.iter().for_each(|(name, help)| say!("  --{name:width$}  {help}"));
    say!("\nFlags that tune Raft or etcd's store are taken, and do nothing.");
}

/// Starting beside etcd's own files would look like an etcd that has lost all its keys.
fn check_is_not_etcds(directory: &Path, flags: &Flags) -> anyhow::Result<()> {
    let places =
        [directory.join("member")].into_iter().chain(flags.text("wal-dir").map(PathBuf::from));
    for place in places {
        let names = match place.read_dir() {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            files => files.and_then(|files| files.map(|file| Ok(file?.file_name())).collect()),
        };
        let names: Vec<OsString> = names.with_context(|| {
            format!("cannot tell whether {} holds etcd's data", place.display())
        })?;
        // A volume of its own for the log has this even while it is empty.
        ensure!(
            names.iter().all(|name| name == "lost+found"),
            "{} holds etcd's own data, which is left as it is; give another --data-dir, and copy the keys from the \
             running etcd with `hedgerow import etcd://HOST:PORT`",
            place.display()
        );
    }
    Ok(())
}

async fn prepare(flags: &Flags) -> anyhow::Result<Launch> {
    let default_directory = format!("{}.etcd", flags.text("name").unwrap_or("default"));
    let directory = std::path::absolute(flags.text("data-dir").unwrap_or(&default_directory))?;
    check_is_not_etcds(&directory, flags)?;
    let quota = flags.parsed::<i64>("quota-backend-bytes")?.filter(|&bytes| bytes != 0);
    let mut port = clients::open_port(flags, &directory).await?;
    let Peering { listen, urls } = Peering::settle(flags, &directory).await?;
    port.terms.peer_urls = urls;
    // A member with the cluster's own keys knows its address, and is not held to loopback.
    let is_told = urls.is_some() || flags.text("listen-peer-urls").is_some();
    let options = hedgerow::Options::default();
    Ok(Launch {
        directory,
        options: if is_told { options.peer_listen(listen.to_string()) } else { options },
        etcd: Some(port),
        quota: quota.map(|bytes| AdminCommand::SetQuota(bytes.try_into().ok())),
        ..Launch::default()
    })
}
