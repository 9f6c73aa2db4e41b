//! The target while it runs another server's commands, and takes nobody else's writes.
//!
//! Each batch is one transaction, which also sets *notes*: its number, and the offset that it reaches. So whoever takes
//! over after a failure finds out what has been applied. The target takes a batch back if any command fails. That command's
//! keys are then *doubted*: all later commands on them are left out, and they are copied again or listed at the end.

use std::collections::BTreeMap;

use anyhow::{anyhow, ensure};
use hedgerow_redis::DATABASES;
use hedgerow_redis::client::keys_of;

use super::builder::{oversize, size_of_command};
use super::feed::{Change, Unit, is};
use super::link::{Frame, Lenient, Link, Words, slices, words};
use super::loader::Place;
use crate::{Address, Fatal, Quoted, RETRY_PAUSE, Report, Tls};

/// A batch takes no more units beyond these. So it mostly fits the allowance, and needs no worker.
const BATCH_COMMANDS: usize = 1024;
const BATCH_BYTES: usize = 1 << 20;

/// A larger transaction of the source's goes in parts. Nobody can write between them, but a reader can see them.
pub(super) const TRANSACTION_BYTES_MAX: usize = 32 << 20;

/// A batch is given up once it has broken this many connections in a row.
const TRIES_MAX: usize = 20;

/// The target keeps 1 MiB of notes.
const DOUBTS_BYTES_MAX: usize = 512 << 10;

const ANNOUNCED_DOUBTS_MAX: usize = 20;

/// The names of notes, and how they start.
const BATCH: &[u8] = b"batch";
const PRIMARIES: &[u8] = b"primaries";
const POSITION: &[u8] = b"position of ";
const DOUBT: &[u8] = b"doubt about ";
const LACK: &[u8] = b"lack of ";
/// It is there once a doubt has not fitted. Another run must then copy everything again.
const FORGOTTEN: &[u8] = b"forgotten doubts";

type Notes = BTreeMap<Vec<u8>, Vec<u8>>;

/// Units that are applied together.
#[derive(Default)]
pub(super) struct Batch {
    pub(super) changes: Vec<Change>,
    pub(super) bytes: usize,
}

impl Batch {
    pub(super) fn add(&mut self, unit: Unit) {
        self.bytes += unit.changes.iter().map(|it| size_of_command(&it.words)).sum::<usize>();
        self.changes.extend(unit.changes);
    }

    pub(super) fn is_full(&self) -> bool {
        self.changes.len() >= BATCH_COMMANDS || self.bytes >= BATCH_BYTES
    }
}

/// How far the stream of the primary with that `name` has been applied.
pub(super) struct Advance<'a> {
    pub(super) name: &'a str,
    pub(super) position: String,
}

/// The ways back to the target.
pub(super) struct Members<'a> {
    pub(super) addresses: Vec<Address>,
    pub(super) tls: &'a Tls,
}

/// What has become of a transaction.
enum Outcome {
    Applied,
    /// It has changed nothing, because of the commands at these places among its own.
    Failed(Vec<(usize, String)>),
}

/// See the module.
pub(super) struct Mirror<'a> {
    pub(super) link: Link,
    members: Option<Members<'a>>,
    run: String,
    connections: i64,
    batches: u64,
    primaries: usize,
    /// Those that the target has.
    notes: Notes,
    /// Those that the next batch sets. An empty one is removed.
    new_notes: Notes,
    /// By their names alone, since commands move keys between databases.
    doubted: BTreeMap<Vec<u8>, String>,
    doubts_bytes: usize,
    /// What the operator has yet to hear of the first doubts.
    notices: Vec<String>,
}

/// Whether an error says that one command cannot run, and not that the target takes none.
pub(super) fn is_about_its_command(error: &str) -> bool {
    ["ERR ", "WRONGTYPE ", "NOGROUP ", "BUSYGROUP "].iter().any(|code| error.starts_with(code))
        && !error.starts_with("ERR Protocol error")
}

/// For any other error. Only one about a quorum can pass by itself.
pub(super) fn refusal(target: &Link, error: &str) -> anyhow::Error {
    let text = format!("{} answered {error}", target.name);
    let is_final = ["OOM", "NOPERM", "NOAUTH", "READONLY", "ERR", "IMPORTFAILED"]
        .iter()
        .any(|it| error.starts_with(it));
    if is_final { Fatal(text).into() } else { anyhow!(text) }
}

pub(super) fn lack_of_database(db: usize) -> String {
    format!("the keys of database {db}: Hedgerow has {DATABASES} databases")
}

/// Whether an import follows another server, or has left the target so. A login that may not ask cannot import then.
pub(super) fn is_closed(target: &mut Link) -> anyhow::Result<bool> {
    Ok(matches!(target.ask(&[words!["IMPORT", "NOTES"]])?[0], Frame::Array(_)))
}

pub(super) fn ensure_open(target: &mut Link) -> anyhow::Result<()> {
    ensure!(
        !is_closed(target)?,
        "{} takes the writes of another import; stop that, or run `hedgerow import --end`",
        target.name
    );
    Ok(())
}

impl<'a> Mirror<'a> {
    /// Takes over from any earlier run. The source's clock is ahead by `skew`.
    pub(super) fn begin(
        link: Link,
        members: Option<Members<'a>>,
        skew: i64,
        report: &mut Report,
    ) -> anyhow::Result<Self> {
        let mut mirror = Self {
            link,
            members,
            run: format!("{:032x}", rand::random::<u128>()),
            connections: 0,
            batches: 0,
            primaries: 0,
            notes: Notes::new(),
            new_notes: Notes::new(),
            doubted: BTreeMap::new(),
            doubts_bytes: 0,
            notices: Vec::new(),
        };
        mirror.claim("BEGIN", skew)?;
        (report.has_begun, report.is_target_closed) = (true, true);
        for (name, why) in &mirror.notes {
            mirror.doubted.extend(
                name.strip_prefix(DOUBT)
                    .map(|key| (key.into(), String::from_utf8_lossy(why).into())),
            );
            mirror.doubts_bytes += name.len() + why.len();
        }
        Ok(mirror)
    }

    /// No request of an earlier connection can run after this, so the notes are final.
    fn claim(&mut self, how: &str, number: i64) -> anyhow::Result<()> {
        let notes = self.ask(words!["IMPORT", how, self.run, number.to_string()])?;
        self.notes = notes
            .items()
            .as_chunks()
            .0
            .iter()
            .map(|[name, text]| (name.bytes(), text.bytes()))
            .collect();
        Ok(())
    }

    pub(super) fn ask(&mut self, command: Words) -> anyhow::Result<Frame> {
        match self.link.pipeline(&[command])?.remove(0) {
            Frame::Error(why) => Err(refusal(&self.link, &why)),
            reply => Ok(reply),
        }
    }

    /// Goes on through another connection, as soon as any member answers.
    pub(super) fn reconnect(
        &mut self,
        cause: anyhow::Error,
        report: &mut Report,
    ) -> anyhow::Result<()> {
        self.on_new_connection(cause, report, |mirror| {
            mirror.connections += 1;
            mirror.claim("RESUME", mirror.connections)
        })
    }

    fn on_new_connection(
        &mut self,
        mut cause: anyhow::Error,
        report: &mut Report,
        first_step: fn(&mut Self) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        loop {
            let Some(Members { addresses, tls }) = &mut self.members else { return Err(cause) };
            report.bear(cause)?;
            // The member that has failed may still take connections.
            addresses.rotate_left(1);
            match Link::open_any(addresses, tls)
                .map(|link| self.link = link)
                .and_then(|()| first_step(self))
            {
                Ok(()) => return Ok(()),
                Err(error) => cause = error,
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    /// The names of the primaries whose copies are whole, and how far each has come.
    pub(super) fn positions(&self) -> BTreeMap<String, String> {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let notes = self
            .notes
            .iter()
            .filter_map(|(name, it)| Some((text(name.strip_prefix(POSITION)?), text(it))));
        notes.collect()
    }

    /// Tells how many primaries the source has.
    pub(super) fn expect_primaries(&mut self, count: usize) {
        self.primaries = count;
    }

    /// Goes on through another member if its own has gone, which an idle connection does not show.
    pub(super) fn ensure_connected(&mut self, report: &mut Report) -> anyhow::Result<()> {
        self.ask(words!["IMPORT", "NOTES"]).map(drop).or_else(|error| self.reconnect(error, report))
    }

    /// Whether every primary has been copied.
    pub(super) fn is_whole(&self) -> bool {
        self.notes
            .get(PRIMARIES)
            .is_some_and(|count| *count == self.positions().len().to_string().as_bytes())
    }

    /// Whether this run has yet to change anything.
    pub(super) fn is_untouched(&self) -> bool {
        self.batches == 0
    }

    /// Whether an earlier run has doubted more keys than it could note.
    pub(super) fn has_forgotten_doubts(&self) -> bool {
        self.notes.contains_key(FORGOTTEN)
    }

    /// Says that the copy of that primary is not whole. It must come before any change outside a batch.
    pub(super) fn forget(&mut self, name: &str, report: &mut Report) -> anyhow::Result<()> {
        self.apply(Batch::default(), Some(Advance { name, position: String::new() }), report)
    }

    /// Says so of all, and drops the doubts, since everything will be copied again.
    pub(super) fn forget_all(&mut self, report: &mut Report) -> anyhow::Result<()> {
        self.new_notes = self.notes.keys().map(|name| (name.clone(), Vec::new())).collect();
        (self.doubted, self.doubts_bytes) = Default::default();
        self.apply(Batch::default(), None, report)
    }

    fn note_trouble(&mut self, name: Vec<u8>, text: &str) {
        self.doubts_bytes += name.len() + text.len();
        match self.doubts_bytes <= DOUBTS_BYTES_MAX {
            true => self.new_notes.insert(name, text.into()),
            false => self.new_notes.insert(FORGOTTEN.into(), b"yes".into()),
        };
    }

    /// Notes something other than a key that the copy lacks.
    pub(super) fn lack(&mut self, what: &str) {
        let name = [LACK, what.as_bytes()].concat();
        if !self.notes.contains_key(&name) && !self.new_notes.contains_key(&name) {
            self.note_trouble(name, what);
        }
    }

    fn doubt(&mut self, key: &[u8], why: &str) {
        if !self.doubted.contains_key(key) {
            self.doubted.insert(key.into(), why.into());
            if self.members.is_some() && self.doubted.len() <= ANNOUNCED_DOUBTS_MAX {
                self.notices.push(format!("Put off until the cut-over: {}: {why}", Quoted(key)));
            }
            self.note_trouble([DOUBT, key].concat(), why);
        }
    }

    pub(super) fn doubt_all(&mut self, shortfalls: BTreeMap<Place, String>) {
        shortfalls.iter().for_each(|(place, why)| self.doubt(&place.key, why));
    }

    pub(super) fn doubted(&self) -> impl Iterator<Item = &Vec<u8>> {
        self.doubted.keys()
    }

    /// Leaves a command out for that reason.
    fn skip(&mut self, words: &Words, why: &str) {
        let keys = keys_in(words);
        keys.iter().for_each(|key| self.doubt(key, why));
        if keys.is_empty() {
            self.lack(&format!("a command {}: {why}", Quoted(&words[0])));
        }
    }

    /// Whether a command can run. If it cannot, that has been noted.
    fn admits(&mut self, Change { db, words }: &Change) -> bool {
        // What these do to one key depends on no other.
        let spreads_doubt =
            !self.doubted.is_empty() && !matches!(&words[0][..], b"DEL" | b"UNLINK" | b"MSET");
        let doubt = || keys_in(words).into_iter().find(|key| self.doubted.contains_key(*key));
        if *db >= DATABASES && !(keys_in(words).is_empty() && words[0] != b"FLUSHDB") {
            self.lack(&lack_of_database(*db));
        } else if let Some(key) = spreads_doubt.then(doubt).flatten() {
            self.skip(words, &format!("it was written together with {}", Quoted(key)));
        } else if spreads_doubt
            && words[0] == b"SORT"
            && words[1..].iter().any(|it| is(it, "BY") || is(it, "GET"))
        {
            self.skip(words, "it was sorted, perhaps by a key that could not be copied");
        } else if let Some(why) = oversize(words) {
            self.skip(words, why);
        } else {
            return true;
        }
        false
    }

    /// Applies all of `batch` exactly once, and records the `advance` with it.
    pub(super) fn apply(
        &mut self,
        batch: Batch,
        advance: Option<Advance<'_>>,
        report: &mut Report,
    ) -> anyhow::Result<()> {
        let mut changes = batch.changes;
        if batch.bytes > TRANSACTION_BYTES_MAX {
            advance.iter().try_for_each(|it| self.forget(it.name, report))?;
            let mut part = Batch::default();
            for change in std::mem::take(&mut changes) {
                part.add(Unit { changes: vec![change], ..Unit::default() });
                if part.is_full() {
                    self.commit(std::mem::take(&mut part).changes, report)?;
                }
            }
            changes = part.changes;
        }
        if let Some(Advance { name, position }) = advance {
            self.new_notes.insert([POSITION, name.as_bytes()].concat(), position.into());
            self.new_notes.insert(PRIMARIES.into(), self.primaries.to_string().into());
        }
        self.commit(changes, report)
    }

    fn commit(&mut self, mut changes: Vec<Change>, report: &mut Report) -> anyhow::Result<()> {
        self.batches += 1;
        let number = format!("{} of {}", self.batches, self.run).into_bytes();
        self.new_notes.insert(BATCH.into(), number.clone());
        let mut tries = 0;
        while self.notes.get(BATCH) != Some(&number) {
            changes.retain(|change| self.admits(change));
            match self.transact(&changes) {
                Ok(Outcome::Applied) => {
                    self.notes.extend(self.new_notes.clone());
                    self.notes.retain(|_, text| !text.is_empty());
                }
                Ok(Outcome::Failed(failures)) => {
                    failures
                        .into_iter()
                        .rev()
                        .for_each(|(at, why)| self.skip(&changes.remove(at).words, &why));
                }
                Err(error) if tries == TRIES_MAX => return Err(Fatal(format!("{error:#}")).into()),
                Err(error) => {
                    tries += 1;
                    self.reconnect(error, report)?;
                }
            }
        }
        self.new_notes.clear();
        self.notices.drain(..).for_each(|notice| report.notice(notice));
        Ok(())
    }

    fn transact(&mut self, changes: &[Change]) -> anyhow::Result<Outcome> {
        let notes = self.new_notes.iter().flat_map(|(name, text)| [name.clone(), text.clone()]);
        let mut commands =
            vec![words!["MULTI"], words!["IMPORT", "NOTE"].into_iter().chain(notes).collect()];
        // For each of the commands, which change it is.
        let (mut owners, mut selected) = (vec![None; commands.len()], None);
        for (at, Change { db, words }) in changes.iter().enumerate() {
            if *db < DATABASES && selected.replace(*db) != Some(*db) {
                commands.push(words!["SELECT", db.to_string()]);
                owners.push(None);
            }
            commands.push(words.clone());
            owners.push(Some(at));
        }
        commands.push(words!["EXEC"]);
        self.link.forget_database();
        let mut failures = Vec::new();
        for (place, reply) in self.link.pipeline(&commands)?.into_iter().enumerate() {
            let Frame::Error(error) = reply else { continue };
            let (place, why) = match failure_in(&error) {
                Some((after_multi, why)) => (after_multi + 1, why),
                None if error.starts_with("EXECABORT") && !failures.is_empty() => continue,
                None if is_about_its_command(&error) => (place, &error[..]),
                None => return Err(refusal(&self.link, &error)),
            };
            let owner = owners.get(place).copied().flatten();
            failures.push((owner.ok_or_else(|| refusal(&self.link, why))?, why.to_owned()));
        }
        Ok(if failures.is_empty() { Outcome::Applied } else { Outcome::Failed(failures) })
    }

    /// Removes the doubted keys, which would otherwise pass for the source's.
    pub(super) fn remove_doubted(&mut self) -> anyhow::Result<()> {
        let names = Words::from_iter(self.doubted.keys().cloned());
        for db in 0..DATABASES {
            for page in names.chunks(BATCH_COMMANDS) {
                self.link.select(db)?;
                self.ask([words!["DEL"], page.into()].concat())?;
            }
        }
        Ok(())
    }

    /// Where no source is left to copy them from, it lists them too.
    pub(super) fn give_up_doubted(&mut self, report: &mut Report) -> anyhow::Result<()> {
        self.remove_doubted()?;
        report.missing.extend(
            self.doubted.iter().map(|(key, why)| format!("{} in any database: {why}", Quoted(key))),
        );
        Ok(())
    }

    /// Lets the target's clients write.
    pub(super) fn end(mut self, report: &mut Report) -> anyhow::Result<()> {
        let lacks =
            self.notes.iter().chain(&self.new_notes).filter(|(name, _)| name.starts_with(LACK));
        report.missing.extend(lacks.map(|(_, what)| String::from_utf8_lossy(what).into()));
        // Ending twice does no harm, and any connection may.
        let end = |mirror: &mut Self| mirror.ask(words!["IMPORT", "END", mirror.run]).map(drop);
        end(&mut self).or_else(|error| self.on_new_connection(error, report, end))?;
        report.is_target_closed = false;
        Ok(())
    }
}

/// A command that Hedgerow lacks is taken to have its key first, as most do.
fn keys_in(words: &Words) -> Vec<&[u8]> {
    let words = slices(words);
    keys_of(&words).unwrap_or_else(|| words.get(1).copied().into_iter().collect())
}

/// The place of the command that has made the target take a transaction back, and its error.
fn failure_in(error: &str) -> Option<(usize, &str)> {
    let (place, why) = error.strip_prefix("IMPORTFAILED ")?.split_once(' ')?;
    Some((place.parse().ok()?, why))
}
