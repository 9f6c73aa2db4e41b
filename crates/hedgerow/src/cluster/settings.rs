//! `cluster.toml` and `member.toml`.

use std::fmt::{self, Display};
use std::path::Path;
use std::str::FromStr;

use hedgerow_consensus::{QuePaxa, Seat};
use hedgerow_replica::{Config, Limits};
use serde::{Deserialize, Deserializer};

use super::{Engine, Member, read_text};
use crate::Error;

const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ClusterId(pub(crate) u128);

impl FromStr for ClusterId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let id = u128::from_str_radix(text.trim(), 16).ok().filter(|_| text.trim().len() == 32);
        id.map(Self).ok_or("a cluster's id is 32 hexadecimal digits")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Settings {
    format: u32,
    /// Only in `member.toml`.
    pub(crate) name: Option<String>,
    #[serde(deserialize_with = "parsed")]
    pub(crate) cluster: ClusterId,
    #[serde(deserialize_with = "parsed")]
    pub(crate) engine: Engine,
    #[serde(deserialize_with = "each_parsed")]
    pub(crate) members: Vec<Member>,
}

fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(text: D) -> Result<T, D::Error> {
    String::deserialize(text)?.parse().map_err(serde::de::Error::custom)
}

fn each_parsed<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<Member>, D::Error> {
    #[derive(Deserialize)]
    #[serde(transparent)]
    struct Entry(#[serde(deserialize_with = "parsed")] Member);

    let members: Vec<_> = Vec::deserialize(list)?.into_iter().map(|Entry(member)| member).collect();
    Member::check_list(&members).map_err(serde::de::Error::custom)?;
    Ok(members)
}

impl Settings {
    pub(super) fn new(cluster: u128, engine: Engine, members: Vec<Member>) -> Self {
        Self { format: FORMAT_VERSION, name: None, cluster: ClusterId(cluster), engine, members }
    }

    pub(super) fn for_member(&self, member: &Member) -> Self {
        Self { name: Some(member.name().to_owned()), ..self.clone() }
    }

    /// What member number `me` starts each boot with.
    pub(crate) fn blank_replica(&self, me: usize) -> (Config, QuePaxa) {
        let (cluster, seat) = (self.cluster.0, Seat::new(me, self.members.len()));
        let engine = match self.engine {
            Engine::QuePaxa => QuePaxa::new(seat, QuePaxa::WINDOW, rand::random()),
        };
        (Config { cluster, seat, entropy: rand::random(), limits: Limits::default() }, engine)
    }

    pub(super) fn read(path: &Path) -> Result<Self, Error> {
        Self::parse(&read_text(path)?)
            .map_err(|problem| Error::Settings(format!("{}{problem}", path.display())))
    }

    fn parse(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }

        let locate = |error: toml::de::Error| {
            let before = text.as_bytes().iter().take(error.span().map_or(0, |span| span.start));
            let line = 1 + before.filter(|&&byte| byte == b'\n').count();
            format!(", line {line}: {}", error.message().replace('\n', "; "))
        };
        // A newer format may have keys that this one would call unknown.
        if let Ok(Versioned { format }) = toml::from_str(text)
            && format != FORMAT_VERSION
        {
            return Err(format!(" has format {format}, and this release reads {FORMAT_VERSION}"));
        }
        toml::from_str(text).map_err(locate)
    }
}

impl Display for Settings {
    /// Names and addresses have no characters that TOML would need escaped.
    fn fmt(&self, file: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(file, "# An address may be edited. Names, their order and the rest must stay.")?;
        writeln!(file, "format = {}", self.format)?;
        if let Some(name) = &self.name {
            writeln!(file, "name = \"{name}\"")?;
        }
        writeln!(file, "cluster = \"{:032x}\"", self.cluster.0)?;
        writeln!(file, "engine = \"{}\"", self.engine)?;
        writeln!(file, "members = [")?;
        self.members.iter().try_for_each(|member| writeln!(file, "    \"{member}\","))?;
        writeln!(file, "]")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = r#"# An address may be edited. Names, their order and the rest must stay.
format = 1
name = "b"
cluster = "000000000000000000000000000000ff"
engine = "quepaxa"
members = [
    "a=db-1.example:7001",
    "b=[::1]:7002",
]
"#;

    #[test]
    fn format_1_is_pinned() {
        let members = ["a=db-1.example:7001", "b=[::1]:7002"].map(|text| text.parse().unwrap());
        let settings =
            Settings::new(255, Engine::QuePaxa, members.to_vec()).for_member(&members[1]);
        assert_eq!(settings.to_string(), FORMAT_1);
        assert_eq!(Settings::parse(FORMAT_1), Ok(settings));
    }

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let messy = FORMAT_1.replace('\n', " \r\n").replace("\"a=", "\" a = ");
        std::fs::write(&file, format!("\u{feff}{messy}")).unwrap();
        assert_eq!(Settings::read(file.path()).ok(), Settings::parse(FORMAT_1).ok());
    }

    #[test]
    fn a_bad_setting_is_named_with_its_line() {
        for (good, bad, expected) in [
            ("engine =", "enigne =", ", line 5: unknown field `enigne`"),
            ("quepaxa", "raft", ", line 5: no engine \"raft\""),
            ("00ff", "ff", ", line 4: a cluster's id is 32 hexadecimal digits"),
            (":7001", ":70001", ", line 6: the address \"db-1.example:70001\" of member a"),
            ("\"a=", "\"B=", ", line 6: two members are named b"),
            ("\"a=", "\"../a=", ", line 6: the member name \"../a\""),
            ("format = 1", "format = 2\nnew = 1", " has format 2, and this release reads 1"),
        ] {
            let problem = Settings::parse(&FORMAT_1.replace(good, bad)).unwrap_err();
            assert!(problem.starts_with(expected) && !problem.contains('\n'), "{problem}");
        }
    }
}
