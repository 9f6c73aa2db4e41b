//! Importing RDB files and append-only files. Each is read to its end before the target is touched.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};

use anyhow::{Context, bail, ensure};
use hedgerow_redis::DATABASES;
use hedgerow_redis::rdb::{self, Record};

use super::feed::{Feed, Unit};
use super::libraries::Libraries;
use super::link::{Lenient, Link, words};
use super::loader::{self, Expired, Loaded, Place};
use super::mirror::{self, Batch, Mirror};
use super::{server, verify};
use crate::report::fraction;
use crate::{Import, Input, Mode, Progress, Protocol, Quoted, Report};

const READ_BYTES: usize = 256 << 10;

/// What `valkey-cli --rdb -` leaves after a file, and servers pass over.
const END_MARK_BYTES: u64 = 40;

/// A file that is whole, and what it holds besides keys.
pub(super) struct Checked {
    input: Input,
    /// The length of the RDB file that it starts with, if it does.
    rdb_bytes: u64,
    /// Where the commands after that end. A running server may have added more since.
    end: u64,
    pub(super) keys: u64,
    commands: u64,
    /// Those that have keys.
    pub(super) databases: BTreeSet<usize>,
    pub(super) libraries: Vec<Vec<u8>>,
    /// A server before Redis 7 sends its replicas the scripts that its stream may call.
    pub(super) scripts: Vec<Vec<u8>>,
    /// The database that a replication stream goes on in.
    pub(super) stream_db: usize,
    /// What Hedgerow cannot hold, other than keys.
    pub(super) lacks: Vec<String>,
}

/// Tells how far into a file it has read.
struct Tracked<'a> {
    file: &'a File,
    position: &'a Cell<u64>,
}

impl Read for Tracked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer).inspect(|&count| self.position.update(|it| it + count as u64))
    }
}

impl Seek for Tracked<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to).inspect(|&position| self.position.set(position))
    }
}

/// Shows the progress of one pass over a file.
struct Pass<'a> {
    doing: &'static str,
    size: u64,
    keys: u64,
    shown: u64,
    report: &'a mut Report,
}

impl Pass<'_> {
    fn on_record(&mut self, record: Record<'_>, position: u64) -> anyhow::Result<()> {
        self.keys += u64::from(matches!(record, Record::Key { .. }));
        if std::mem::replace(&mut self.shown, position) != position {
            self.report.ensure_not_stopped()?;
            let (doing, keys, fraction) = (self.doing, self.keys, fraction(position, self.size));
            self.report.show(Progress::Walking { doing, keys, bytes: Some(position), fraction });
        }
        Ok(())
    }
}

impl Checked {
    pub(super) fn check(input: Input, report: &mut Report) -> anyhow::Result<Self> {
        let (name, end) = (input.name.clone(), input.file.metadata()?.len());
        let mut file = Self {
            input,
            rdb_bytes: 0,
            end,
            keys: 0,
            commands: 0,
            databases: BTreeSet::new(),
            libraries: Vec::new(),
            scripts: Vec::new(),
            stream_db: 0,
            lacks: Vec::new(),
        };
        if rdb::is_file(&file.input.start()?) {
            file.check_rdb(report).with_context(|| format!("cannot read {name}"))?;
        }
        if file.rdb_bytes > 0 && file.ends_with_mark()? {
            file.end = file.rdb_bytes;
        }
        let mut commands = 0;
        let counted = file.each_unit(|unit, _| {
            commands += unit.changes.len() as u64;
            report.ensure_not_stopped()
        });
        counted.with_context(|| format!("cannot read {name}"))?;
        file.commands = commands;
        Ok(file)
    }

    fn check_rdb(&mut self, report: &mut Report) -> anyhow::Result<()> {
        let (position, mut db) = (&Cell::new(0), 0);
        let mut pass = Pass { doing: "Checking", size: self.end, keys: 0, shown: 0, report };
        let input =
            &mut BufReader::with_capacity(READ_BYTES, Tracked { file: &self.input.file, position });
        self.rdb_bytes = rdb::check_file(input, |record| {
            match record {
                Record::Database(number) => db = number as usize,
                Record::Key { .. } => _ = self.databases.insert(db),
                Record::Library(code) => self.libraries.push(code.into()),
                Record::Property { name: b"lua", value } => self.scripts.push(value.into()),
                Record::Property { name: b"repl-stream-db", value } => {
                    self.stream_db = String::from_utf8_lossy(value).parse().unwrap_or(0)
                }
                Record::ModuleData(module) => {
                    self.lacks.push(format!("what the module {module} has saved beside its keys"))
                }
                _ => {}
            }
            pass.on_record(record, position.get())
        })?;
        self.keys = pass.keys;
        self.lacks
            .extend(self.databases.split_off(&DATABASES).into_iter().map(mirror::lack_of_database));
        Ok(())
    }

    fn ends_with_mark(&mut self) -> io::Result<bool> {
        let mut rest = Vec::new();
        self.input.file.seek(SeekFrom::Start(self.rdb_bytes))?;
        (&self.input.file).take(END_MARK_BYTES + 1).read_to_end(&mut rest)?;
        Ok(rest.len() as u64 == END_MARK_BYTES && rest.iter().all(u8::is_ascii_hexdigit))
    }

    pub(super) fn has_commands(&self) -> bool {
        self.end > self.rdb_bytes
    }

    /// Hands `take` each record of its RDB file, if it has one.
    pub(super) fn read(
        &mut self,
        doing: &'static str,
        report: &mut Report,
        mut take: impl FnMut(Record<'_>) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        if self.rdb_bytes == 0 {
            return Ok(());
        }
        let (position, mut pass) =
            (&Cell::new(0), Pass { doing, size: self.rdb_bytes, keys: 0, shown: 0, report });
        let input =
            &mut BufReader::with_capacity(READ_BYTES, Tracked { file: &self.input.file, position });
        input.rewind()?;
        rdb::read_file(input, self.rdb_bytes, |record| {
            pass.on_record(record, position.get()).and_then(|()| take(record))
        })
    }

    /// Hands `take` each command or transaction, and the offset of its end.
    fn each_unit(
        &mut self,
        mut take: impl FnMut(Unit, u64) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.input.file.seek(SeekFrom::Start(self.rdb_bytes))?;
        let mut feed =
            Feed::new((&self.input.file).take(self.end - self.rdb_bytes), self.rdb_bytes, 0);
        loop {
            let start = feed.offset();
            let hint = "`valkey-check-aof --fix` cuts an append-only file off there";
            match feed.next().map_err(|why| anyhow::anyhow!("at byte {start}, {why}; {hint}"))? {
                Some(unit) => take(unit, feed.offset())?,
                None => return Ok(()),
            }
        }
    }
}

pub(super) fn check_all(inputs: Vec<Input>, report: &mut Report) -> anyhow::Result<Vec<Checked>> {
    inputs.into_iter().map(|input| Checked::check(input, report)).collect()
}

pub(crate) fn check_files(inputs: Vec<Input>, report: &mut Report) -> anyhow::Result<String> {
    let files = check_all(inputs, report)?;
    let keys = files[0].keys;
    Ok(match files.iter().map(|file| file.commands).sum::<u64>() {
        0 => format!("{keys} keys"),
        commands => format!("{commands} commands, after a base of {keys} keys"),
    })
}

pub(crate) fn run_on_files(
    inputs: Vec<Input>,
    import: &Import,
    report: &mut Report,
) -> anyhow::Result<()> {
    let targets = import.targets(Protocol::Redis)?;
    ensure!(
        targets[0].db.is_none_or(|db| db == 0),
        "a file's keys go into the databases that they were in, so --into can name none"
    );
    let mut target = Link::open_any(&targets, &import.tls)?;
    server::check_target(&mut target)?;
    let mut files = check_all(inputs, report)?;
    if import.mode == Mode::Verify {
        ensure!(
            !files.iter().any(Checked::has_commands),
            "an append-only file cannot be compared; start its server, and compare that"
        );
        return verify::file(&mut files[0], &mut target, report);
    }
    write(files, target, import.replace, report)
}

/// Refuses to mix the source's keys with others.
pub(super) fn ensure_vacant(
    target: &mut Link,
    databases: impl IntoIterator<Item = usize>,
) -> anyhow::Result<()> {
    for db in databases {
        target.select(db)?;
        if target.call(words!["DBSIZE"])?.number() != Some(0) {
            bail!(
                "database {db} of {} has keys; give --replace to leave only the source's there",
                target.name
            );
        }
    }
    Ok(())
}

/// Only the first file can start with an RDB file.
pub(super) fn write(
    mut files: Vec<Checked>,
    mut target: Link,
    replace: bool,
    report: &mut Report,
) -> anyhow::Result<()> {
    ensure!(
        files[1..].iter().all(|it| it.rdb_bytes == 0),
        "only the base of an append-only file can be an RDB file"
    );
    let (has_commands, libraries) = (
        files.iter().any(Checked::has_commands),
        Libraries::of_file(&files[0].libraries, &mut target)?,
    );
    // An append-only file can be imported over what another such import has left.
    if !(has_commands && replace) {
        mirror::ensure_open(&mut target)?;
    }
    if !replace {
        ensure_vacant(
            &mut target,
            (0..DATABASES).filter(|db| has_commands || files[0].databases.contains(db)),
        )?;
        libraries.ensure_none_is_overwritten(&target)?;
    }
    report.ensure_not_stopped()?;
    report.has_begun = true;
    report.missing.append(&mut files[0].lacks);
    if has_commands {
        return replay(files, Mirror::begin(target, None, 0, report)?, libraries, replace, report);
    }
    if replace {
        target.call(words!["FLUSHALL"])?;
    }
    let loaded = loader::load(&mut files[0], &mut target, Expired::Dropped, report)?;
    summarize(&loaded, report);
    for (Place { db, key }, why) in loaded.shortfalls {
        report.missing.push(format!("{} in database {db}: {why}", Quoted(&key)));
    }
    libraries.copy(&mut target, replace, report)
}

fn summarize(loaded: &Loaded, report: &mut Report) {
    loaded.counts.summarize(report);
    for (count, what) in
        [(loaded.failed, "Of those, removed again"), (loaded.expired, "Keys that had expired")]
    {
        report.summary.extend((count > 0).then(|| format!("{what}: {count}")));
    }
}

/// The commands ran when other keys were alive than are now. So nothing may expire until the last has run.
fn replay(
    mut files: Vec<Checked>,
    mut mirror: Mirror<'_>,
    libraries: Libraries,
    replace: bool,
    report: &mut Report,
) -> anyhow::Result<()> {
    mirror.forget_all(report)?;
    mirror.link.call(words!["FLUSHALL"])?;
    let loaded = loader::load(&mut files[0], &mut mirror.link, Expired::Kept, report)?;
    summarize(&loaded, report);
    mirror.doubt_all(loaded.shortfalls);
    libraries.copy(&mut mirror.link, replace, report)?;
    let (mut batch, mut commands) = (Batch::default(), 0);
    for file in &mut files {
        let size = file.end;
        file.each_unit(|unit, offset| {
            commands += unit.changes.len() as u64;
            unit.lack.into_iter().for_each(|what| mirror.lack(what));
            batch.add(unit);
            if batch.is_full() {
                report.ensure_not_stopped()?;
                mirror.apply(std::mem::take(&mut batch), None, report)?;
                let fraction = fraction(offset, size);
                report.show(Progress::Walking {
                    doing: "Replaying",
                    keys: commands,
                    bytes: Some(offset),
                    fraction,
                });
            }
            Ok(())
        })?;
    }
    mirror.apply(batch, None, report)?;
    report.summary.push(format!("Commands replayed after that: {commands}"));
    mirror.give_up_doubted(report)?;
    mirror.end(report)
}
