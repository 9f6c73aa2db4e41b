//! The task that gives a replica real time, a real disk and a real network.

use std::collections::HashMap;
use std::time::Duration;

use hedgerow_consensus::{Engine, Instant};
use hedgerow_net::{Event, Mesh, Principal};
use hedgerow_replica::{
    ClientId, Completion, Contacts, Input, KeyHolder, LineId, LogJob, Opened, Output, PeerId,
    Priority, ReadJob, Replica, RequestId, SnapshotJob, Time,
};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use crate::admin::Service;
use crate::admission::{Ticket, Window};
use crate::call::{Call, INPUTS_PER_TURN_MAX, Respond, Saved, Task, WeakCalls};
use crate::clock::Clock;
use crate::cluster::Home;
use crate::workers::Urgency::{Background, Foreground};
use crate::workers::Worker;
use crate::{Error, Request, StateMachine, Status, Timings, chores};

const ADMIN_LINES_MAX: usize = 64;
const RETIREMENT_MAX: Duration = Duration::from_secs(2);

struct Waiter {
    respond: Respond,
    ticket: Option<Ticket>,
    since: Instant,
    is_query: bool,
}

pub(crate) struct Driver<E: Engine, M> {
    home: Home,
    clock: Clock,
    replica: Replica<E, M>,
    mesh: Mesh,
    events: mpsc::Receiver<Event>,
    calls: mpsc::UnboundedReceiver<Call>,
    own_calls: WeakCalls,
    admin_lines: JoinSet<()>,
    chores: JoinSet<()>,
    has_met_founders: bool,
    window: Window,
    completions: mpsc::UnboundedReceiver<Result<Completion<M>, Error>>,
    log: Worker<LogJob>,
    snapshots: Worker<SnapshotJob<M>>,
    reader: Worker<ReadJob>,
    waiters: HashMap<RequestId, Waiter>,
    savers: HashMap<RequestId, oneshot::Sender<Saved>>,
    requests: u64,
    /// Commands, and then queries.
    answered: [Timings; 2],
    stop_by: Option<Instant>,
    outcome: Option<Result<(), Error>>,
}

impl<E: Engine, M: StateMachine> Driver<E, M> {
    pub(crate) fn new(
        home: Home,
        clock: Clock,
        Opened { replica, mut log, mut snapshots }: Opened<E, M>,
        (mesh, events): (Mesh, mpsc::Receiver<Event>),
        (own_calls, calls, window): (WeakCalls, mpsc::UnboundedReceiver<Call>, Window),
    ) -> Result<Self, Error> {
        let (done, completions) = mpsc::unbounded_channel();
        Ok(Self {
            home,
            clock,
            replica,
            mesh,
            events,
            calls,
            own_calls,
            admin_lines: JoinSet::new(),
            chores: JoinSet::new(),
            has_met_founders: false,
            window,
            completions,
            log: Worker::spawn(("log", Foreground), done.clone(), move |job| log.run(job))?,
            snapshots: Worker::spawn(("snapshots", Background), done.clone(), move |job| {
                snapshots.run(job)
            })?,
            reader: Worker::spawn(("reader", Background), done, ReadJob::run)?,
            waiters: HashMap::new(),
            savers: HashMap::new(),
            requests: 0,
            answered: Default::default(),
            stop_by: None,
            outcome: None,
        })
    }

    /// Runs until told to stop or until a fault, then lets go of the port and the directory.
    pub(crate) async fn run(mut self) -> Result<(), Error> {
        let mut timer = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
        let (me, endpoint) = (self.home.me.id, self.mesh.endpoint());
        self.chores.spawn(chores::announce_keys(me, endpoint, self.own_calls.clone()));
        // The first poll says which keys are refused, so it comes before any connection is served.
        self.poll();
        let outcome = loop {
            tokio::select! {
                biased;
                Some(completion) = self.completions.recv() => {
                    self.on_completion(self.clock.read(), completion);
                }
                Some(event) = self.events.recv() => self.on_event(self.clock.read(), event),
                call = self.calls.recv() => match call {
                    Some(call) => self.on_call(self.clock.read(), call),
                    None => break Ok(()),
                },
                () = &mut timer => {}
            }
            self.take_ready_inputs();
            let wake = self.poll();
            self.clock.ring_by(timer.as_mut(), wake);
            self.record_founding();
            if let Some(outcome) = self.outcome.take().or(self.has_retired().then_some(Ok(()))) {
                break outcome;
            }
        };
        drop((self.calls, self.waiters, self.savers));
        self.admin_lines.shutdown().await;
        self.chores.shutdown().await;
        self.mesh.close().await;
        self.log.finish().await;
        self.snapshots.finish().await;
        self.reader.finish().await;
        outcome.map_err(|error| self.home.with_remedy(error))
    }

    fn record_founding(&mut self) {
        if !self.has_met_founders && self.replica.has_met_founders() {
            self.has_met_founders = true;
            let (home, is_founded) = (self.home.clone(), self.replica.status().founded);
            let (disk, calls) = (self.replica.disk_id(), self.own_calls.clone());
            self.chores.spawn(chores::record_founding(home, disk, is_founded, calls));
        }
    }

    /// Everything that is ready goes in before one poll, which is what makes batches grow.
    fn take_ready_inputs(&mut self) {
        let time = self.clock.read();
        while let Ok(completion) = self.completions.try_recv() {
            self.on_completion(time, completion);
        }
        for _ in 0..INPUTS_PER_TURN_MAX {
            let Ok(event) = self.events.try_recv() else { break };
            self.on_event(time, event);
        }
        for _ in 0..INPUTS_PER_TURN_MAX {
            let Ok(call) = self.calls.try_recv() else { break };
            self.on_call(time, call);
        }
    }

    fn on_completion(&mut self, time: Time, completion: Result<Completion<M>, Error>) {
        match completion {
            Ok(completion) => self.replica.handle(time, Input::Completion(completion)),
            Err(error) => self.outcome = Some(Err(error)),
        }
    }

    fn on_event(&mut self, time: Time, event: Event) {
        let input = match event {
            Event::Message(from, bytes) => Input::Message(PeerId(from), bytes),
            Event::LinkUp(peer) => Input::LinkUp(PeerId(peer)),
            Event::LinkDown(peer) => Input::LinkDown(PeerId(peer)),
            Event::Dismissed(by) => Input::Dismissed(PeerId(by)),
            Event::Client { line, client, message } => {
                Input::Client(LineId(line), ClientId(client), message)
            }
            Event::Admin(line) => {
                while self.admin_lines.try_join_next().is_some() {}
                if self.admin_lines.len() < ADMIN_LINES_MAX {
                    let service =
                        Service::new(self.own_calls.clone(), self.home.settings.hash_key());
                    self.admin_lines.spawn(async { _ = service.run(line).await });
                }
                return;
            }
        };
        self.replica.handle(time, input);
    }

    fn on_call(&mut self, time: Time, call: Call) {
        self.requests += 1;
        let id = RequestId(self.requests);
        let input = match call {
            Call::Task(task, respond, ticket) => {
                let is_query = matches!(task, Task::Request(Request::Query(_)));
                self.waiters.insert(id, Waiter { respond, ticket, since: time.now, is_query });
                match task {
                    Task::Request(Request::Command(command)) => Input::Command(id, command.into()),
                    Task::Request(Request::Query(query)) => Input::Query(id, query.into()),
                    Task::Change(change, warrant) => Input::Change(id, change, warrant),
                    Task::Barrier => Input::Barrier(id),
                    Task::KeyUsed(holder, generation) => Input::KeyUsed(id, holder, generation),
                }
            }
            Call::Save(respond, is_attested) => {
                self.savers.insert(id, respond);
                Input::Save(id, is_attested)
            }
            Call::Handovers(respond, epoch) => {
                return respond.send(self.replica.handovers_after(epoch)).unwrap_or(());
            }
            Call::Status(respond) => return respond.send(self.status()).unwrap_or(()),
            Call::Found => Input::Found,
            Call::Stop => {
                self.stop_by.get_or_insert(time.now + RETIREMENT_MAX);
                Input::Retire
            }
        };
        self.replica.handle(time, input);
    }

    fn status(&self) -> Status {
        Status::new(&self.home, self.replica.status(), self.answered.clone())
    }

    fn has_retired(&self) -> bool {
        self.stop_by.is_some_and(|deadline| {
            let is_done = self.waiters.is_empty() && !self.replica.has_lead_to_hand_over();
            is_done || self.clock.read().now >= deadline
        })
    }

    fn poll(&mut self) -> Instant {
        self.window.set_round_time(self.replica.round_time());
        let time = self.clock.read();
        self.replica.poll(time, |output| match output {
            // A member that is removed still knows what became of its requests.
            _ if matches!(&self.outcome, Some(Err(it)) if !matches!(it, Error::Removed)) => {}
            Output::Send(peer, bytes, priority) => {
                _ = self.mesh.send(peer.0, bytes, priority == Priority::Urgent)
            }
            Output::Reply(id, result) => {
                let Waiter { respond, ticket, since, is_query } =
                    self.waiters.remove(&id).expect("each request is answered once");
                self.answered[usize::from(is_query)].add(time.now - since, result.is_err());
                let _ = respond.send(result);
                ticket.into_iter().for_each(|ticket| self.window.on_answered(ticket));
            }
            Output::Tell(line, bytes, priority) => {
                _ = self.mesh.tell(line.0, bytes, priority == Priority::Urgent)
            }
            Output::Saved(id, checkpoint, position, attestation) => {
                if let Some(respond) = self.savers.remove(&id) {
                    let _ = respond.send((checkpoint, position, attestation));
                }
            }
            Output::Contacts(contacts) => follow(contacts, &self.home, &mut self.mesh),
            Output::Log(job) => self.log.submit(job),
            Output::Snapshot(job) => self.snapshots.submit(job),
            Output::Read(job) => self.reader.submit(job),
            Output::Stop(fault) => self.outcome = Some(Err(Error::from_fault(fault))),
        })
    }
}

fn follow(Contacts { peers, refused, key_generations }: Contacts, home: &Home, mesh: &mut Mesh) {
    let principal = |holder| match holder {
        KeyHolder::Administrator => Principal::Administrator,
        KeyHolder::Member(PeerId(id)) => Principal::Member(id),
    };
    mesh.accept_only(
        key_generations.into_iter().map(|(it, oldest)| (principal(it), oldest)).collect(),
    );
    let routes = peers.into_iter().map(|peer| home.settings.route_to(peer));
    mesh.set_peers(routes.collect(), refused.into_iter().map(|id| id.0).collect());
}
