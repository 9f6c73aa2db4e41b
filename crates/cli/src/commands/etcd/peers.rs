//! What etcd's flags say of this member's peers, and the settings that come of it.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use hedgerow::Member;
use hedgerow::drop_in::Bootstrap;
use hedgerow_net::{AllowedNames, Authority, HostKeys};
use hedgerow_server::etcd::PeerUrls;
use hedgerow_settings::files;

use super::flags::Flags;
use crate::listen::{ClientUrl, ListenAddress};

const DEFAULT_URL: &str = "http://localhost:2380";

/// How this member meets its peers.
pub(super) struct Peering {
    pub(super) listen: ListenAddress,
    /// `None` if they have keys from the cluster's own authority, as after `hedgerow restore`.
    pub(super) urls: Option<PeerUrls>,
}

fn only_url(flags: &Flags, name: &str) -> anyhow::Result<Option<String>> {
    let mut urls = flags.list(name);
    ensure!(urls.len() <= 1, "--{name} has several URLs, and a member has one for its peers");
    Ok(urls.pop())
}

fn listen_url(flags: &Flags) -> anyhow::Result<String> {
    Ok(only_url(flags, "listen-peer-urls")?.unwrap_or(DEFAULT_URL.into()))
}

/// The operator's own certificates, if the peers' URLs call for them and they are given.
fn given_keys(flags: &Flags) -> anyhow::Result<Option<HostKeys>> {
    let path = |name| flags.text(name).map(std::path::absolute).transpose();
    let paths = [path("peer-cert-file")?, path("peer-key-file")?, path("peer-trusted-ca-file")?];
    let allowed = AllowedNames {
        common_names: flags.list("peer-cert-allowed-cn"),
        hosts: flags.list("peer-cert-allowed-hostname"),
    };
    match paths {
        // As in etcd, the scheme decides.
        _ if !listen_url(flags)?.starts_with("https:") => Ok(None),
        [Some(certificate), Some(key), Some(authority)] => {
            Ok(Some(HostKeys { certificate, key, authority, allowed }))
        }
        [None, None, None] => Ok(None),
        _ => bail!(
            "mutual TLS needs all of --peer-cert-file, --peer-key-file and --peer-trusted-ca-file"
        ),
    }
}

/// The keys of a member on loopback that has none. They prove nothing, as a plain URL does not.
fn public_keys(directory: &Path, address: Option<&str>) -> anyhow::Result<HostKeys> {
    let path = |name: &str| -> PathBuf { directory.join(name) };
    let keys = HostKeys {
        certificate: path("loopback.crt"),
        key: path("loopback.key"),
        authority: path("loopback-authority.crt"),
        allowed: AllowedNames::default(),
    };
    let own = address.map(str::parse::<ListenAddress>).transpose().map_err(|why| anyhow!(why))?;
    let hosts = ["localhost", "127.0.0.1", "::1"].map(String::from).into_iter();
    let authority = Authority::public();
    let issued =
        authority.issue_for_hosts(hosts.chain(own.map(|it| it.host_and_port().0)).collect())?;
    let had_keys = keys.authority.exists();
    let written = files::Draft::with_text(&keys.key, &issued.key).and_then(|key| {
        let certificate = files::Draft::with_text(&keys.certificate, &issued.certificate)?;
        key.publish().and(certificate.publish())?;
        files::write(&keys.authority, &authority.key_pair().certificate)
    });
    match written {
        // A member must start on a full disk too.
        Err(error) if !had_keys => bail!(error.message),
        _ => Ok(keys),
    }
}

/// What a member without settings needs to get them.
fn bootstrap(
    flags: &Flags,
    urls: PeerUrls,
    address: &str,
    listen: &ListenAddress,
) -> anyhow::Result<Bootstrap> {
    let me = Member::new(flags.text("name").unwrap_or("default"), address).context("in --name")?;
    let member = |entry: &String| {
        let (name, url) =
            entry.split_once('=').with_context(|| format!("{entry:?} must be NAME=URL"))?;
        anyhow::Ok(Member::new(name, &urls.address(url).map_err(|why| anyhow!(why))?)?)
    };
    // The list that `etcdctl member add` prints has no name for another member that has yet to start.
    let listed = flags.list("initial-cluster").into_iter().filter(|entry| !entry.starts_with('='));
    let mut members = Result::<Vec<_>, _>::from_iter(listed.map(|it| member(&it)))
        .context("in --initial-cluster")?;
    if members.is_empty() {
        members.push(me.clone());
    }
    ensure!(
        members.contains(&me),
        "--initial-cluster lacks {me}, which --name and --initial-advertise-peer-urls make of this member"
    );
    let is_new = flags
        .choice("initial-cluster-state", &[("new", true), ("existing", false)])?
        .unwrap_or(true);
    ensure!(
        is_new || members.len() > 1,
        "--initial-cluster must have a member of the existing cluster beside this one"
    );
    let founding_token =
        is_new.then(|| flags.text("initial-cluster-token").unwrap_or("etcd-cluster").into());
    Ok(Bootstrap { me, members, founding_token, peer_listen: listen.to_string() })
}

impl Peering {
    /// Leaves `directory` with the settings that the member starts from. If it has none yet, that waits for its peers.
    pub(super) async fn settle(flags: &Flags, directory: &Path) -> anyhow::Result<Self> {
        let listen = listen_url(flags)?
            .parse::<ClientUrl>()
            .map_err(|why| anyhow!("--listen-peer-urls: {why}"))?
            .address;
        let (given, has_settings) = (given_keys(flags)?, Bootstrap::is_done(directory));
        if has_settings && given.is_none() && !Bootstrap::has_host_keys(directory)? {
            return Ok(Self { listen, urls: None });
        }
        let urls = if given.is_some() { PeerUrls::Secure } else { PeerUrls::Loopback };
        let address_in = |url: &str| urls.address(url).map_err(|why| anyhow!(why));
        address_in(&listen_url(flags)?).context("in --listen-peer-urls")?;
        let advertised = only_url(flags, "initial-advertise-peer-urls")?;
        let address =
            advertised.or((!has_settings).then(|| DEFAULT_URL.into())).as_deref().map(address_in);
        let address = address.transpose().context("in --initial-advertise-peer-urls")?;
        let bootstrap = address
            .as_ref()
            .filter(|_| !has_settings)
            .map(|it| bootstrap(flags, urls, it, &listen))
            .transpose()?;

        create_private(directory)?;
        let keys = given.map_or_else(|| public_keys(directory, address.as_deref()), Ok)?;
        match bootstrap {
            Some(bootstrap) => bootstrap.run(directory, keys).await?,
            None => Bootstrap::update(directory, keys, address.as_deref())?,
        }
        Ok(Self { listen, urls: Some(urls) })
    }
}

/// Makes a directory that only its owner can enter, unless it is there.
pub(super) fn create_private(directory: &Path) -> anyhow::Result<()> {
    let above = directory.parent().filter(|parent| !parent.exists());
    let created = above.into_iter().try_for_each(files::create_directories);
    created
        .and_then(|()| files::ensure_directory(directory))
        .map(drop)
        .map_err(|error| anyhow!(error.message))
}
