//! One member's directory.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use hedgerow_consensus::Signer;
use hedgerow_disk::{Log, OsDirectory};
use hedgerow_net::{Authority, Endpoint, KeyFiles, Principal, Provenance, SigningKey};
use hedgerow_replica::{ByzantineConfig, Config, Contact, GroupId, Limits, MemberId};
use hedgerow_store::Checkpointer;

use super::files::{self, Draft};
use super::{CLUSTER_FILE, Hex, Settings};
use crate::{Error, Version};

const MEMBER_FILE: &str = "member.toml";
const MEMBER: &str = "member";
const DATA_DIRECTORY: &str = "data";

/// Outside the data directory, so that it outlives the data.
const FOUNDED_FILE: &str = "founded";

/// Marks a lone founder that has learned of a cluster before its own.
const SUPERSEDED_FILE: &str = "superseded";

/// Marks a lone founder that has had peers, which its settings do not list.
const GROWN_FILE: &str = "grown";

/// Within the data directory. Unlike the log, it can be read however damaged the data is.
const OWNER_FILE: &str = "owner";

/// One member's settings and keys, and where they are.
#[derive(Clone)]
pub(crate) struct NodeDirectory {
    path: PathBuf,
    pub(crate) settings: Settings,
    pub(crate) me: Contact,
    /// The provenance of the keys that are drafted for it.
    provenance: Provenance,
    /// Whether its cluster has, or has had, other members.
    has_had_peers: bool,
}

impl NodeDirectory {
    pub(crate) fn read(path: &Path) -> Result<Self, Error> {
        let file = path.join(MEMBER_FILE);
        if !file.exists() && path.join(CLUSTER_FILE).exists() {
            let path = path.display();
            let advice = format!("{path} is a whole cluster; give one member's {path}/NAME");
            return Err(Error::settings(advice));
        }
        let mut settings = Settings::read_private(&file)?;
        let name = settings.name.as_deref().unwrap_or_default().trim();
        let Some(me) = settings.members.iter_mut().find(|member| member.name == name) else {
            let problem = format!("{}: name = {name:?} is not among the members", file.display());
            return Err(Error::settings(problem));
        };
        // After `member replace`, the new keys may have been copied beside the old settings.
        let certificate = KeyFiles::within(path, MEMBER).certificate;
        if let Some(successor) = Provenance::successor_of(me.id.0, &certificate) {
            (me.id, settings.founder) = (MemberId(successor), false);
        }
        let (me, provenance) = (me.clone(), Provenance::read(&certificate).unwrap_or_default());
        let has_had_peers = settings.members.len() > 1 || path.join(GROWN_FILE).exists();
        Ok(Self { path: path.into(), settings, me, provenance, has_had_peers })
    }

    pub(crate) fn exists(path: &Path) -> bool {
        path.join(MEMBER_FILE).symlink_metadata().is_ok()
    }

    /// Writes the files of a member that is its own administrator. It leaves those that would not change, so that it
    /// starts on a full disk too.
    pub(crate) fn write_alone(path: &Path, settings: &Settings) -> Result<(), Error> {
        let of_cluster = Settings { name: None, founder: false, ..settings.clone() };
        for (file, settings) in [(CLUSTER_FILE, &of_cluster), (MEMBER_FILE, settings)] {
            if Settings::read(&path.join(file)).ok().as_ref() != Some(settings) {
                files::write(&path.join(file), &settings.to_string())?;
            }
        }
        Ok(())
    }

    /// Whether it has drawn a cluster without asking anybody, as it would after losing its disk, and nobody has joined.
    pub(crate) fn has_founded_unasked(&self) -> bool {
        let Settings { founder, restored, host_keys, .. } = &self.settings;
        *founder && !restored && !self.has_had_peers && host_keys.is_some()
    }

    /// Notes that the member has peers. If its files do not show that yet, returns the work that records it.
    pub(crate) fn on_peers(&mut self) -> Option<impl FnOnce() + use<>> {
        let mark = self.path.join(GROWN_FILE);
        let is_news = !std::mem::replace(&mut self.has_had_peers, true);
        is_news.then_some(move || {
            if let Err(error) = files::write(&mark, "This member has had peers.\n") {
                tracing::warn!(error = error.message, "cannot note that this member has peers");
            }
        })
    }

    /// Keeps the member from starting again, since `caller` is of an earlier cluster. Returns why it must stop.
    pub(crate) fn supersede(&self, caller: SocketAddr) -> Error {
        let note = format!("A member of an earlier cluster has called from {}.\n", caller.ip());
        if let Err(error) = files::write(&self.path.join(SUPERSEDED_FILE), &note) {
            tracing::error!(
                error = error.message,
                "cannot record that this cluster must not serve"
            );
        }
        self.superseded_error()
    }

    pub(crate) fn check_not_superseded(&self) -> Result<(), Error> {
        if self.path.join(SUPERSEDED_FILE).exists() { Err(self.superseded_error()) } else { Ok(()) }
    }

    fn superseded_error(&self) -> Error {
        let (path, mark) = (self.path.display(), self.path.join(SUPERSEDED_FILE));
        Error::settings(format!(
            "this member has founded a new cluster, and a member of an earlier one has called it, so it \
             has probably lost its volume. To rejoin, move {path} away, and start with \
             --initial-cluster-state=existing and all members in --initial-cluster. To keep the new \
             cluster, stop the old members and delete {}",
            mark.display()
        ))
    }

    /// The node directory of `me` within the cluster's directory `root`.
    pub(crate) fn within(root: &Path, cluster: &Settings, me: &Contact, is_founder: bool) -> Self {
        let (settings, provenance) = (cluster.for_member(&me.name, is_founder), Default::default());
        let has_had_peers = cluster.members.len() > 1;
        Self { path: root.join(&me.name), settings, me: me.clone(), provenance, has_had_peers }
    }

    /// Makes it the directory of a member that takes the place of `old`, whose files may still be there.
    pub(crate) fn replacing(self, old: MemberId) -> Self {
        let provenance = Self::read(&self.path)
            .map(|node_directory| node_directory.provenance)
            .unwrap_or_default();
        Self { provenance: provenance.succeeded(old.0), ..self }
    }

    /// Has it draft keys of the next generation.
    pub(crate) fn renewed(self) -> Self {
        Self { provenance: self.provenance.renewed(), ..self }
    }

    /// Reads the directory of `me` within `root`, if its files are there.
    pub(crate) fn find(root: &Path, me: &Contact) -> Option<Self> {
        Self::read(&root.join(&me.name)).ok().filter(|node_directory| node_directory.me.id == me.id)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn default_data(&self) -> PathBuf {
        self.path.join(DATA_DIRECTORY)
    }

    pub(crate) fn draft_keys(&self, authority: &Authority) -> Result<Vec<Draft>, Error> {
        let keys = authority.issue_after(Principal::Member(self.me.id.0), &self.provenance)?;
        files::draft_keys(&self.path, MEMBER, &keys)
    }

    /// All its files. The settings come last, so that a node directory that has them is whole.
    pub(crate) fn draft(
        &self,
        authority: &Authority,
        secret: Option<&SigningKey>,
    ) -> Result<Vec<Draft>, Error> {
        let principal = Principal::Member(self.me.id.0);
        let mut drafts = match &self.me.key {
            Some(key) => {
                files::draft_signing_keys(&self.path, MEMBER, (key, secret), principal, authority)?
            }
            None => self.draft_keys(authority)?,
        };
        drafts.push(files::draft_authority(&self.path, authority)?);
        drafts.push(Draft::with_text(&self.path.join(MEMBER_FILE), &self.settings.to_string())?);
        Ok(drafts)
    }

    pub(crate) fn endpoint(&self) -> Result<Endpoint, Error> {
        let (principal, files) =
            (Principal::Member(self.me.id.0), KeyFiles::within(&self.path, MEMBER));
        self.settings.endpoint(principal, files)
    }

    pub(crate) fn may_found(&self) -> bool {
        self.settings.founder && !self.path.join(FOUNDED_FILE).exists()
    }

    /// Founders that have all lost their data would otherwise start a second cluster, which is
    /// empty and takes writes.
    pub(crate) fn forbid_founding(&self) -> Result<(), Error> {
        self.write_founded_file("")
    }

    /// Forbids founding again, now that the founders have met. Returns whether this member may go on to found the
    /// cluster with that `disk`, which it may only if no other has been recorded before.
    pub(crate) fn record_founding(&self, disk: u64) -> Result<bool, Error> {
        let line = format!("Its disk was {disk:016x}.\n");
        self.write_founded_file(&line)?;
        Ok(fs::read_to_string(self.path.join(FOUNDED_FILE)).is_ok_and(|note| note.ends_with(&line)))
    }

    fn write_founded_file(&self, last_line: &str) -> Result<(), Error> {
        let note = "This member's cluster has been founded, and must never be founded again.\n";
        if self.may_found() {
            files::write(&self.path.join(FOUNDED_FILE), &[note, last_line].concat())?;
        }
        Ok(())
    }

    fn byzantine(&self) -> Result<Option<ByzantineConfig>, Error> {
        let Some((signing, validator_set)) =
            self.settings.signing.as_ref().zip(self.settings.validator_set())
        else {
            return Ok(None);
        };
        let file = KeyFiles::within(&self.path, MEMBER).key;
        let signer = Signer::new(SigningKey::read(&file)?.secret, self.settings.domain(signing));
        if self.me.key != Some(signer.public_key()) {
            let (file, name) = (file.display(), &self.me.name);
            return Err(Error::settings(format!(
                "{file} is not the key that {MEMBER_FILE} has for {name}"
            )));
        }
        let (rule, administrator) = (signing.commit_rule, signing.administrator.clone());
        Ok(Some(ByzantineConfig { signer, rule, administrator, validator_set }))
    }

    pub(crate) fn config(&self) -> Result<Config, Error> {
        Ok(Config {
            cluster: self.settings.cluster.0,
            hash_key: self.settings.hash_key(),
            group: GroupId::ROOT,
            me: self.me.id,
            supported: Version::LATEST,
            founders: if self.may_found() { self.settings.members.clone() } else { Vec::new() },
            engine: self.settings.engine,
            entropy: rand::random(),
            limits: Limits::default(),
            byzantine: self.byzantine()?,
            is_salvaging: false,
            has_peers: self.has_had_peers,
            owns_directory: false,
        })
    }

    /// All of the owner file but the id.
    fn owner_prefix(&self) -> String {
        format!("{} {} ", self.settings.cluster, self.me.name)
    }

    /// Renames `data` if it belongs to a member that this one has replaced, and returns to what.
    pub(crate) fn move_predecessor_aside(&self, data: &Path) -> Result<Option<PathBuf>, Error> {
        let owner = fs::read_to_string(data.join(OWNER_FILE)).unwrap_or_default();
        let id = owner.trim().strip_prefix(&self.owner_prefix()).and_then(|id| id.parse().ok());
        let Some(id) = id.filter(|&id: &Hex<16>| id != self.me.id.into() && !self.settings.founder)
        else {
            return Ok(None);
        };
        let _stopped = OsDirectory::lock(data).map_err(Error::from_fault)?;
        let aside = data.with_added_extension(format!("replaced-{id}"));
        // A mount point cannot be renamed, and then its files go into a directory within it.
        let aside = match fs::rename(data, &aside) {
            Ok(()) => aside,
            Err(_) => move_files_into(data, &format!("replaced-{id}"))
                .map_err(Error::file("move aside", data))?,
        };
        files::sync_parent(&aside)?;
        Ok(Some(aside))
    }

    pub(crate) fn lock_data(&self, data: &Path) -> Result<OsDirectory, Error> {
        if let Some(aside) = self.move_predecessor_aside(data)? {
            tracing::info!(path = %aside.display(), "moved the replaced member's data aside");
        }
        let is_blank = !data.join(OWNER_FILE).exists();
        if is_blank && self.may_found() && self.settings.restored {
            let (data, name) = (data.display(), &self.me.name);
            return Err(Error::settings(format!(
                "{data} lacks the restored state; copy {name}/data there, as `restore` wrote it"
            )));
        }
        if is_blank && self.settings.founder && !self.may_found() {
            tracing::warn!(path = %data.display(), "this member has run before, and its data is gone; it waits for its peers");
        }
        let locked = OsDirectory::lock(data).map_err(Error::from_fault)?;
        // Whose any data is that has come without the owner's file, only its log can show.
        let has_data = Log::exists(&locked).map_err(Error::from_fault)?
            || Checkpointer::exists(&locked).map_err(Error::from_fault)?;
        if is_blank && !has_data {
            self.claim(data)?;
        }
        Ok(locked)
    }

    pub(crate) fn claim(&self, data: &Path) -> Result<(), Error> {
        Ok(files::write(&data.join(OWNER_FILE), &self.owner_line())?)
    }

    pub(crate) fn has_claimed(&self, data: &Path) -> bool {
        fs::read_to_string(data.join(OWNER_FILE)).is_ok_and(|owner| owner == self.owner_line())
    }

    fn owner_line(&self) -> String {
        format!("{}{}\n", self.owner_prefix(), Hex::from(self.me.id))
    }

    /// Says what to run if the member's data is of no more use.
    pub(crate) fn with_remedy(&self, error: Error) -> Error {
        let name = &self.me.name;
        match error {
            Error::Data(cause) if self.settings.host_keys.is_some() => {
                Error::Data(cause.followed_by(&format!(
                    "; to rebuild it from its peers, move {} away, and start with \
                     --initial-cluster-state=existing and all members in --initial-cluster; run \
                     `hedgerow rebuild` or `restore` if they have no quorum",
                    self.path.display()
                )))
            }
            Error::Data(cause) => Error::Data(cause.followed_by(&format!(
                "; run `hedgerow member replace DIR {name}` to rebuild it from its peers, \
                 or `hedgerow rebuild` or `restore` if they have no quorum"
            ))),
            Error::Forked(cause) => Error::Forked(cause.followed_by(
                ". This member has kept its data. Stop all members, start the one whose \
                 history is to stay with `hedgerow serve --salvage`, and run `hedgerow rebuild`",
            )),
            other => other,
        }
    }
}

/// The owner's file goes last, so that a start after a crash moves the rest.
fn move_files_into(data: &Path, name: &str) -> io::Result<PathBuf> {
    let aside = data.join(name);
    fs::create_dir_all(&aside)?;
    for entry in Vec::from_iter(fs::read_dir(data)?) {
        let entry = entry?;
        if entry.file_type()?.is_file() && entry.file_name() != OWNER_FILE {
            fs::rename(entry.path(), aside.join(entry.file_name()))?;
        }
    }
    [&aside, data].into_iter().try_for_each(|directory| fs::File::open(directory)?.sync_all())?;
    fs::rename(data.join(OWNER_FILE), aside.join(OWNER_FILE)).map(|()| aside)
}
