//! A cluster's files.
//!
//! ```text
//! DIR/cluster.toml                          the id, the engine and the members
//! DIR/authority.crt, authority.key          signs the other certificates
//! DIR/administrator.crt, administrator.key
//! DIR/NAME/member.toml                      as cluster.toml, and which member this is
//! DIR/NAME/authority.crt, member.crt, member.key
//! DIR/NAME/founded                          marks a founder that has run
//! DIR/NAME/data/                            the log and the store, made at the first start
//! ```

pub(crate) mod files;
mod home;
mod init;
mod member;
mod settings;

use std::path::Path;

pub(crate) use self::home::Home;
pub use self::init::init;
pub(crate) use self::init::{check_new, create};
pub use self::member::Member;
pub(crate) use self::settings::{Hex, Settings};
use crate::Error;

pub(crate) const CLUSTER_FILE: &str = "cluster.toml";
pub(crate) const AUTHORITY: &str = "authority";
pub(crate) const ADMINISTRATOR: &str = "administrator";

/// The members of the cluster in `directory`, as of the last change that was made from there.
pub fn members(directory: impl AsRef<Path>) -> Result<Vec<Member>, Error> {
    let settings = Settings::read(&directory.as_ref().join(CLUSTER_FILE))?;
    settings.members.iter().map(|member| Member::new(&member.name, &member.address)).collect()
}
