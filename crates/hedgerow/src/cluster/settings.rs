//! `cluster.toml` and `member.toml`.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::Path;
use std::str::FromStr;

use hedgerow_consensus::{CommitRule, PublicKey, Scheme, SigningDomain};
use hedgerow_net::{ConnectionConfig, Endpoint, HostKeys, KeyFiles, Principal, VersionRange};
use hedgerow_replica::{ClientKey, Contact, MESSAGE_BYTES_MAX, MemberId, ValidatorSet};
use hedgerow_settings::{SettingsFile, names, parsed};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::Member;
use crate::{Engine, Error, Version};

const FORMAT_VERSION: u32 = 1;

pub(super) const NO_BLS: &str = "this build lacks BLS signatures; build it with the `bls` feature";

/// A number that is written as that many hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hex<const DIGITS: usize>(pub(crate) u128);

impl<const DIGITS: usize> FromStr for Hex<DIGITS> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = u128::from_str_radix(text, 16).ok().filter(|_| text.len() == DIGITS);
        number.map(Self).ok_or_else(|| format!("expected {DIGITS} hexadecimal digits"))
    }
}

impl<const DIGITS: usize> Display for Hex<DIGITS> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:0DIGITS$x}", self.0)
    }
}

impl From<MemberId> for Hex<16> {
    fn from(id: MemberId) -> Self {
        Self(id.0.into())
    }
}

/// What `cluster.toml` or `member.toml` says.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Settings {
    pub(crate) format: u32,
    /// Only in `member.toml`.
    pub(crate) name: Option<String>,
    /// Whether that member founds the cluster with the others that are listed.
    #[serde(default)]
    pub(crate) founder: bool,
    /// Whether the founders start from a backup.
    #[serde(default)]
    pub(crate) restored: bool,
    #[serde(deserialize_with = "parsed")]
    pub(crate) cluster: Hex<32>,
    /// Clients are not told it.
    #[serde(default, deserialize_with = "some_parsed")]
    pub(crate) hash_key: Option<Hex<32>>,
    /// The one that the cluster was founded with. The log says which it runs now.
    #[serde(deserialize_with = "parsed")]
    pub(crate) engine: Engine,
    #[serde(deserialize_with = "contacts")]
    pub(crate) members: Vec<Contact>,
    #[serde(rename = "hotstuff")]
    pub(crate) signing: Option<Signing>,
    /// The keys that take the place of those from the cluster's own authority.
    pub(crate) host_keys: Option<HostKeys>,
}

/// What a HotStuff cluster has besides. With the members, it is the validator set of one epoch.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Signing {
    #[serde(deserialize_with = "parsed")]
    pub(crate) commit_rule: CommitRule,
    #[serde(deserialize_with = "parsed")]
    pub(crate) certificates: Scheme,
    #[serde(deserialize_with = "parsed")]
    pub(crate) administrator: PublicKey,
    pub(crate) epoch: u32,
    pub(crate) vacancies: u8,
    /// The names of the members that have no vote.
    #[serde(rename = "newcomers")]
    pub(crate) learners: Vec<String>,
    #[serde(deserialize_with = "clients")]
    pub(crate) clients: Vec<ClientKey>,
}

fn some_parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    text: D,
) -> Result<Option<T>, D::Error> {
    parsed(text).map(Some)
}

fn clients<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<ClientKey>, D::Error> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Entry {
        name: String,
        #[serde(deserialize_with = "parsed")]
        key: PublicKey,
    }

    let client = |Entry { name, key }| {
        let name = names::check_name(&name, "client").map_err(D::Error::custom)?.into();
        Ok(ClientKey { name, key })
    };
    Vec::deserialize(list)?.into_iter().map(client).collect()
}

fn contacts<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<Contact>, D::Error> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Entry {
        name: String,
        #[serde(deserialize_with = "parsed")]
        id: Hex<16>,
        address: String,
        #[serde(default, deserialize_with = "some_parsed")]
        key: Option<PublicKey>,
    }

    let entries = Vec::<Entry>::deserialize(list)?;
    let member = |Entry { name, address, key, .. }: &Entry| {
        let keys = key.clone().map(crate::PublicKey).into_iter();
        Member::new(name, address).map(|member| keys.fold(member, Member::with_key))
    };
    let members = Result::from_iter(entries.iter().map(member));
    let members: Vec<_> = members.map_err(D::Error::custom)?;
    Member::check_list(&members).map_err(D::Error::custom)?;
    let contact = |(member, entry): (&Member, Entry)| member.with_id(MemberId(entry.id.0 as u64));
    Ok(members.iter().zip(entries).map(contact).collect())
}

impl Settings {
    pub(crate) fn new(
        cluster: u128,
        hash_key: [u8; 16],
        engine: Engine,
        members: Vec<Contact>,
    ) -> Self {
        let (cluster, hash_key) = (Hex(cluster), Some(Hex(u128::from_le_bytes(hash_key))));
        Self {
            format: FORMAT_VERSION,
            name: None,
            founder: false,
            restored: false,
            cluster,
            hash_key,
            engine,
            members,
            signing: None,
            host_keys: None,
        }
    }

    pub(crate) fn for_member(&self, name: &str, founder: bool) -> Self {
        Self { name: Some(name.to_owned()), founder, ..self.clone() }
    }

    pub(crate) fn for_client(&self) -> Self {
        Self { hash_key: None, restored: false, ..self.clone() }
    }

    pub(crate) fn hash_key(&self) -> [u8; 16] {
        self.hash_key.expect("only a client's file lacks it").0.to_le_bytes()
    }

    pub(crate) fn domain(&self, signing: &Signing) -> SigningDomain {
        SigningDomain { cluster: self.cluster.0, scheme: signing.certificates }
    }

    pub(crate) fn validator_set(&self) -> Option<ValidatorSet> {
        let Signing { epoch, vacancies, learners, clients, .. } = self.signing.clone()?;
        let is_learner = |member: &Contact| learners.iter().any(|it| it.trim() == member.name);
        let (learners, voters) = self.members.iter().cloned().partition(is_learner);
        Some(ValidatorSet { epoch, voters, vacancies, learners, clients })
    }

    /// Takes a later validator set, and keeps the addresses that are here.
    pub(crate) fn follow(&mut self, validator_set: &ValidatorSet) {
        let routed =
            |it: &Contact| Contact { address: self.route_to(it.clone()).address, ..it.clone() };
        self.members = validator_set.members().map(routed).collect();
        if let Some(signing) = &mut self.signing {
            (signing.epoch, signing.vacancies) = (validator_set.epoch, validator_set.vacancies);
            signing.learners = validator_set.learners.iter().map(|it| it.name.clone()).collect();
            signing.clients.clone_from(&validator_set.clients);
        }
    }

    pub(crate) fn connection_config(&self) -> ConnectionConfig {
        let versions = VersionRange { oldest: Version::V2.into(), newest: Version::LATEST.into() };
        // Members with another key would toss another coin, and founders found another cluster.
        let protocol = self
            .signing
            .as_ref()
            .map_or(0, |it| (it.commit_rule as u128) << 8 | (it.certificates as u128) << 16);
        let cluster = self.cluster.0 ^ self.engine as u128 ^ protocol;
        ConnectionConfig {
            versions,
            cluster,
            private: self.hash_key.map_or(0, |it| it.0),
            message_bytes_max: MESSAGE_BYTES_MAX,
        }
    }

    /// The endpoint of the holder of `files`, unless these settings name other keys.
    pub(crate) fn endpoint(
        &self,
        principal: Principal,
        files: KeyFiles,
    ) -> Result<Endpoint, Error> {
        Ok(match self.host_keys.clone() {
            Some(keys) => Endpoint::with_host_keys(self.connection_config(), principal, keys)?,
            None => Endpoint::new(self.connection_config(), principal, files)?,
        })
    }

    /// An address in this file counts before the one that the cluster has agreed on, unless members are moved through
    /// etcd's API.
    pub(crate) fn route_to(
        &self,
        Contact { id, name, address, .. }: Contact,
    ) -> hedgerow_net::Member {
        let listed = self.members.iter().find(|listed| listed.id == id && self.host_keys.is_none());
        let address = listed.map_or(address, |listed| listed.address.clone());
        hedgerow_net::Member { id: id.0, name, address }
    }

    pub(crate) fn read(path: &Path) -> Result<Self, Error> {
        SettingsFile::read(path).and_then(|file| Self::parse(&file)).map_err(Error::settings)
    }

    /// Reads the settings of a member or the administrator, which have the hash key.
    pub(crate) fn read_private(path: &Path) -> Result<Self, Error> {
        let lacking =
            format!("{} has no hash_key, as is right only for a client's", path.display());
        Some(Self::read(path)?).filter(|it| it.hash_key.is_some()).ok_or(Error::settings(lacking))
    }

    fn check_keys(&self) -> Result<(), &'static str> {
        let scheme = self.signing.as_ref().map(|signing| signing.certificates);
        let is_keyed = |member: &Contact| match (&member.key, scheme) {
            (Some(key), Some(scheme)) => key.suits(scheme),
            (key, scheme) => key.is_none() && scheme.is_none(),
        };
        if scheme.is_some() != (self.engine == Engine::HotStuff) {
            Err("there must be a [hotstuff] table if that is the engine, and otherwise none")
        } else if scheme.is_some() && self.host_keys.is_some() {
            Err("under hotstuff each member needs a key that names it")
        } else if scheme.is_some_and(|scheme| !scheme.is_built()) {
            Err(NO_BLS)
        } else if !self.members.iter().all(is_keyed) {
            Err("each member must have a whole key under hotstuff, and otherwise none")
        } else if self
            .validator_set()
            .is_some_and(|it| it.epoch == 0 || usize::from(it.vacancies) > it.learners.len())
        {
            Err("the epoch or the vacancies in [hotstuff] were edited")
        } else {
            Ok(())
        }
    }

    pub(crate) fn parse(file: &SettingsFile) -> Result<Self, String> {
        let settings: Self = file.parse_format(FORMAT_VERSION)?;
        settings.check_keys().map(|()| settings).map_err(|why| format!("{}: {why}", file.path()))
    }
}

impl Display for Settings {
    /// Names and addresses have no characters that TOML would need escaped.
    fn fmt(&self, file: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(file, "# An address may be edited. The rest must stay.")?;
        writeln!(file, "format = {}", self.format)?;
        if let Some(name) = &self.name {
            writeln!(file, "name = \"{name}\"\nfounder = {}", self.founder)?;
        }
        if self.restored {
            writeln!(file, "restored = true")?;
        }
        writeln!(file, "cluster = \"{}\"", self.cluster)?;
        self.hash_key.iter().try_for_each(|key| writeln!(file, "hash_key = \"{key}\""))?;
        writeln!(file, "engine = \"{}\"", self.engine)?;
        writeln!(file, "members = [")?;
        for Contact { id, name, address, key } in &self.members {
            let id = Hex::from(*id);
            let key = key.as_ref().map(|key| format!(", key = \"{key}\"")).unwrap_or_default();
            writeln!(
                file,
                "    {{ name = \"{name}\", id = \"{id}\", address = \"{address}\"{key} }},"
            )?;
        }
        writeln!(file, "]")?;
        if let Some(keys) = &self.host_keys {
            let table = toml::to_string(&BTreeMap::from([("host_keys", keys)]));
            write!(file, "\n{}", table.map_err(|_| fmt::Error)?)?;
        }
        self.signing.iter().try_for_each(|signing| write!(file, "\n[hotstuff]\n{signing}"))
    }
}

impl Display for Signing {
    fn fmt(&self, file: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { commit_rule, certificates, administrator, epoch, vacancies, learners, .. } =
            self;
        writeln!(file, "commit_rule = \"{commit_rule}\"\ncertificates = \"{certificates}\"")?;
        writeln!(file, "administrator = \"{administrator}\"")?;
        writeln!(file, "epoch = {epoch}\nvacancies = {vacancies}\nnewcomers = {learners:?}")?;
        writeln!(file, "clients = [")?;
        for ClientKey { name, key } in &self.clients {
            writeln!(file, "    {{ name = \"{name}\", key = \"{key}\" }},")?;
        }
        writeln!(file, "]")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = r#"# An address may be edited. The rest must stay.
format = 1
name = "b"
founder = true
cluster = "000000000000000000000000000000ff"
hash_key = "07070707070707070707070707070707"
engine = "quepaxa"
members = [
    { name = "a", id = "0000000000000001", address = "db-1.example:7001" },
    { name = "b", id = "0000000000000002", address = "[::1]:7002" },
]
"#;

    fn parse(text: &str) -> Result<Settings, String> {
        Settings::parse(&SettingsFile::new("file", text))
    }

    #[test]
    fn format_1_is_pinned() {
        let members = [("a=db-1.example:7001", 1), ("b=[::1]:7002", 2)]
            .map(|(text, id)| text.parse::<Member>().unwrap().with_id(MemberId(id)));
        let settings =
            Settings::new(255, [7; 16], Engine::QuePaxa, members.into()).for_member("b", true);
        assert_eq!(settings.to_string(), FORMAT_1);
        assert_eq!(parse(FORMAT_1), Ok(settings));
    }

    #[test]
    fn format_1_is_pinned_under_hotstuff() {
        let key = |at| {
            hedgerow_consensus::Signer::new(
                [at; 32],
                SigningDomain { cluster: 0, scheme: Scheme::Ed25519 },
            )
            .public_key()
        };
        let (a, b, client) = (key(1), key(2), key(3));
        let text = FORMAT_1
            .replace("quepaxa", "hotstuff")
            .replace("7001\"", &format!("7001\", key = \"{a}\""))
            .replace("7002\"", &format!("7002\", key = \"{b}\""));
        let table = format!(
            r#"
[hotstuff]
commit_rule = "three-chain"
certificates = "ed25519"
administrator = "{client}"
epoch = 3
vacancies = 1
newcomers = ["a"]
clients = [
    {{ name = "shop", key = "{client}" }},
]
"#
        );
        let settings = parse(&format!("{text}{table}")).unwrap();
        assert_eq!(settings.to_string(), format!("{text}{table}"));
        assert_eq!(settings.validator_set().unwrap().voters[0].key, Some(b));
        assert!(parse(&text).unwrap_err().contains("there must be a [hotstuff] table"));
        let lacks_bls = format!("{text}{}", table.replace("ed25519", "bls"));
        assert!(parse(&lacks_bls).unwrap_err().contains("must have a whole key"));
    }

    #[test]
    fn members_whose_key_or_first_engine_differs_do_not_meet() {
        let connection_config = |text: &str| {
            Some(parse(text).unwrap().connection_config()).map(|it| (it.cluster, it.private))
        };
        for (ours, theirs) in [("0707\"", "0708\""), ("quepaxa", "racs")] {
            assert_ne!(
                connection_config(FORMAT_1),
                connection_config(&FORMAT_1.replace(ours, theirs))
            );
        }
    }

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let messy =
            FORMAT_1.replace('\n', " \r\n").replace("\"a\"", "\" a \"").replace("ff\"", "ff \"");
        assert_eq!(parse(&format!("\u{feff}{messy}")).unwrap(), parse(FORMAT_1).unwrap());
    }

    #[test]
    fn a_bad_setting_is_named_with_its_line() {
        for (good, bad, expected) in [
            (
                "engine =",
                "enigne =",
                ", line 7: unknown setting `enigne`; the nearest valid one is `engine`",
            ),
            (
                "address = \"[",
                "adress = \"[",
                ", line 10: unknown setting `adress`; the nearest valid one is `address`",
            ),
            ("quepaxa", "raft", ", line 7: no engine \"raft\""),
            ("00ff", "ff", ", line 5: expected 32 hexadecimal digits"),
            (":7001", ":70001", ", line 8: the address \"db-1.example:70001\" of member a"),
            ("\"a\"", "\"B\"", ", line 8: two members are named b"),
            ("\"a\"", "\"../a\"", ", line 8: the member name \"../a\""),
            ("format = 1", "format = 2\nnew = 1", " has format 2, and this release reads 1"),
        ] {
            let problem = parse(&FORMAT_1.replace(good, bad)).unwrap_err();
            assert!(
                problem.starts_with(&format!("file{expected}")) && !problem.contains('\n'),
                "{problem}"
            );
        }
    }
}
