//! Renewing keys, and revoking the old ones.

use std::path::Path;

use hedgerow_net::{Authority, KeyFiles, Principal, Provenance};

use super::Administrator;
use super::protocol::Question;
use crate::Error;
use crate::cluster::{ADMINISTRATOR, AUTHORITY, CLUSTER_FILE, NodeDirectory, Settings, files};

/// Writes new keys for the administrator, and for each member whose directory is within
/// `directory`. Returns those members' names. It needs only the authority's key.
///
/// Members take up new keys as they run, and each then has its old one revoked. The administrator's
/// old key stays valid until [`Administrator::revoke_old_keys`].
pub fn renew(directory: impl AsRef<Path>) -> Result<Vec<String>, Error> {
    let root = directory.as_ref();
    let settings = Settings::read(&root.join(CLUSTER_FILE))?;
    Administrator::check_has_authority(&settings)?;
    if settings.signing.is_some() {
        let why =
            "under hotstuff the members know each other's keys; use `hedgerow member replace`";
        return Err(Error::refused(why));
    }
    let authority = Authority::read(&KeyFiles::within(root, AUTHORITY))?;
    let old = Provenance::read(&KeyFiles::within(root, ADMINISTRATOR).certificate);
    let provenance = old.unwrap_or_default().renewed();
    let administrator = authority.issue_after(Principal::Administrator, &provenance)?;
    files::publish(files::draft_keys(root, ADMINISTRATOR, &administrator)?)?;
    let renew = |node_directory: NodeDirectory| {
        files::publish(node_directory.draft_keys(&authority)?).map(|()| node_directory.me.name)
    };
    let node_directories =
        settings.members.iter().filter_map(|member| NodeDirectory::find(root, member));
    node_directories.map(NodeDirectory::renewed).map(renew).collect()
}

impl Administrator {
    /// Has the cluster refuse every key of the administrator's that is older than this one. It needs
    /// a quorum. Returns the names of the members that will refuse them only once they have caught up.
    pub async fn revoke_old_keys(&self) -> Result<Vec<String>, Error> {
        let survey = self.survey_quorum().await?;
        self.insist(&survey.ready(), &Question::RevokeOldKeys, true).await?;
        // A member answers once it has applied the command, so each is asked in turn.
        let mut behind = Vec::from_iter(survey.members().map(|member| member.name));
        for member in survey.ready() {
            let patience = self.response_times.patience();
            if self.ask_within(patience, &member.route, &Question::RevokeOldKeys).await.is_ok() {
                behind.retain(|name| *name != member.route.name);
            }
        }
        Ok(behind)
    }
}
