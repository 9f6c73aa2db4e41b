//! Copying the libraries of functions.

use std::collections::BTreeMap;

use anyhow::bail;

use super::link::{Answer, Frame, Lenient, Link, Words, words};
use crate::{Quoted, Report};

/// The code of each library, by its name.
type CodeByName = BTreeMap<Vec<u8>, Vec<u8>>;

/// The libraries of functions on both sides.
pub(super) struct Libraries {
    /// `None` if the source would not show them.
    source: Option<CodeByName>,
    target: CodeByName,
}

fn list() -> Words {
    words!["FUNCTION", "LIST", "WITHCODE"]
}

fn by_name(list: &Frame) -> CodeByName {
    let entry = |it: &Frame| (it.field("library_name").bytes(), it.field("library_code").bytes());
    list.items().iter().map(entry).collect()
}

/// A library starts with a line such as `#!lua name=mine`.
fn name_in(code: &[u8]) -> &[u8] {
    code.split(u8::is_ascii_whitespace)
        .find_map(|word| word.strip_prefix(b"name="))
        .unwrap_or_default()
}

impl Libraries {
    pub(super) fn read(
        source: &mut Link,
        target: &mut Link,
        report: &mut Report,
    ) -> anyhow::Result<Self> {
        let source = match source.inquire(list())? {
            Answer::Reply(list) => Some(by_name(&list)),
            // Functions came with Redis 7.
            Answer::UnknownCommand => Some(CodeByName::new()),
            Answer::Refusal(why) => {
                report
                    .missing
                    .push(format!("any functions, which the source would not show: {why}"));
                None
            }
        };
        Ok(Self { source, target: by_name(&target.call(list())?) })
    }

    /// For a file that has these libraries.
    pub(super) fn of_file(codes: &[Vec<u8>], target: &mut Link) -> anyhow::Result<Self> {
        let named = codes.iter().map(|code| (name_in(code).into(), code.clone()));
        Ok(Self { source: Some(named.collect()), target: by_name(&target.call(list())?) })
    }

    pub(super) fn list_differences(&self, is_everything: bool, report: &mut Report) {
        let Some(source) = &self.source else { return };
        for (name, _) in source.iter().filter(|&(name, code)| self.target.get(name) != Some(code)) {
            let why = if self.target.contains_key(name) {
                "its code differs"
            } else {
                "the copy lacks it"
            };
            report.missing.push(format!("the library {}: {why}", Quoted(name)));
        }
        for name in self.target.keys().filter(|name| is_everything && !source.contains_key(*name)) {
            report.missing.push(format!("the library {}: only the copy has it", Quoted(name)));
        }
    }

    pub(super) fn ensure_none_is_overwritten(&self, target: &Link) -> anyhow::Result<()> {
        for (name, code) in self.source.iter().flatten() {
            if self.target.get(name).is_some_and(|other| other != code) {
                bail!(
                    "{} has another library named {}; give --replace to overwrite it",
                    target.name,
                    Quoted(name)
                );
            }
        }
        Ok(())
    }

    /// For a follower, which leaves only the source's.
    pub(super) fn ensure_none_is_left_out(&self, target: &Link) -> anyhow::Result<()> {
        let is_the_sources = |(name, code): &(&Vec<u8>, &Vec<u8>)| {
            self.source.as_ref().is_some_and(|it| it.get(*name) == Some(code))
        };
        match self.target.iter().find(|library| !is_the_sources(library)) {
            Some((name, _)) => bail!(
                "{} has a library named {}; give --replace to leave only the source's",
                target.name,
                Quoted(name)
            ),
            None => Ok(()),
        }
    }

    pub(super) fn copy(
        self,
        target: &mut Link,
        removes_others: bool,
        report: &mut Report,
    ) -> anyhow::Result<()> {
        let Some(source) = self.source else { return Ok(()) };
        // Old libraries go first, since a function may have moved from one of them to another.
        for (name, code) in &self.target {
            match source.get(name) {
                Some(new) if new == code => continue,
                Some(_) => {}
                None if !removes_others => continue,
                None => report.summary.push(format!("Removed the library {}.", Quoted(name))),
            }
            target.call(words!["FUNCTION", "DELETE", name])?;
        }
        let mut copied = 0;
        for (name, code) in source {
            match target.ask(&[words!["FUNCTION", "LOAD", "REPLACE", code]])?.remove(0) {
                Frame::Error(why) => {
                    report.missing.push(format!("the library {}: {why}", Quoted(&name)));
                }
                _ => copied += 1,
            }
        }
        report.summary.push(format!("Libraries of functions copied: {copied}"));
        Ok(())
    }
}
