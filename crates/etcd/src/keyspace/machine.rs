//! The keyspace as a node sees it. Its snapshot is the version of its whole format as one byte, and
//! then the state outside its tables in postcard.

use std::io::{self, Cursor, Read};

use hedgerow_machine::{
    Context, Environment, LogTime, LostHashes, OrderedMap, Response, StateMachine, Table,
};
use prost::Message;

use super::Keyspace;
use crate::Revision;
use crate::command::{Command, Op, refusal};
use crate::summary::summarize;

const FORMAT: u8 = 2;

/// It ends before the lease clock, which had counted all time, the deletions, the lost keys, the alarms and the follower.
const FORMAT_1: u8 = 1;

pub(super) const EVENTS_TABLE: &str = "etcd.events";

/// The key of a put or a range, if it is short. It is their first field, and so comes first as a rule.
fn leading_key(request: &[u8]) -> Option<&[u8]> {
    const FIELD_1_OF_BYTES: u8 = 1 << 3 | 2;
    let [FIELD_1_OF_BYTES, length @ ..0x80, rest @ ..] = request else { return None };
    rest.get(..usize::from(*length))
}

impl StateMachine for Keyspace {
    fn apply(&mut self, command: &[u8], context: &mut Context) -> Vec<u8> {
        self.begin_command(command, context).finish()
    }

    fn query(&self, query: &[u8], now: LogTime) -> Vec<u8> {
        self.begin_query(query, now).finish()
    }

    fn begin_command(&mut self, command: &[u8], context: &mut Context) -> Response {
        let outcome = Command::decode(command).and_then(|(command, request)| {
            let response = self.execute(&command, request, context)?;
            Ok(response.summarized(|| summarize(command.op, request)))
        });
        self.history.commit();
        self.collect_changes();
        outcome.unwrap_or_else(|error| Response::Ready(refusal(error)))
    }

    fn begin_query(&self, query: &[u8], now: LogTime) -> Response {
        let outcome = Command::decode(query).and_then(|(command, request)| {
            self.check_upkeep(&command, now)?;
            Ok(self.answer(&command, request, now)?.summarized(|| summarize(command.op, request)))
        });
        outcome.unwrap_or_else(|error| Response::Ready(refusal(error)))
    }

    fn prefetch(&self, requests: &[&[u8]]) {
        let ours = requests.iter().filter(|request| Command::is_in(request));
        let commands = ours.filter_map(|request| Command::decode(request).ok());
        let (mut keys, mut puts) = (Vec::new(), 0);
        for (Command { op, .. }, request) in commands {
            keys.extend(leading_key(request).filter(|_| matches!(op, Op::Put | Op::Range)));
            puts += Revision::from(op == Op::Put);
        }
        self.history.prefetch(&keys, puts);
    }

    fn snapshot(&self) -> Box<dyn Read + Send> {
        Box::new(Cursor::new(self.digest()))
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()> {
        let mut bytes = Vec::new();
        snapshot.read_to_end(&mut bytes)?;
        let Some((&format @ (FORMAT | FORMAT_1), state)) = bytes.split_first() else {
            return Err(io::Error::other("the etcd keyspace's format is unknown"));
        };
        let rest;
        ((self.history.summary, self.leases.summary, self.metadata), rest) =
            postcard::take_from_bytes(state).map_err(io::Error::other)?;
        if format == FORMAT_1 {
            (self.lease_clock, self.deletions, self.alarms, self.follower) = Default::default();
        } else {
            let (lost, follower): (OrderedMap<'_>, Option<&[u8]>);
            (self.lease_clock, self.deletions, lost, self.alarms, follower) =
                postcard::from_bytes(rest).map_err(io::Error::other)?;
            self.follower = follower.map(Message::decode).transpose()?;
            self.history.summary.lost = lost.into_owned();
        }
        self.pending.has_auth_changed = true;
        self.pending.have_urls_changed = true;
        self.pending.have_alarms_changed = true;
        self.pending.changes = None;
        self.history.known_counts = Default::default();
        Ok(())
    }

    fn digest(&self) -> Vec<u8> {
        let follower = self.follower.as_ref().map(Message::encode_to_vec);
        let since_format_1 =
            (self.lease_clock, &self.deletions, &self.history.summary.lost, &self.alarms, follower);
        let state = (&self.history.summary, &self.leases.summary, &self.metadata, since_format_1);
        postcard::to_extend(&state, vec![FORMAT]).expect("it is plain data")
    }

    fn tables(&mut self) -> Vec<(&str, &mut Table)> {
        vec![
            (EVENTS_TABLE, &mut self.history.events),
            ("etcd.heads", &mut self.history.heads),
            ("etcd.order", &mut self.history.order),
            ("etcd.leases", &mut self.leases.pages),
        ]
    }

    fn survives_loss(&self) -> bool {
        true
    }

    fn on_loss(&mut self, lost: &[LostHashes]) {
        if self.tables().iter().any(|(name, _)| lost.iter().any(|it| it.table == *name)) {
            self.rebuild(lost);
            self.history.known_counts = Default::default();
        }
    }

    fn set_environment(&mut self, environment: Environment) {
        self.environment = environment;
    }

    fn advance(&mut self, now: LogTime) {
        self.lease_clock = self.lease_clock_at(now);
        let elapsed = now.since(std::mem::replace(&mut self.metadata.clock, now));
        self.expire(now);
        self.delete_slice();
        let unfinished = self.deletions.first_unfinished(0);
        self.history.sweep(now, elapsed, self.environment.version, unfinished);
        self.collect_changes();
    }

    fn next_deadline(&self) -> Option<LogTime> {
        let deletion = (!self.deletions.is_empty()).then(LogTime::default);
        [self.lease_deadline(), self.history.summary.compaction.due_at(), deletion]
            .into_iter()
            .flatten()
            .min()
    }

    fn is_overdue(&self, _: &[u8], now: LogTime) -> bool {
        self.leases.first().is_some_and(|(end, _)| end <= self.lease_time(now))
    }
}
