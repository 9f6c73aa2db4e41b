//! TOML files that people edit. Each error is one line that names the file, the line and the cause.
//!
//! This crate is internal: only the items that `hedgerow` or `hedgerow-store` export are stable.

pub mod files;
pub mod names;

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::Path;
use std::str::FromStr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

/// The text of a file, and where it came from.
pub struct SettingsFile {
    path: String,
    text: String,
}

impl SettingsFile {
    /// Reads the file at `path`.
    pub fn read(path: &Path) -> Result<Self, String> {
        let text = std::fs::read_to_string(path).map_err(files::FileError::of("read", path));
        let text = text.map_err(|error| error.message)?;
        Ok(Self::new(&path.display().to_string(), &text))
    }

    /// Takes text that has been read from `path`.
    pub fn new(path: &str, text: &str) -> Self {
        Self { path: path.to_owned(), text: text.trim_start_matches('\u{feff}').to_owned() }
    }

    /// For messages.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Its contents, if its `format` is the `supported` one. That is looked at first, since a newer
    /// format may have keys that this one would call unknown.
    pub fn parse_format<T: DeserializeOwned>(&self, supported: u32) -> Result<T, String> {
        self.parse_formats(supported..=supported)
    }

    /// Its contents, if its `format` is among the `supported` ones, which `T` must all read.
    pub fn parse_formats<T: DeserializeOwned>(
        &self,
        supported: RangeInclusive<u32>,
    ) -> Result<T, String> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }

        match self.parse() {
            Ok(Versioned { format }) if !supported.contains(&format) => Err(format!(
                "{} has format {format}, and this release reads {}",
                self.path,
                supported.end()
            )),
            _ => self.parse(),
        }
    }

    /// Its contents.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, String> {
        toml::from_str(&self.text).map_err(|error| {
            let before = self.text.bytes().take(error.span().map_or(0, |span| span.start));
            let line = 1 + before.filter(|&byte| byte == b'\n').count();
            let cause = suggest(error.message()).unwrap_or(error.message().replace('\n', "; "));
            format!("{}, line {line}: {cause}", self.path)
        })
    }
}

/// Serde lists every valid key after an unknown one, each in backticks.
fn suggest(message: &str) -> Option<String> {
    let (unknown, valid) = message.strip_prefix("unknown field `")?.rsplit_once("`, expected")?;
    let distance = |key: &&str| strsim::damerau_levenshtein(key, &unknown.to_lowercase());
    let nearest = valid.split('`').skip(1).step_by(2).min_by_key(distance)?;
    Some(format!(
        "unknown setting `{}`; the nearest valid one is `{nearest}`",
        unknown.escape_debug()
    ))
}

/// For `deserialize_with`: a value that is written as a string.
pub fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(text: D) -> Result<T, D::Error> {
    String::deserialize(text)?.trim().parse().map_err(serde::de::Error::custom)
}

/// Reads a value that is written as a number of the type `N` or as a string. `expected` refuses anything else.
pub fn number_or_text<
    'de,
    N: Deserialize<'de> + Display,
    D: Deserializer<'de>,
    T: FromStr<Err: Display>,
>(
    value: D,
    expected: &str,
) -> Result<T, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Written<N> {
        Number(N),
        Text(String),
    }

    let text =
        match Written::<N>::deserialize(value).map_err(|_| serde::de::Error::custom(expected))? {
            Written::Number(number) => number.to_string(),
            Written::Text(text) => text,
        };
    text.parse().map_err(serde::de::Error::custom)
}
