//! Backups, which may be encrypted and may pass through pipes.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use hedgerow::{Administrator, Backup, BackupFile, BackupWriter, Error, VerifiedBackup};
use hedgerow_database::Database;
use hedgerow_import::{Files, Input};
use tempfile::TempDir;

use super::{export, import, init};
use crate::arguments::{BackupSource, Init, Recipient};
use crate::output::{progress_bar, say};
use crate::signal::unless_stopped;

fn is_pipe(file: &Path) -> bool {
    file == Path::new("-")
}

/// A writer, and what ends the backup in it.
struct Finishing<W> {
    writer: W,
    finish: fn(W) -> io::Result<()>,
}

impl<W: Write> Write for Finishing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

impl<W: Write + Send> BackupWriter for Finishing<W> {
    fn finish(self: Box<Self>) -> io::Result<()> {
        (self.finish)(self.writer)
    }
}

fn encrypt(
    plain: Box<dyn BackupWriter>,
    recipients: &[Recipient],
) -> io::Result<Box<dyn BackupWriter>> {
    if recipients.is_empty() {
        return Ok(plain);
    }
    let encryptor = age::Encryptor::with_recipients(recipients.iter().map(|it| &*it.0 as _));
    let writer = encryptor.map_err(io::Error::other)?.wrap_output(plain)?;
    Ok(Box::new(Finishing { writer, finish: |writer| writer.finish()?.finish() }))
}

pub(crate) async fn backup(
    dir: &Path,
    file: &Path,
    recipients: &[Recipient],
) -> anyhow::Result<()> {
    ensure!(
        !(is_pipe(file) && io::stdout().is_terminal()),
        "standard output is a terminal; send it to a file or a pipe"
    );
    let mut stdout = Some(io::stdout());
    let open = || {
        let plain: Box<dyn BackupWriter> = if is_pipe(file) {
            let spent = "a member has failed part way, and a pipe cannot start over; run it again";
            let writer = stdout.take().ok_or_else(|| Error::Storage(spent.into()))?;
            Box::new(Finishing { writer, finish: |mut writer| writer.flush() })
        } else {
            Box::new(BackupFile::create(file)?)
        };
        encrypt(plain, recipients)
            .map_err(|cause| Error::Storage(format!("cannot write the backup: {cause}").into()))
    };
    // HotStuff's check leaves the data unencrypted for a while, so that stays with the administrator's keys.
    let scratch =
        if is_pipe(file) || !recipients.is_empty() { dir.join("backup") } else { file.into() };
    let administrator = Administrator::open(dir)?;
    let Backup { member, applied, .. } =
        unless_stopped(administrator.backup_into(open, scratch, progress_bar("Copying"))).await?;
    if !is_pipe(file) {
        say!("Wrote {}, from member {member} at {applied} decisions.", file.display());
    }
    Ok(())
}

impl BackupSource {
    fn name(&self) -> String {
        if is_pipe(&self.file) { "standard input".into() } else { self.file.display().to_string() }
    }

    /// The backup's bytes, decrypted if there is a key.
    fn open(&self) -> anyhow::Result<Box<dyn Read>> {
        let name = self.name();
        let stored: Box<dyn Read> = if is_pipe(&self.file) {
            ensure!(
                !io::stdin().is_terminal(),
                "standard input is a terminal; send a backup into it"
            );
            Box::new(io::stdin())
        } else {
            Box::new(File::open(&self.file).with_context(|| format!("cannot read {name}"))?)
        };
        let Some(path) = &self.identity else { return Ok(stored) };
        let unusable = || format!("cannot read a key of age from {}", path.display());
        let text = fs::read_to_string(path).with_context(unusable)?;
        let keys = age::IdentityFile::from_buffer(text.trim_start_matches('\u{feff}').as_bytes());
        let keys = keys.with_context(unusable)?.into_identities().with_context(unusable)?;
        let decryptor = age::Decryptor::new(stored)
            .with_context(|| format!("{name} is not encrypted with age, in its binary form"))?;
        let plain = decryptor.decrypt(keys.iter().map(|key| &**key as _));
        Ok(Box::new(
            plain.with_context(|| format!("cannot decrypt {name} with {}", path.display()))?,
        ))
    }
}

/// What a source turns out to be.
enum Contents {
    Backup(Box<dyn Read>),
    /// Those of Redis or etcd, or exports.
    Files(Files),
}

impl BackupSource {
    fn is_plain_file(&self) -> bool {
        !is_pipe(&self.file) && self.identity.is_none() && self.file.is_file()
    }

    /// Files are read more than once. So one that comes as a stream is kept in the directory that `scratch` makes.
    fn contents(
        &self,
        scratch: impl FnOnce() -> anyhow::Result<TempDir>,
    ) -> anyhow::Result<Contents> {
        if Files::are_listed_by(&self.file) {
            return Files::at(&self.file).map(Contents::Files);
        }
        let (mut input, mut start, name) = (self.open()?, Vec::new(), self.name());
        // If it cannot be read, the reader of backups says why.
        _ = (&mut input).take(Files::START_BYTES).read_to_end(&mut start);
        let is_backup = !Files::can_start_with(&start);
        let mut input = io::Cursor::new(start).chain(input);
        if is_backup {
            return Ok(Contents::Backup(Box::new(input)));
        } else if self.is_plain_file() {
            return Files::at(&self.file).map(Contents::Files);
        }
        let mut file = tempfile::tempfile_in(scratch()?)?;
        io::copy(&mut input, &mut file).with_context(|| format!("cannot keep a copy of {name}"))?;
        Files::of(Input { name, file }).map(Contents::Files)
    }
}

pub(crate) fn verify(source: &BackupSource) -> anyhow::Result<()> {
    match source.contents(|| Ok(TempDir::new()?))? {
        Contents::Backup(backup) => {
            let VerifiedBackup { applied, bytes, .. } =
                hedgerow::verify_backup(backup, &source.name(), progress_bar("Verifying"))?;
            say!("The backup is whole: {} at {applied} decisions.", ByteSize(bytes));
        }
        Contents::Files(files) => {
            let contents = files.check(&mut import::new_report(false))?;
            say!("It is whole: {contents}.");
        }
    }
    Ok(())
}

pub(crate) fn restore(source: &BackupSource, new: &Init) -> anyhow::Result<()> {
    let (members, protocol) = init::plan(new)?;
    let mut report = import::new_report(false);
    match source.contents(|| export::scratch_beside(&new.dir))? {
        Contents::Backup(_) if source.is_plain_file() => hedgerow::restore(
            &source.file,
            &new.dir,
            &members,
            protocol,
            progress_bar("Restoring"),
        )?,
        Contents::Backup(backup) => hedgerow::restore_from(
            backup,
            &source.name(),
            &new.dir,
            &members,
            protocol,
            progress_bar("Restoring"),
        )?,
        Contents::Files(files) => {
            let fill = |offline| files.fill(offline, &mut report);
            hedgerow::offline::restore_by(&new.dir, &members, protocol, Database::default(), fill)?
        }
    }
    let verdict = import::conclude(report, "Not copied", "not everything was copied");
    init::explain_start(new);
    verdict
}

pub(crate) async fn rebuild(dir: &Path, new: &Init) -> anyhow::Result<()> {
    hedgerow_settings::files::check_vacant(&new.dir)?;
    init::plan(new)?;
    let file = dir.join(format!("salvaged-{}.backup", UNIX_EPOCH.elapsed()?.as_secs()));
    let Backup { member, applied, .. } =
        unless_stopped(Administrator::open(dir)?.salvage(&file, progress_bar("Copying"))).await?;
    say!("Saved the state of member {member} at {applied} decisions in {}.", file.display());
    say!("Any write that had not reached it is lost. Stop the old members for good.");
    restore(&BackupSource { file, identity: None }, new)
}
