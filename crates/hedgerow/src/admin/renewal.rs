use std::path::Path;

use hedgerow_net::{Authority, KeyFiles, Principal};

use crate::Error;
use crate::cluster::{ADMINISTRATOR, AUTHORITY, CLUSTER_FILE, Home, Settings, files};

/// Writes new keys for the administrator, and for each member whose directory is within
/// `directory`. Returns those members' names. It needs only the authority's key.
///
/// Members take up new keys as they run. The old ones stay valid.
pub fn renew(directory: impl AsRef<Path>) -> Result<Vec<String>, Error> {
    let root = directory.as_ref();
    let settings = Settings::read(&root.join(CLUSTER_FILE))?;
    if settings.signing.is_some() {
        let why =
            "under hotstuff the members know each other's keys; use `hedgerow member replace`";
        return Err(Error::Refused(why.into()));
    }
    let authority = Authority::read(&KeyFiles::within(root, AUTHORITY))?;
    let administrator = authority.issue(Principal::Administrator)?;
    files::publish(files::draft_keys(root, ADMINISTRATOR, &administrator)?)?;
    let renew = |home: Home| files::publish(home.draft_keys(&authority)?).map(|()| home.me.name);
    settings.members.iter().filter_map(|member| Home::find(root, member)).map(renew).collect()
}
