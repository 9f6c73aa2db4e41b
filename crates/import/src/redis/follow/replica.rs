//! A connection on which a primary takes the importer for a replica. A thread of its own reads it.
//!
//! ```text
//! PSYNC id offset     +CONTINUE [id] | stream
//!                     +FULLRESYNC id offset | $length or $EOF:mark | RDB file [mark] | stream
//! ```

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use hedgerow_redis::client::push_command;

use super::spool::Spool;
use crate::redis::link::{Link, Stream, words};
use crate::{Fatal, TIMEOUT};

/// The thread looks this often whether to acknowledge, or to stop.
const POLL: Duration = Duration::from_millis(20);

/// A primary starts its stream at an acknowledgement, and passes over one that comes before it has
/// seen its own transfer end. So this is also how long the stream may start late.
const ACKNOWLEDGEMENT_INTERVAL: Duration = Duration::from_millis(100);

const BUFFER_BYTES: usize = 256 << 10;
const LINE_BYTES_MAX: u64 = 4096;

/// Valkey sends fields that expire only to a replica of at least this version.
const VALKEY_VERSION: &str = "9.1.0";

/// The errors with which a server says that it cannot serve a replica yet.
const PASSING_REFUSALS: [&str; 4] = ["-LOADING", "-NOMASTERLINK", "-BUSY", "-MASTERDOWN"];

/// A place in a primary's stream.
#[derive(Clone)]
pub(super) struct Position {
    /// The name of its history.
    pub(super) id: String,
    pub(super) offset: u64,
    /// The database that is selected there.
    pub(super) db: usize,
}

impl Position {
    pub(super) fn encode(&self) -> String {
        format!("{} {} {}", self.id, self.offset, self.db)
    }

    pub(super) fn decode(text: &str) -> Option<Self> {
        let [id, offset, db] = Vec::from_iter(text.split(' ')).try_into().ok()?;
        Some(Self { id: id.into(), offset: offset.parse().ok()?, db: db.parse().ok()? })
    }
}

/// Where the stream starts, and the file with all data up to there if the primary could not go on from the old position.
pub(super) struct Start {
    pub(super) position: Position,
    pub(super) file: Option<File>,
}

/// What the thread and its owner share.
#[derive(Default)]
struct Shared {
    /// The offset that the target has made durable. So a WAIT at the source counts the target.
    applied: AtomicU64,
    is_cancelled: AtomicBool,
}

/// The owner's end. Dropping it closes the connection.
pub(super) struct Replica {
    shared: Arc<Shared>,
    /// First the start, unless it fails before, and then why it has ended.
    news: mpsc::Receiver<anyhow::Result<Start>>,
    pub(super) spool: Spool,
}

impl Replica {
    /// The calling thread is unparked whenever something has come.
    pub(super) fn start(mut link: Link, from: Option<Position>) -> anyhow::Result<Self> {
        // Older servers refuse some of these, and need none.
        link.pipeline(&[
            words!["REPLCONF", "capa", "eof", "capa", "psync2"],
            words!["REPLCONF", "version", VALKEY_VERSION],
        ])?;
        link.set_timeout(POLL)?;
        let (shared, spool, (sender, news)) =
            (Arc::<Shared>::default(), Spool::new()?, mpsc::channel());
        let (name, now) = (link.name.clone(), Instant::now());
        let socket = Socket {
            stream: link.into_stream(),
            shared: shared.clone(),
            heard_at: now,
            acknowledged: None,
        };
        let mut receiver = Receiver {
            input: BufReader::with_capacity(BUFFER_BYTES, socket),
            spool: spool.clone(),
            owner: thread::current(),
        };
        thread::spawn(move || {
            let started = receiver.synchronize(from, &name).map(|start| _ = sender.send(Ok(start)));
            let Err(error) = started.and_then(|()| receiver.stream());
            _ = sender.send(Err(error.context(format!("cannot follow {name}"))));
            receiver.spool.close();
            receiver.owner.unpark();
        });
        Ok(Self { shared, news, spool })
    }

    /// `None` while the primary has yet to answer, or to send all of its file.
    pub(super) fn take_start(&self) -> anyhow::Result<Option<Start>> {
        self.news.try_recv().ok().transpose()
    }

    /// Why the spool has ended.
    pub(super) fn cause_of_end(&self) -> anyhow::Error {
        self.news
            .iter()
            .find_map(Result::err)
            .unwrap_or_else(|| anyhow::anyhow!("the stream has ended"))
    }

    pub(super) fn acknowledge(&self, offset: u64) {
        self.shared.applied.store(offset, Relaxed);
    }

    /// The spool ends after what has come so far.
    pub(super) fn cancel(&self) {
        self.shared.is_cancelled.store(true, Relaxed);
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.cancel();
    }
}

/// The last acknowledgement that was sent.
struct Acknowledged {
    offset: u64,
    at: Option<Instant>,
}

/// The connection. While it is read it sends the acknowledgements, since TLS lets no other thread write.
struct Socket {
    stream: Box<dyn Stream>,
    shared: Arc<Shared>,
    heard_at: Instant,
    /// `None` until the stream has begun.
    acknowledged: Option<Acknowledged>,
}

impl Socket {
    fn send(&mut self, words: &[&str]) -> io::Result<()> {
        let mut command = Vec::new();
        push_command(&mut command, words);
        self.stream.write_all(&command).and_then(|()| self.stream.flush())
    }

    fn acknowledge_if_due(&mut self) -> io::Result<()> {
        let offset = self.shared.applied.load(Relaxed);
        let is_due = |last: &Acknowledged| {
            last.offset != offset
                || last.at.is_none_or(|at| at.elapsed() >= ACKNOWLEDGEMENT_INTERVAL)
        };
        if self.acknowledged.as_ref().is_some_and(is_due) {
            self.acknowledged = Some(Acknowledged { offset, at: Some(Instant::now()) });
            self.send(&["REPLCONF", "ACK", &offset.to_string()])?;
        }
        Ok(())
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.shared.is_cancelled.load(Relaxed) {
            // A primary that has gone can still have sent more, and the read then tells.
            _ = self.acknowledge_if_due();
            match self.stream.read(buffer) {
                Ok(0) => return Err(io::Error::other("it closed the connection")),
                Ok(count) => {
                    self.heard_at = Instant::now();
                    return Ok(count);
                }
                Err(error)
                    if !matches!(
                        error.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                    ) =>
                {
                    return Err(error);
                }
                Err(_) if self.heard_at.elapsed() > TIMEOUT => {
                    return Err(io::Error::other("it has been silent for a minute"));
                }
                Err(_) => {}
            }
        }
        Err(io::Error::other("it was given up"))
    }
}

/// The thread's end.
struct Receiver {
    input: BufReader<Socket>,
    spool: Spool,
    owner: Thread,
}

impl Receiver {
    /// A primary sends empty lines while it prepares its file.
    fn line(&mut self) -> io::Result<String> {
        let mut line = Vec::new();
        while line.trim_ascii().is_empty() {
            line.clear();
            (&mut self.input).take(LINE_BYTES_MAX).read_until(b'\n', &mut line)?;
        }
        Ok(String::from_utf8_lossy(line.trim_ascii()).into())
    }

    fn synchronize(&mut self, from: Option<Position>, name: &str) -> anyhow::Result<Start> {
        let (id, next) = from
            .as_ref()
            .map_or(("?", "-1".into()), |it| (&it.id[..], (it.offset + 1).to_string()));
        self.input.get_mut().send(&["PSYNC", id, &next])?;
        let answer = self.line()?;
        match (&Vec::from_iter(answer.split(' '))[..], from) {
            (["+CONTINUE", new_id @ ..], Some(from)) => {
                let id = new_id.first().map_or(from.id, |&id| id.into());
                Ok(Start { position: Position { id, ..from }, file: None })
            }
            (["+FULLRESYNC", id, offset], _) => {
                let position = Position { id: id.to_string(), offset: offset.parse()?, db: 0 };
                Ok(Start { position, file: Some(self.download()?) })
            }
            ([code, ..], _) if PASSING_REFUSALS.contains(code) => {
                bail!("it answered {}", answer.escape_debug())
            }
            _ => bail!(Fatal(format!(
                "{name} refuses PSYNC with \"{}\", as managed services do and as any server does for a user who lacks \
                 +psync +replconf; stop its writers, and run `hedgerow import` without --follow",
                answer.trim_start_matches('-').escape_debug()
            ))),
        }
    }

    fn download(&mut self) -> anyhow::Result<File> {
        let unwritable = |cause| {
            Fatal(format!(
                "cannot keep the source's data in {}: {cause}",
                std::env::temp_dir().display()
            ))
        };
        let (header, mut file) = (self.line()?, tempfile::tempfile().map_err(unwritable)?);
        let mark = header.strip_prefix("$EOF:").map(str::as_bytes);
        let length = header.strip_prefix('$').and_then(|digits| digits.parse::<usize>().ok());
        ensure!(
            mark.is_some() || length.is_some(),
            "it sent \"{}\" in place of its data",
            header.escape_debug()
        );
        let (mut left, mut tail) = (length.unwrap_or(usize::MAX), Vec::new());
        // Nothing comes after the mark until the first acknowledgement.
        while left > 0 && mark.is_none_or(|mark| !tail.ends_with(mark)) {
            let bytes = self.input.fill_buf()?;
            let count = bytes.len().min(left);
            file.write_all(&bytes[..count]).map_err(unwritable)?;
            tail.drain(..tail.len().saturating_sub(header.len()));
            tail.extend_from_slice(&bytes[count.saturating_sub(header.len())..count]);
            self.input.consume(count);
            left -= count;
        }
        file.set_len(file.metadata()?.len() - mark.map_or(0, <[u8]>::len) as u64)?;
        Ok(file)
    }

    fn stream(&mut self) -> anyhow::Result<std::convert::Infallible> {
        self.input.get_mut().acknowledged = Some(Acknowledged { offset: 0, at: None });
        loop {
            self.owner.unpark();
            let bytes = self.input.fill_buf()?;
            let count = bytes.len();
            self.spool.write(bytes).context("cannot keep its stream in a temporary file")?;
            self.input.consume(count);
        }
    }
}
