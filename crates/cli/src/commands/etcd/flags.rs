//! Reading etcd's settings: from flags in Go's syntax, from `ETCD_` variables, or from a YAML file.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use anyhow::{Context, anyhow, bail, ensure};
use serde_yaml_ng::{Mapping, Value};

use super::known_flags::{NOT_NEEDED, REFUSED, SWITCHES, is_in, is_known};

/// What the file's two sections on security may have.
const SECURITY_KEYS: &str = "
    cert-file key-file client-cert-file client-key-file client-cert-auth trusted-ca-file auto-tls
    allowed-cn allowed-hostname skip-client-san-verification";

/// The values that were given, by their flags' names.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Flags {
    values: BTreeMap<String, String>,
    /// The variables and the file's keys that are no flag's. etcd passes over those, and Kubernetes sets some.
    pub(super) unknown: Vec<String>,
}

/// Most flags have lost this prefix at some release.
fn current_name(name: &str) -> &str {
    name.strip_prefix("experimental-").unwrap_or(name)
}

fn is_true(text: &str) -> Option<bool> {
    match &*text.to_ascii_lowercase() {
        "1" | "t" | "true" => Some(true),
        "0" | "f" | "false" => Some(false),
        _ => None,
    }
}

/// A file's value as a flag would have it.
fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::Null => Some(String::new()),
        Value::Bool(it) => Some(it.to_string()),
        Value::Number(it) => Some(it.to_string()),
        Value::String(it) => Some(it.clone()),
        Value::Sequence(items) => {
            let whole = |item| text_of(item).filter(|text| !text.contains(','));
            Some(items.iter().map(whole).collect::<Option<Vec<_>>>()?.join(","))
        }
        Value::Mapping(_) | Value::Tagged(_) => None,
    }
}

/// The flag for a `key` that is in a `section` of the file.
fn flag_within(section: &str, key: &str) -> String {
    match (section, key) {
        (_, "skip-client-san-verification") => format!("peer-{key}"),
        ("client-transport-security", "allowed-cn" | "allowed-hostname") => {
            format!("client-cert-{key}")
        }
        ("client-transport-security", _) => key.into(),
        ("peer-transport-security", "allowed-cn" | "allowed-hostname") => {
            format!("peer-cert-{key}")
        }
        ("peer-transport-security", _) => format!("peer-{key}"),
        ("discovery-config", _) => key.into(),
        _ => format!("{section}.{key}"),
    }
}

impl Flags {
    /// A flag counts before its variable, and a file in the place of both.
    pub(super) fn read(
        words: Vec<String>,
        variables: impl Iterator<Item = (String, String)>,
    ) -> anyhow::Result<Self> {
        let mut flags = Self::default();
        for (variable, value) in variables {
            if let Some(name) = variable.strip_prefix("ETCD_") {
                let name = name.to_ascii_lowercase().replace('_', "-");
                // Container images set `ETCD_VERSION` to theirs.
                if name == "version" || !flags.set(&name, &value) {
                    flags.unknown.push(variable);
                }
            }
        }
        flags.take_words(words)?;
        let Some(path) = flags.text("config-file") else { return Ok(flags) };
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
        Self::from_yaml(&text).with_context(|| format!("in {path}"))
    }

    /// Returns whether there is such a flag. An empty value stands for none.
    fn set(&mut self, name: &str, value: &str) -> bool {
        let name = current_name(name);
        match value.trim() {
            _ if !is_known(name) => return false,
            "" => self.values.remove(name),
            value => self.values.insert(name.into(), value.into()),
        };
        true
    }

    fn take_words(&mut self, words: Vec<String>) -> anyhow::Result<()> {
        let mut words = words.into_iter();
        while let Some(word) = words.next() {
            let flag = word.strip_prefix("--").or(word.strip_prefix('-'));
            let flag = flag.with_context(|| {
                format!("{word:?} is no flag; a switch takes its value after =")
            })?;
            let (name, value) = match flag.split_once('=') {
                Some((name, value)) => (name, Some(value.to_owned())),
                None if flag == "h" => ("help", Some("true".into())),
                None if is_in(SWITCHES, current_name(flag)) => (flag, Some("true".into())),
                None => (flag, words.next()),
            };
            ensure!(is_known(current_name(name)), "etcd has no flag --{name}; see --help");
            self.set(name, &value.with_context(|| format!("--{name} needs a value"))?);
        }
        Ok(())
    }

    fn from_yaml(text: &str) -> anyhow::Result<Self> {
        let mut flags = Self::default();
        let file: Option<Mapping> = serde_yaml_ng::from_str(text.trim_start_matches('\u{feff}'))?;
        let name_of = |key: &Value| text_of(key).context("a key must be text");
        for (key, value) in &file.unwrap_or_default() {
            let (key, mut entries) = (name_of(key)?, Vec::new());
            match value.as_mapping() {
                Some(section) => {
                    for (inner, value) in section {
                        let inner = name_of(inner)?;
                        // A mistyped limit would let in whom it should keep out.
                        let may_pass =
                            is_in(SECURITY_KEYS, &inner) || !key.ends_with("-transport-security");
                        ensure!(may_pass, "{key} has no setting {inner}");
                        entries.push((flag_within(&key, &inner), value));
                    }
                }
                None if value.is_null() => {}
                None => entries.push((key, value)),
            }
            for (name, value) in entries {
                if !text_of(value).is_some_and(|text| flags.set(&name, &text)) {
                    ensure!(
                        !is_known(&name),
                        "{name} must be text, a number, or a list of those without commas"
                    );
                    flags.unknown.push(name);
                }
            }
        }
        Ok(flags)
    }

    pub(super) fn check_none_is_refused(&self) -> anyhow::Result<()> {
        for refused in REFUSED {
            let is_usual = |value| {
                value == refused.usual
                    || (refused.usual == "false" && is_true(value) == Some(false))
            };
            if let Some(name) =
                refused.names.iter().find(|name| self.text(name).is_some_and(|it| !is_usual(it)))
            {
                bail!("--{name} is not served: {}", refused.advice);
            }
        }
        Ok(())
    }

    /// Those that were given, and do nothing here.
    pub(super) fn not_needed(&self) -> Vec<String> {
        self.values
            .keys()
            .filter(|name| is_in(NOT_NEEDED, name))
            .map(|name| format!("--{name}"))
            .collect()
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        debug_assert!(is_known(name), "{name}");
        self.values.get(name).map(String::as_str)
    }

    /// The items between its commas.
    pub(super) fn list(&self, name: &str) -> Vec<String> {
        let items = self.text(name).unwrap_or_default().split(',').map(str::trim);
        items.filter(|item| !item.is_empty()).map(String::from).collect()
    }

    /// What `read` makes of its value. An error names the flag.
    pub(super) fn with<T, E: Display>(
        &self,
        name: &str,
        read: impl FnOnce(&str) -> Result<T, E>,
    ) -> anyhow::Result<Option<T>> {
        let read = |text| read(text).map_err(|cause| anyhow!("--{name}={text}: {cause}"));
        self.text(name).map(read).transpose()
    }

    pub(super) fn parsed<T: FromStr<Err: Display>>(&self, name: &str) -> anyhow::Result<Option<T>> {
        self.with(name, str::parse)
    }

    pub(super) fn switch(&self, name: &str) -> anyhow::Result<Option<bool>> {
        self.with(name, |text| is_true(text).ok_or("expected true or false"))
    }

    /// The value of the one among `choices` that it names.
    pub(super) fn choice<T: Copy>(
        &self,
        name: &str,
        choices: &[(&str, T)],
    ) -> anyhow::Result<Option<T>> {
        let expected =
            || format!("expected {}", Vec::from_iter(choices.iter().map(|it| it.0)).join(" or "));
        self.with(name, |text| {
            choices.iter().find(|it| it.0 == text).map(|it| it.1).ok_or_else(expected)
        })
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(in super::super) fn flags(line: &str) -> anyhow::Result<Flags> {
        Flags::read(line.split_whitespace().map(String::from).collect(), std::iter::empty())
    }

    #[test]
    fn flags_variables_and_a_file_say_the_same() {
        let expected = flags(
            "--name=a --client-cert-auth=true --peer-cert-allowed-cn=x,y --initial-corrupt-check=true --snapshot-count=5",
        );
        let expected = expected.unwrap();
        let old = "-name a --client-cert-auth --peer-cert-allowed-cn x,y --experimental-initial-corrupt-check \
                   -snapshot-count=5 --cert-file=";
        assert_eq!(flags(old).unwrap(), expected);

        let variables = [
            ("ETCD_NAME", "b"),
            ("ETCD_CLIENT_CERT_AUTH", "true"),
            ("ETCD_PEER_CERT_ALLOWED_CN", "x,y"),
            ("ETCD_EXPERIMENTAL_INITIAL_CORRUPT_CHECK", "true"),
            ("ETCD_SNAPSHOT_COUNT", " 5\r"),
            ("ETCD_VERSION", "3.5.0"),
            ("ETCD_SERVICE_HOST", "10.0.0.1"),
            ("NAME", "c"),
        ];
        let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
        let read = Flags::read(vec!["--name=a".into()], variables).unwrap();
        assert_eq!(
            (&read.values, &read.unknown[..]),
            (&expected.values, &["ETCD_VERSION", "ETCD_SERVICE_HOST"].map(String::from)[..])
        );

        let file = "\u{feff}# Saved on Windows.\r\nname: 'a'\r\nwal-dir:\r\nsnapshot-count: 5\r\n\
                    experimental-initial-corrupt-check: true\r\nclient-transport-security:\r\n  cert-file:\r\n  \
                    client-cert-auth: true\r\npeer-transport-security:\r\n  allowed-cn: [x, y]\r\n";
        assert_eq!(Flags::from_yaml(file).unwrap(), expected);
        assert_eq!(expected.not_needed(), ["--initial-corrupt-check", "--snapshot-count"]);
    }

    #[test]
    fn a_mistake_is_refused_by_name() {
        for (line, cause) in [
            ("--nmae a", "etcd has no flag --nmae"),
            ("--name", "--name needs a value"),
            ("--auto-tls false", "\"false\" is no flag"),
            ("--force-new-cluster", "--force-new-cluster is not served: run `hedgerow rebuild`"),
            ("--peer-crl-file=revoked.pem", "--peer-crl-file is not served"),
        ] {
            let error =
                flags(line).and_then(|it| it.check_none_is_refused()).unwrap_err().to_string();
            assert!(error.starts_with(cause), "{error}");
        }
        flags("--enable-v2=0 --proxy=off --host-whitelist=* --discovery=")
            .unwrap()
            .check_none_is_refused()
            .unwrap();
        assert!(Flags::from_yaml("name: {a: b}").unwrap().unknown == ["name.a"]);
        let limited = Flags::from_yaml("client-transport-security: {allowed-cn: [x]}").unwrap();
        assert_eq!(limited.list("client-cert-allowed-cn"), ["x"]);
        let mistyped = Flags::from_yaml("peer-transport-security: {allowed-name: x}").unwrap_err();
        assert_eq!(mistyped.to_string(), "peer-transport-security has no setting allowed-name");
        assert!(Flags::from_yaml("peer-transport-security: {allowed-cn: ['a, b']}").is_err());
        for (section, key) in ["client", "peer"]
            .into_iter()
            .flat_map(|section| SECURITY_KEYS.split_whitespace().map(move |key| (section, key)))
        {
            assert!(is_known(&flag_within(&format!("{section}-transport-security"), key)), "{key}");
        }
        assert!(SWITCHES.split_whitespace().all(is_known));
    }
}
