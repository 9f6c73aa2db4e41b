//! A database that no member runs, as the target of an import.

use std::io::{self, Read, Write};
use std::num::NonZeroU64;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use bytes::Buf;
use hedgerow::offline::Offline;
use hedgerow_database::{Database, RedisSessions};
use hedgerow_redis::{ServerInfo, Session};

use super::files;
use super::link::Link;
use crate::{Input, Report};

/// A connection whose requests have run by the time that they are written.
struct Connection {
    session: Session,
    offline: Arc<Mutex<Offline<Database>>>,
    replies: std::collections::VecDeque<u8>,
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut offline = self.offline.lock().expect("only this thread has it");
        self.session.input().extend_from_slice(bytes);
        loop {
            let request = self.session.next_request();
            let output = self.session.output();
            if request.is_none() && output.is_empty() {
                return Ok(bytes.len());
            }
            io::copy(&mut output.reader(), &mut self.replies)?;
            if let Some(request) = request {
                self.session.on_reply(Ok(offline.run(request).map_err(io::Error::other)?));
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.replies.read(buffer)
    }
}

pub(crate) fn fill(
    inputs: Vec<Input>,
    offline: Offline<Database>,
    report: &mut Report,
) -> anyhow::Result<Offline<Database>> {
    let (offline, sessions) = (Arc::new(Mutex::new(offline)), RedisSessions::new(NonZeroU64::MIN));
    let session =
        Session::new(1, ServerInfo { registry: sessions.registry, ..ServerInfo::default() }.into());
    let connection = Connection { session, offline: offline.clone(), replies: Default::default() };
    let target = Link::over("the new cluster".into(), Box::new(connection));
    files::write(files::check_all(inputs, report)?, target, false, report)?;
    Arc::into_inner(offline)
        .and_then(|it| it.into_inner().ok())
        .context("the connection has outlived the import")
}
