//! A cluster's files.
//!
//! ```text
//! DIR/cluster.toml                          the id, the engine and the members
//! DIR/authority.crt, authority.key          signs the other certificates
//! DIR/administrator.crt, administrator.key
//! DIR/NAME/member.toml                      as cluster.toml, and which member this is
//! DIR/NAME/authority.crt, member.crt, member.key
//! DIR/NAME/data/                            the log and the store, made at the first start
//! ```

mod init;
mod member;
mod settings;

use std::path::Path;

use hedgerow_net::{Endpoint, KeyPair, Principal, Terms};
use hedgerow_replica::{MESSAGE_BYTES_MAX, PROTOCOL_VERSION};

pub use self::init::init;
pub use self::member::{Engine, Member};
pub(crate) use self::settings::Settings;
use crate::Error;

const CLUSTER_FILE: &str = "cluster.toml";
const MEMBER_FILE: &str = "member.toml";
const AUTHORITY: &str = "authority";
const ADMINISTRATOR: &str = "administrator";
const MEMBER: &str = "member";
pub(crate) const DATA_DIRECTORY: &str = "data";

/// The members of the cluster that [`init()`] wrote to `directory`.
pub fn members(directory: impl AsRef<Path>) -> Result<Vec<Member>, Error> {
    Ok(Settings::read(&directory.as_ref().join(CLUSTER_FILE))?.members)
}

/// The settings, this member's index in them, and its end of the mesh.
pub(crate) fn load_member(directory: &Path) -> Result<(Settings, usize, Endpoint), Error> {
    let (settings, index) = read_member(directory)?;
    let principal = Principal::Member(settings.members[index].name());
    let endpoint = load_endpoint(directory, &settings, MEMBER, principal)?;
    Ok((settings, index, endpoint))
}

pub(crate) fn read_member(directory: &Path) -> Result<(Settings, usize), Error> {
    let path = directory.join(MEMBER_FILE);
    if !path.exists() && directory.join(CLUSTER_FILE).exists() {
        let directory = directory.display();
        let advice = format!("{directory} is a whole cluster; give one member's {directory}/NAME");
        return Err(Error::Settings(advice));
    }
    let settings = Settings::read(&path)?;
    let name = settings.name.as_deref().unwrap_or_default();
    let Some(index) = settings.members.iter().position(|member| member.name() == name) else {
        let problem = format!("{}: name = {name:?} is not among the members", path.display());
        return Err(Error::Settings(problem));
    };
    Ok((settings, index))
}

pub(crate) fn load_administrator(directory: &Path) -> Result<(Settings, Endpoint), Error> {
    let settings = Settings::read(&directory.join(CLUSTER_FILE))?;
    let endpoint = load_endpoint(directory, &settings, ADMINISTRATOR, Principal::Administrator)?;
    Ok((settings, endpoint))
}

fn load_endpoint(
    directory: &Path,
    settings: &Settings,
    stem: &str,
    principal: Principal<'_>,
) -> Result<Endpoint, Error> {
    let read_pem = |stem: &str, extension: &str| {
        let text = read_text(&directory.join(stem).with_extension(extension))?;
        Ok(text.lines().flat_map(|line| [line.trim(), "\n"]).collect::<String>())
    };
    let own = KeyPair { certificate: read_pem(stem, "crt")?, key: read_pem(stem, "key")? };
    let dial = |member: &Member| hedgerow_net::Member {
        name: member.name().to_owned(),
        address: member.address().to_owned(),
    };
    let terms = Terms {
        version: PROTOCOL_VERSION,
        cluster: settings.cluster.0,
        members: settings.members.iter().map(dial).collect(),
        message_bytes_max: MESSAGE_BYTES_MAX,
    };
    let refuse = |problem| Error::Settings(format!("{}: {problem}", directory.display()));
    match Endpoint::new(terms, &read_pem(AUTHORITY, "crt")?, &own) {
        Ok(endpoint) if endpoint.is(principal) => Ok(endpoint),
        Ok(_) => Err(refuse(format!("{stem}.crt was issued to someone else"))),
        Err(problem) => Err(refuse(problem.to_string())),
    }
}

/// Reads a file that a person may have edited, and so given a byte-order mark.
fn read_text(path: &Path) -> Result<String, Error> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        Err(cause) => Err(Error::Settings(format!("cannot read {}: {cause}", path.display()))),
    }
}
