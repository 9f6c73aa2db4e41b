//! Finding out what a file or a directory holds.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use hedgerow_etcd::snapshot;
use hedgerow_redis::rdb;

/// One open file.
pub struct Input {
    /// What messages call it.
    pub name: String,
    /// The file.
    pub file: File,
}

/// The files in which a Redis or an etcd has saved its data.
pub enum Files {
    /// In their order. Each has an RDB file, or commands, or first the one and then the other.
    Redis(Vec<Input>),
    /// A snapshot, or a data directory.
    Etcd {
        /// The file of bbolt's.
        database: Input,
        /// For a data directory's file, the directory of log files. It is empty if that is not known.
        log: Option<PathBuf>,
    },
}

impl Input {
    fn open(path: &Path) -> anyhow::Result<Self> {
        let name = path.display().to_string();
        let file = File::open(path).with_context(|| format!("cannot read {name}"))?;
        ensure!(
            file.metadata()?.is_file(),
            "{name} is no plain file, and an import reads its source twice"
        );
        Ok(Self { name, file })
    }

    pub(crate) fn start(&mut self) -> anyhow::Result<Vec<u8>> {
        let mut start = Vec::new();
        let read = self
            .file
            .rewind()
            .and_then(|()| (&self.file).take(Files::START_BYTES).read_to_end(&mut start));
        read.and_then(|_| self.file.rewind())
            .with_context(|| format!("cannot read {}", self.name))?;
        Ok(start)
    }
}

/// Whether an append-only file can start so.
fn is_commands(start: &[u8]) -> bool {
    start.starts_with(b"*") || start.starts_with(b"#TS:")
}

impl Files {
    /// So much of a file shows what it is.
    pub const START_BYTES: u64 = 32;

    /// Whether a file that starts so is Redis's or etcd's.
    pub fn can_start_with(start: &[u8]) -> bool {
        rdb::is_file(start) || is_commands(start) || snapshot::is_file(start)
    }

    /// Whether `path` stands for several files.
    pub fn are_listed_by(path: &Path) -> bool {
        path.is_dir() || is_manifest(path)
    }

    /// For a single file.
    pub fn of(mut input: Input) -> anyhow::Result<Self> {
        let start = input.start()?;
        ensure!(
            Self::can_start_with(&start),
            "at byte 0, {} is no RDB file, append-only file or snapshot of etcd; unpack or decrypt it first if need be, and give a backup to `hedgerow restore`",
            input.name
        );
        if !snapshot::is_file(&start) {
            return Ok(Self::Redis(vec![input]));
        }
        let needs_log = !snapshot::has_hash(input.file.metadata()?.len());
        Ok(Self::Etcd { database: input, log: needs_log.then(PathBuf::new) })
    }

    /// For a file, an append-only directory or its manifest, or etcd's data directory.
    pub fn at(path: &Path) -> anyhow::Result<Self> {
        ensure!(
            path != Path::new("-"),
            "an import reads its source twice, so save it to a file first"
        );
        if is_manifest(path) {
            return Self::listed_in(path);
        } else if !path.is_dir() {
            // The path may be a URL without its scheme, and have a password.
            ensure!(
                path.exists() || !path.to_string_lossy().contains(':'),
                "the source is no file; a server is given as redis://HOST:PORT or etcd://HOST:PORT"
            );
            return Self::of_file_at(path);
        }
        if let Some(database) =
            ["member/snap/db", "snap/db"].map(|it| path.join(it)).into_iter().find(|it| it.exists())
        {
            return Self::of_file_at(&database);
        }
        let directory =
            Some(path.join("appendonlydir")).filter(|it| it.is_dir()).unwrap_or(path.into());
        match &Vec::from_iter(paths_in(&directory)?.into_iter().filter(|it| is_manifest(it)))[..] {
            [manifest] => Self::listed_in(manifest),
            [] => bail!(
                "{} has neither the manifest of an append-only file nor etcd's member/snap/db",
                path.display()
            ),
            _ => bail!("{} has several manifests; name one of them", directory.display()),
        }
    }

    fn of_file_at(path: &Path) -> anyhow::Result<Self> {
        match Self::of(Input::open(path)?)? {
            Self::Etcd { database, log: Some(_) } => {
                if let Err(fs::TryLockError::WouldBlock) = database.file.try_lock_shared() {
                    bail!(
                        "etcd is running on {}; stop it, or give its URL or a snapshot",
                        path.display()
                    );
                }
                Ok(Self::Etcd { database, log: Some(path.with_file_name("../wal")) })
            }
            files => Ok(files),
        }
    }

    /// Each line of a manifest has pairs of words, such as `file NAME seq 1 type b`.
    fn listed_in(manifest: &Path) -> anyhow::Result<Self> {
        let name = manifest.display();
        let text = fs::read_to_string(manifest).with_context(|| format!("cannot read {name}"))?;
        let (mut base, mut increments) = (Vec::new(), Vec::new());
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let words = shell_words::split(line)
                .with_context(|| format!("line {number} of {name} is damaged"))?;
            let value = |name| {
                words.as_chunks().0.iter().find(|[key, _]| key == name).map(|[_, value]| &value[..])
            };
            match (value("type"), value("file").filter(|file| !file.contains('/'))) {
                _ if words.is_empty() => {}
                (Some("b"), Some(file)) => base.push(Input::open(&manifest.with_file_name(file))?),
                (Some("i"), Some(file)) => {
                    increments.push(Input::open(&manifest.with_file_name(file))?)
                }
                // The base has replaced it.
                (Some("h"), Some(_)) => {}
                _ => {
                    bail!("line {number} of {name} is damaged: it should name a file and its type")
                }
            }
        }
        ensure!(
            base.len() <= 1 && base.len() + increments.len() > 0,
            "{name} is damaged: it should name one base file"
        );
        Ok(Self::Redis(base.into_iter().chain(increments).collect()))
    }
}

fn is_manifest(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "manifest")
}

pub(crate) fn paths_in(directory: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let paths =
        fs::read_dir(directory).and_then(|entries| entries.map(|it| Ok(it?.path())).collect());
    paths.with_context(|| format!("cannot read {}", directory.display()))
}
