use std::fs;
use std::path::Path;

use hedgerow_net::{Authority, Principal};
use hedgerow_replica::PeerId;

use super::{ADMINISTRATOR, AUTHORITY, CLUSTER_FILE, Home, Member, Settings, files};
use crate::{Engine, Error};

/// Writes a new cluster's settings and keys into `directory`, which must be empty or missing.
///
/// Each member gets a self-contained `directory/NAME/` to copy to its machine. The authority's
/// and the administrator's keys stay in `directory`.
pub fn init(directory: impl AsRef<Path>, members: &[Member], engine: Engine) -> Result<(), Error> {
    create(directory.as_ref(), members, engine, None, |_| Ok(()))
}

pub(crate) fn check_new(root: &Path, members: &[Member]) -> Result<(), Error> {
    Member::check_list(members).map_err(Error::Settings)?;
    match fs::read_dir(root).is_ok_and(|mut files| files.next().is_some()) {
        true => Err(Error::Settings(format!("{} is not empty", root.display()))),
        false => Ok(()),
    }
}

/// `furnish` fills each member's directory before anything can be started from it.
pub(crate) fn create(
    root: &Path,
    members: &[Member],
    engine: Engine,
    restored_hash_key: Option<[u8; 16]>,
    mut furnish: impl FnMut(&Home) -> Result<(), Error>,
) -> Result<(), Error> {
    check_new(root, members)?;
    fs::create_dir_all(root).map_err(Error::file("create", root))?;
    files::sync_parent(root)?;
    let founders = members.iter().map(|member| member.with_id(PeerId(rand::random()))).collect();
    let hash_key = restored_hash_key.unwrap_or_else(rand::random);
    let mut settings = Settings::new(rand::random(), hash_key, engine, founders);
    settings.restored = restored_hash_key.is_some();
    let homes =
        Vec::from_iter(settings.members.iter().map(|it| Home::within(root, &settings, it, true)));
    for home in &homes {
        files::ensure_directory(home.path())?;
        furnish(home)?;
    }

    let authority = Authority::generate()?;
    homes.iter().try_for_each(|home| files::publish(home.draft(&authority)?))?;
    files::publish(files::draft_keys(root, AUTHORITY, &authority.key_pair())?)?;
    let administrator = authority.issue(Principal::Administrator)?;
    files::publish(files::draft_keys(root, ADMINISTRATOR, &administrator)?)?;
    files::write(&root.join(CLUSTER_FILE), &settings.to_string())
}
