//! What etcd's flags say of this member's clients.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use hedgerow_net::{AllowedNames, Authority, ClientTls, KeyFiles, TlsPolicy};
use hedgerow_server::etcd::{Listener, Port, Retention, Terms};
use hedgerow_settings::files;

use super::flags::Flags;
use super::peers::create_private;
use crate::listen::{ClientUrl, advertised_urls};

const DEFAULT_URL: &str = "http://localhost:2379";

const REQUEST_BYTES_LIMIT: usize = 32 << 20;
const TXN_OPS_LIMIT: u32 = 16_384;
const NOTICE_INTERVAL_MIN: Duration = Duration::from_millis(100);

/// A time in Go's syntax, or in a file a number of nanoseconds.
fn duration(text: &str) -> Result<Duration, humantime::DurationError> {
    text.parse().map(Duration::from_nanos).or_else(|_| humantime::parse_duration(text))
}

fn retention(flags: &Flags) -> anyhow::Result<Option<Retention>> {
    let modes = [("periodic", true), ("revision", false)];
    let is_periodic = flags.choice("auto-compaction-mode", &modes)?.unwrap_or(true);
    let read = |text: &str| match (text.parse::<u32>(), is_periodic) {
        (Ok(hours), true) => Ok(Retention::Period(Duration::from_hours(hours.into()))),
        (Err(_), true) => duration(text)
            .map(Retention::Period)
            .map_err(|_| "expected hours, or a time such as 30m"),
        (_, false) => {
            text.parse().map(Retention::Revisions).map_err(|_| "expected a number of revisions")
        }
    };
    let keeps_all = [Retention::Period(Duration::ZERO), Retention::Revisions(0)];
    Ok(flags.with("auto-compaction-retention", read)?.filter(|it| !keeps_all.contains(it)))
}

fn terms(flags: &Flags) -> anyhow::Result<Terms> {
    let usual = Terms::default();
    let request_bytes_max =
        flags.parsed("max-request-bytes")?.filter(|&it| it > 0).unwrap_or(usual.request_bytes_max);
    ensure!(
        request_bytes_max <= REQUEST_BYTES_LIMIT,
        "--max-request-bytes can be at most {REQUEST_BYTES_LIMIT}"
    );
    let txn_ops_max = flags.parsed::<u32>("max-txn-ops")?.filter(|&it| it > 0);
    let notice_interval =
        flags.with("watch-progress-notify-interval", duration)?.filter(|it| !it.is_zero());
    Ok(Terms {
        certificates_name_users: flags.switch("client-cert-auth")? == Some(true),
        serves_stale_reads: true,
        has_gateway: flags.switch("enable-grpc-gateway")? != Some(false),
        origins: flags.list("cors"),
        retention: retention(flags)?,
        request_bytes_max,
        txn_ops_max: txn_ops_max.map(|it| it.min(TXN_OPS_LIMIT)),
        notice_interval: notice_interval
            .map_or(usual.notice_interval, |it| it.max(NOTICE_INTERVAL_MIN)),
        ..usual
    })
}

/// A certificate from an authority that is forgotten at once. It is kept, since clients may have pinned it.
fn own_certificate(directory: &Path, hosts: Vec<String>) -> anyhow::Result<[PathBuf; 2]> {
    let [certificate, key] = ["auto-tls.crt", "auto-tls.key"].map(|name| directory.join(name));
    if !certificate.exists() {
        create_private(directory)?;
        let issued = Authority::generate()?.issue_for_hosts(hosts)?;
        let written = files::write(&key, &issued.key)
            .and_then(|()| files::write(&certificate, &issued.certificate));
        written.map_err(|error| anyhow!(error.message))?;
    }
    Ok([certificate, key])
}

fn tls(flags: &Flags, directory: &Path, hosts: Vec<String>) -> anyhow::Result<ClientTls> {
    let path = |name| flags.text(name).map(PathBuf::from);
    let [certificate, key] = match (path("cert-file"), path("key-file")) {
        (Some(certificate), Some(key)) => [certificate, key],
        (None, None) if flags.switch("auto-tls")? == Some(true) => {
            own_certificate(directory, hosts)?
        }
        _ => bail!("an https:// URL for clients needs --cert-file and --key-file"),
    };
    let authority = path("trusted-ca-file");
    let allowed = AllowedNames {
        hosts: flags.list("client-cert-allowed-hostname"),
        common_names: flags.list("client-cert-allowed-cn"),
    };
    let needs_authority =
        flags.switch("client-cert-auth")? == Some(true) || allowed != AllowedNames::default();
    ensure!(
        authority.is_some() || !needs_authority,
        "clients' certificates can be checked only with --trusted-ca-file"
    );
    let is_version_1_3 = |name| flags.choice(name, &[("TLS1.2", false), ("TLS1.3", true)]);
    let policy = TlsPolicy {
        allows_version_1_2: is_version_1_3("tls-min-version")? != Some(true),
        allows_version_1_3: is_version_1_3("tls-max-version")? != Some(false),
        cipher_suites: flags.list("cipher-suites"),
        allowed,
    };
    Ok(ClientTls::new(KeyFiles { certificate, key, authority }, Listener::PROTOCOLS, policy)?)
}

pub(super) async fn open_port(flags: &Flags, directory: &Path) -> anyhow::Result<Port> {
    let terms = terms(flags)?;
    let urls = advertised_urls(flags.text("advertise-client-urls").unwrap_or_default());
    let urls = urls.context("in --advertise-client-urls")?;
    let mut places = Vec::new();
    for name in ["listen-client-urls", "listen-client-http-urls", "listen-metrics-urls"] {
        let mut listed = flags.list(name);
        listed.extend((places.is_empty() && listed.is_empty()).then(|| DEFAULT_URL.into()));
        for url in listed {
            let parsed =
                url.parse::<ClientUrl>().map_err(|why| anyhow!("--{name}={url}: {why}"))?;
            ensure!(
                parsed.is_secure.is_some(),
                "--{name}={url}: a URL must start with http:// or https://"
            );
            places.push((parsed, name == "listen-metrics-urls"));
        }
    }
    let secure = places.iter().filter(|(url, _)| url.is_secure == Some(true));
    let hosts = Vec::from_iter(secure.map(|(url, _)| url.address.host_and_port().0));
    let tls = (!hosts.is_empty()).then(|| tls(flags, directory, hosts)).transpose()?;
    let mut listeners = Vec::new();
    for (ClientUrl { address, is_secure }, is_for_monitoring) in places {
        let tls = tls.clone().filter(|_| is_secure == Some(true));
        if tls.is_none() && !is_for_monitoring && !address.is_loopback().await? {
            tracing::warn!(%address, "serves clients beyond loopback without TLS");
        }
        listeners.push(Listener { socket: address.bind("clients").await?, tls, is_for_monitoring });
    }
    Ok(Port { listeners, urls, terms })
}

#[cfg(test)]
mod tests {
    use super::super::flags::tests::flags;
    use super::*;

    #[test]
    fn a_retention_is_read_as_etcd_reads_it() {
        let minutes = |count| Some(Retention::Period(Duration::from_mins(count)));
        for (mode, text, expected) in [
            ("", "0", None),
            ("", "2", minutes(120)),
            ("periodic", "1h30m", minutes(90)),
            ("periodic", "1.5h", minutes(90)),
            ("periodic", "0s", None),
            ("revision", "1000", Some(Retention::Revisions(1000))),
        ] {
            let line = format!("--auto-compaction-mode={mode} --auto-compaction-retention={text}");
            assert_eq!(retention(&flags(&line).unwrap()).unwrap(), expected, "{line}");
        }
        for line in [
            "--auto-compaction-mode=daily",
            "--auto-compaction-mode=revision --auto-compaction-retention=1h",
        ] {
            assert!(retention(&flags(line).unwrap()).unwrap_err().to_string().contains("expected"));
        }
    }
}
