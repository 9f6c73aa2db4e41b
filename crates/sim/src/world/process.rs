//! One boot of one member: its replica, its workers' queues and its clients' sessions. Under
//! HotStuff those go through a proxy, which lives and dies with the member beside it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use hedgerow::Request;
use hedgerow_consensus::{AnyEngine, Instant};
use hedgerow_redis::{ServerInfo, Session};
use hedgerow_replica::{
    Client, ClientInput, ClientOutput, Completion, Contacts, Fault, Input, LogJob, LogTime, Opened,
    Output, Priority, ReadJob, RequestError, RequestId, SnapshotJob, Time,
};

use super::ConnectionId;
use crate::audit::{Audited, Record, lock};
use crate::bugs::Planted;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Worker {
    Log,
    Snapshots,
    Reader,
}

/// Who on a host sends to whom on another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Channel {
    Peer,
    FromProxy,
    ToProxy,
}

type Reply = Result<Vec<u8>, RequestError>;

pub(super) struct Connection {
    pub(super) session: Session,
    in_flight: VecDeque<RequestId>,
    /// The session made it at the end of a turn.
    next: Option<Request>,
}

pub(super) struct Process {
    pub(super) opened: Opened<Planted<AnyEngine>, Audited>,
    /// With its inbox.
    pub(super) proxy: Option<(Client, Vec<ClientInput>)>,
    server: Arc<ServerInfo>,
    pub(super) booted_at: Duration,
    pub(super) paused: bool,
    /// Whether its clock has ceased to be a guess.
    pub(super) knows_time: bool,
    pub(super) has_met_founders: bool,
    pub(super) inbox: Vec<Input<Audited>>,
    pub(super) next_turn: Duration,
    pub(super) connections: BTreeMap<ConnectionId, Connection>,
    log_jobs: VecDeque<LogJob>,
    snapshot_jobs: VecDeque<SnapshotJob<Audited>>,
    read_jobs: VecDeque<ReadJob>,
    requests: u64,
    pub(super) replies: BTreeMap<RequestId, Reply>,
}

/// What a turn of a process leads to.
#[derive(Default)]
pub(super) struct Turn {
    pub(super) messages: Vec<((usize, Channel), Bytes, Priority)>,
    pub(super) client_bytes: Vec<(ConnectionId, Bytes)>,
    /// The workers that were idle and now have a job.
    pub(super) started: Vec<Worker>,
    pub(super) contacts: Option<Contacts>,
    pub(super) fault: Option<Fault>,
    pub(super) sleep: Duration,
    /// What the steady clock showed as it ceased to be a guess.
    pub(super) first_reading: Option<LogTime>,
}

impl Process {
    pub(super) fn new(
        opened: Opened<Planted<AnyEngine>, Audited>,
        proxy: Option<Client>,
        server: ServerInfo,
        now: Duration,
    ) -> Self {
        let (inbox, connections, log_jobs, snapshot_jobs, read_jobs, replies) = Default::default();
        Self {
            opened,
            proxy: proxy.map(|proxy| (proxy, Vec::new())),
            server: Arc::new(server),
            booted_at: now,
            paused: false,
            knows_time: false,
            has_met_founders: false,
            inbox,
            next_turn: Duration::MAX,
            connections,
            log_jobs,
            snapshot_jobs,
            read_jobs,
            requests: 0,
            replies,
        }
    }

    pub(super) fn accept(&mut self, id: ConnectionId) {
        let session = Session::new(id.0 as u64, self.server.clone());
        self.connections.insert(id, Connection { session, in_flight: VecDeque::new(), next: None });
    }

    pub(super) fn take_turn(&mut self, time: Time, checker: Option<&Mutex<Record>>) -> Turn {
        let (mut turn, replica) = (Turn::default(), &mut self.opened.replica);
        let uptime = time.now - Instant::default();
        for input in self.inbox.drain(..) {
            replica.handle(time, input);
            // A later input may correct it, but peers can have been told of it by then.
            if !self.knows_time && turn.first_reading.is_none() {
                turn.first_reading = replica.clock_state().reading();
            }
        }
        for Connection { session, in_flight, next } in self.connections.values_mut() {
            session.set_time(uptime);
            while let Some(request) = next.take().or_else(|| session.next_request()) {
                self.requests += 1;
                let id = RequestId(self.requests);
                in_flight.push_back(id);
                if let (Request::Command(command), Some(record)) = (&request, checker) {
                    lock(record).time.on_submitted(command);
                }
                match (request, &mut self.proxy) {
                    (Request::Command(it), None) => {
                        replica.handle(time, Input::Command(id, it.into()))
                    }
                    (Request::Query(it), None) => replica.handle(time, Input::Query(id, it.into())),
                    (Request::Command(it), Some((_, inbox))) => {
                        inbox.push(ClientInput::Command(id, it.into()))
                    }
                    (Request::Query(it), Some((_, inbox))) => {
                        inbox.push(ClientInput::Query(id, it.into()))
                    }
                    (other, _) => unreachable!("a session asked for {other:?}"),
                }
            }
        }

        let mut wake_at = replica.poll(time, |output| match output {
            _ if turn.fault.as_ref().is_some_and(|it| !matches!(it, Fault::Removed)) => {}
            Output::Contacts(contacts) => turn.contacts = Some(contacts),
            Output::Saved(..) => unreachable!("no backup is asked for"),
            Output::Send(to, bytes, priority) => {
                turn.messages.push(((to.0 as usize, Channel::Peer), bytes, priority))
            }
            Output::Tell(line, bytes, priority) => {
                turn.messages.push(((line.0 as usize, Channel::ToProxy), bytes, priority))
            }
            Output::Reply(id, reply) => _ = self.replies.insert(id, reply),
            Output::Log(job) => {
                turn.started.extend(self.log_jobs.is_empty().then_some(Worker::Log));
                self.log_jobs.push_back(job);
            }
            Output::Snapshot(job) => {
                turn.started.extend(self.snapshot_jobs.is_empty().then_some(Worker::Snapshots));
                self.snapshot_jobs.push_back(job);
            }
            Output::Read(job) => {
                turn.started.extend(self.read_jobs.is_empty().then_some(Worker::Reader));
                self.read_jobs.push_back(job);
            }
            Output::Stop(fault) => turn.fault = Some(fault),
        });
        if let Some((proxy, inbox)) = &mut self.proxy {
            inbox.drain(..).for_each(|input| proxy.handle(time, input));
            wake_at = wake_at.min(proxy.poll(time, |output| match output {
                ClientOutput::Send(to, bytes, priority) => {
                    turn.messages.push(((to.0 as usize, Channel::FromProxy), bytes, priority))
                }
                ClientOutput::Reply(id, reply) => _ = self.replies.insert(id, reply),
                ClientOutput::Lineup(_) => {}
            }));
        }
        turn.sleep = wake_at - time.now;

        for (&id, Connection { session, in_flight, next }) in &mut self.connections {
            while let Some(reply) = in_flight.front().and_then(|id| self.replies.remove(id)) {
                in_flight.pop_front();
                session.on_reply(reply);
            }
            // It may have held a request back for a reply, or have been woken.
            *next = session.next_request();
            let due = if next.is_some() { Some(uptime) } else { session.alarm() };
            turn.sleep = due.map_or(turn.sleep, |due| turn.sleep.min(due.saturating_sub(uptime)));
            while !session.output().is_empty() {
                turn.client_bytes.push((id, session.output().split().freeze()));
            }
        }
        turn
    }

    /// Runs the worker's oldest job. Returns its completion, and whether more jobs wait.
    pub(super) fn work(&mut self, worker: Worker) -> Option<(Completion<Audited>, bool)> {
        let Opened { log, snapshots, .. } = &mut self.opened;
        Some(match worker {
            Worker::Log => (log.run(self.log_jobs.pop_front()?), !self.log_jobs.is_empty()),
            Worker::Reader => (self.read_jobs.pop_front()?.run(), !self.read_jobs.is_empty()),
            Worker::Snapshots => {
                (snapshots.run(self.snapshot_jobs.pop_front()?), !self.snapshot_jobs.is_empty())
            }
        })
    }

    pub(super) fn bytes_to_write(&self, worker: Worker) -> usize {
        self.log_jobs.front().filter(|_| worker == Worker::Log).map_or(0, LogJob::bytes)
    }

    pub(super) fn has_work(&self) -> bool {
        !self.log_jobs.is_empty() || self.has_snapshot_work()
    }

    pub(super) fn has_snapshot_work(&self) -> bool {
        !(self.snapshot_jobs.is_empty() && self.read_jobs.is_empty())
    }
}
