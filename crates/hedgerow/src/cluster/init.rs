use std::path::Path;

use hedgerow_consensus::{CommitRule, Scheme};
use hedgerow_net::{Authority, Principal};
use hedgerow_replica::{ClientKey, HOTSTUFF_MEMBERS_MIN, MemberId};

use super::settings::{NO_BLS, Signing};
use super::{
    ADMINISTRATOR, AUTHORITY, CLUSTER_FILE, ClientDirectory, DEFAULT_CLIENT, Member, NodeDirectory,
    Settings, files, keys,
};
use crate::{Engine, Error};

/// How a new cluster agrees. An [`Engine`] converts to it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Protocol {
    engine: Engine,
    commit_rule: Option<CommitRule>,
    certificates: Option<Scheme>,
}

impl From<Engine> for Protocol {
    fn from(engine: Engine) -> Self {
        Self { engine, ..Self::default() }
    }
}

impl Protocol {
    /// Chooses when HotStuff commits.
    pub fn commit_rule(self, rule: CommitRule) -> Self {
        Self { commit_rule: Some(rule), ..self }
    }

    /// Chooses what HotStuff's certificates are.
    pub fn certificates(self, scheme: Scheme) -> Self {
        Self { certificates: Some(scheme), ..self }
    }

    fn check(self, members: &[Member]) -> Result<(), String> {
        let has_keys = members.iter().any(|member| member.key().is_some());
        match (self.engine, members.len()) {
            (Engine::HotStuff, count @ ..HOTSTUFF_MEMBERS_MIN) => Err(format!(
                "hotstuff needs {HOTSTUFF_MEMBERS_MIN} members to bear one that lies, not {count}"
            )),
            (Engine::HotStuff, _) if self.certificates == Some(Scheme::Simulated) => {
                Err("simulated signatures are only for the simulator".into())
            }
            (Engine::HotStuff, _) if !self.certificates.unwrap_or_default().is_built() => {
                Err(NO_BLS.into())
            }
            (Engine::HotStuff, _) => Ok(()),
            _ if has_keys || self.commit_rule.is_some() || self.certificates.is_some() => {
                Err("keys, a commit rule and certificates can be given only for hotstuff".into())
            }
            _ => Ok(()),
        }
    }
}

/// Writes a new cluster's settings and keys into `directory`, which must be empty or missing.
///
/// Each member gets a self-contained `directory/NAME/` to copy to its machine. The authority's
/// and the administrator's keys stay in `directory`. Under HotStuff, `directory/default.client/` is
/// for a [`Client`](crate::Client).
pub fn init(
    directory: impl AsRef<Path>,
    members: &[Member],
    protocol: impl Into<Protocol>,
) -> Result<(), Error> {
    create(directory.as_ref(), members, protocol.into(), None, |_| Ok(()))
}

pub(crate) fn check_new(root: &Path, members: &[Member], protocol: Protocol) -> Result<(), Error> {
    Member::check_list(members).and(protocol.check(members)).map_err(Error::settings)?;
    Ok(hedgerow_settings::files::check_vacant(root)?)
}

/// `furnish` fills each member's directory before anything can be started from it.
pub(crate) fn create(
    root: &Path,
    members: &[Member],
    protocol: Protocol,
    restored_hash_key: Option<[u8; 16]>,
    mut furnish: impl FnMut(&NodeDirectory) -> Result<(), Error>,
) -> Result<(), Error> {
    check_new(root, members, protocol)?;
    let scheme =
        (protocol.engine == Engine::HotStuff).then(|| protocol.certificates.unwrap_or_default());
    let enrol = |member: &Member| member.enrol(MemberId(rand::random()), scheme);
    let (founders, secrets): (_, Vec<_>) = members.iter().map(enrol).collect::<Result<_, _>>()?;
    let hash_key = restored_hash_key.unwrap_or_else(rand::random);
    let mut settings = Settings::new(rand::random(), hash_key, protocol.engine, founders);
    settings.restored = restored_hash_key.is_some();

    files::create_directories(root)?;
    let authority = Authority::generate()?;
    let others = match scheme {
        Some(scheme) => draft_signers(root, &mut settings, protocol, scheme, &authority)?,
        None => {
            files::draft_keys(root, ADMINISTRATOR, &authority.issue(Principal::Administrator)?)?
        }
    };
    let node_directories = Vec::from_iter(
        settings.members.iter().map(|it| NodeDirectory::within(root, &settings, it, true)),
    );
    for node_directory in &node_directories {
        files::ensure_directory(node_directory.path())?;
        furnish(node_directory)?;
    }
    for (node_directory, secret) in node_directories.iter().zip(&secrets) {
        files::publish(node_directory.draft(&authority, secret.as_ref())?)?;
    }
    files::publish(files::draft_keys(root, AUTHORITY, &authority.key_pair())?)?;
    files::publish(others)?;
    Ok(files::write(&root.join(CLUSTER_FILE), &settings.to_string())?)
}

/// Makes the keys of the administrator and of the first client, and puts them in the settings.
fn draft_signers(
    root: &Path,
    settings: &mut Settings,
    protocol: Protocol,
    certificates: Scheme,
    authority: &Authority,
) -> Result<Vec<files::Draft>, Error> {
    let (administrator, its_secret) = keys::given_or_new(None, Scheme::Ed25519)?;
    let (client, client_secret) = keys::given_or_new(None, Scheme::Ed25519)?;
    let keys = (&administrator, its_secret.as_ref());
    let mut drafts =
        files::draft_signing_keys(root, ADMINISTRATOR, keys, Principal::Administrator, authority)?;
    settings.signing = Some(Signing {
        commit_rule: protocol.commit_rule.unwrap_or_default(),
        certificates,
        administrator,
        epoch: 1,
        vacancies: 0,
        learners: Vec::new(),
        clients: vec![ClientKey { name: DEFAULT_CLIENT.into(), key: client.clone() }],
    });
    let path = ClientDirectory::path_within(root, DEFAULT_CLIENT);
    files::ensure_directory(&path)?;
    drafts.extend(ClientDirectory::draft(
        &path,
        settings,
        (&client, client_secret.as_ref()),
        authority,
    )?);
    Ok(drafts)
}
