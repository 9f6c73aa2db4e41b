//! A cluster's files.
//!
//! ```text
//! DIR/cluster.toml                          the id, the engine and the members
//! DIR/cluster.founded                       marks a cluster that has been seen to run
//! DIR/authority.crt, authority.key          signs the other certificates
//! DIR/administrator.crt, administrator.key
//! DIR/NAME/member.toml                      as cluster.toml, and which member this is
//! DIR/NAME/authority.crt, member.crt, member.key
//! DIR/NAME/founded                          marks a founder that has run
//! DIR/NAME/data/                            the log and the store, made at the first start
//! DIR/NAME.client/cluster.toml              under HotStuff: the part that is public
//! DIR/NAME.client/authority.crt, client.crt, client.key
//! ```
//!
//! A member that has [found its own settings](crate::drop_in::Bootstrap) has one directory, with both `cluster.toml`
//! and `member.toml`. They name its keys, which are elsewhere.

mod client_directory;
pub(crate) mod files;
mod init;
pub(crate) mod keys;
mod member;
mod node_directory;
mod settings;

use std::path::Path;

use hedgerow_replica::Contact;

pub(crate) use self::client_directory::{ClientDirectory, DEFAULT_CLIENT};
pub use self::init::{Protocol, init};
pub(crate) use self::init::{check_new, create};
pub use self::keys::{PublicKey, keygen};
pub use self::member::Member;
pub(crate) use self::member::{is_unstarted, unstarted_name};
pub(crate) use self::node_directory::NodeDirectory;
pub(crate) use self::settings::{Hex, Settings};
use crate::Error;

pub(crate) const CLUSTER_FILE: &str = "cluster.toml";
pub(crate) const AUTHORITY: &str = hedgerow_net::KeyFiles::AUTHORITY;
pub(crate) const ADMINISTRATOR: &str = "administrator";

/// The members of the cluster in `directory`, as of the last change that was made from there.
pub fn members(directory: impl AsRef<Path>) -> Result<Vec<Member>, Error> {
    let settings = Settings::read(&directory.as_ref().join(CLUSTER_FILE))?;
    let member = |Contact { name, address, key, .. }| {
        Ok(key.map(PublicKey).into_iter().fold(Member::new(&name, &address)?, Member::with_key))
    };
    settings.members.into_iter().map(member).collect()
}
