//! The task that gives a replica real time, a real disk and a real network.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use hedgerow_consensus::{Engine, Instant, MemberId};
use hedgerow_net::{Event, Mesh};
use hedgerow_replica::{
    Completion, Input, LogJob, LogTime, Opened, Output, Priority, Replica, RequestId, SnapshotJob,
    Time, UploadJob,
};
use tokio::sync::{mpsc, oneshot};

use crate::admission::{Ticket, Window};
use crate::cluster::Settings;
use crate::status::STATUS_CALL;
use crate::workers::Urgency::{Background, Foreground};
use crate::workers::Worker;
use crate::{Error, Request, RequestError, StateMachine, Status};

/// The most inputs of one kind between two polls, so that none starves the others.
const INPUTS_PER_TURN_MAX: usize = 1024;

/// What a [`Node`](crate::Node) asks of its driver.
pub(crate) enum Call {
    Request(Request, Waiter),
    Status(oneshot::Sender<Status>),
    Stop,
}

pub(crate) struct Waiter {
    pub(crate) respond: oneshot::Sender<Result<Vec<u8>, RequestError>>,
    pub(crate) ticket: Ticket,
}

#[derive(Clone, Copy)]
pub(crate) struct Clock(tokio::time::Instant);

impl Clock {
    pub(crate) fn start() -> Self {
        Self(tokio::time::Instant::now())
    }

    pub(crate) fn read(self) -> Time {
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let wall = LogTime::from_micros(wall.as_micros() as u64);
        Time { now: Instant::default() + self.0.elapsed(), wall }
    }

    fn at(self, instant: Instant) -> tokio::time::Instant {
        self.0 + Duration::from_micros(instant.0)
    }
}

pub(crate) struct Driver<E: Engine, M> {
    settings: Settings,
    clock: Clock,
    replica: Replica<E, M>,
    mesh: Mesh,
    events: mpsc::Receiver<Event>,
    calls: mpsc::UnboundedReceiver<Call>,
    window: Window,
    completions: mpsc::UnboundedReceiver<Result<Completion<M>, Error>>,
    log: Worker<LogJob>,
    snapshots: Worker<SnapshotJob<M>>,
    uploads: Worker<UploadJob>,
    waiters: HashMap<RequestId, Waiter>,
    requests: u64,
    outcome: Option<Result<(), Error>>,
}

impl<E: Engine, M: StateMachine> Driver<E, M> {
    pub(crate) fn new(
        settings: Settings,
        clock: Clock,
        Opened { replica, mut log, mut snapshots }: Opened<E, M>,
        (mesh, events): (Mesh, mpsc::Receiver<Event>),
        (calls, window): (mpsc::UnboundedReceiver<Call>, Window),
    ) -> Result<Self, Error> {
        let (done, completions) = mpsc::unbounded_channel();
        Ok(Self {
            settings,
            clock,
            replica,
            mesh,
            events,
            calls,
            window,
            completions,
            log: Worker::spawn(("log", Foreground), done.clone(), move |job| log.run(job))?,
            snapshots: Worker::spawn(("snapshots", Background), done.clone(), move |job| {
                snapshots.run(job)
            })?,
            uploads: Worker::spawn(("uploads", Background), done, UploadJob::run)?,
            waiters: HashMap::new(),
            requests: 0,
            outcome: None,
        })
    }

    /// Runs until told to stop or until a fault, then lets go of the port and the directory.
    pub(crate) async fn run(mut self) -> Result<(), Error> {
        let mut timer = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
        let outcome = loop {
            tokio::select! {
                biased;
                Some(completion) = self.completions.recv() => {
                    self.on_completion(self.clock.read(), completion);
                }
                Some(event) = self.events.recv() => self.on_event(self.clock.read(), event),
                call = self.calls.recv() => {
                    self.on_call(self.clock.read(), call.unwrap_or(Call::Stop));
                }
                () = &mut timer => {}
            }
            self.take_ready_inputs();
            let wake = self.clock.at(self.poll());
            // Moving a timer costs more than the odd poll that finds nothing to do.
            if timer.is_elapsed() || wake < timer.deadline() {
                timer.as_mut().reset(wake);
            }
            if let Some(outcome) = self.outcome.take() {
                break outcome;
            }
        };
        drop((self.calls, self.waiters));
        self.mesh.close().await;
        self.log.finish().await;
        self.snapshots.finish().await;
        self.uploads.finish().await;
        outcome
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
        let member = |index| MemberId(index as u8);
        let input = match event {
            Event::Message(from, bytes) => Input::Message(member(from), bytes),
            Event::LinkUp(peer) => Input::LinkUp(member(peer)),
            Event::LinkDown(peer) => Input::LinkDown(member(peer)),
            Event::AdminCall(request, respond) => {
                if request == STATUS_CALL {
                    let status =
                        serde_json::to_vec(&self.status()).expect("a status is plain data");
                    let _ = respond.send(status.into());
                }
                return;
            }
        };
        self.replica.handle(time, input);
    }

    fn on_call(&mut self, time: Time, call: Call) {
        match call {
            Call::Request(request, waiter) => {
                self.requests += 1;
                let id = RequestId(self.requests);
                self.waiters.insert(id, waiter);
                let input = match request {
                    Request::Command(command) => Input::Command(id, command.into()),
                    Request::Query(query) => Input::Query(id, query.into()),
                };
                self.replica.handle(time, input);
            }
            Call::Status(respond) => _ = respond.send(self.status()),
            Call::Stop => _ = self.outcome.get_or_insert(Ok(())),
        }
    }

    fn status(&self) -> Status {
        Status::new(&self.settings, self.replica.status())
    }

    fn poll(&mut self) -> Instant {
        self.window.set_round_time(self.replica.round_time());
        self.replica.poll(self.clock.read(), |output| match output {
            _ if matches!(self.outcome, Some(Err(_))) => {}
            Output::Send(peer, bytes, Priority::Urgent) => {
                _ = self.mesh.send_urgent(peer.index(), &bytes)
            }
            Output::Send(peer, bytes, Priority::Bulk) => {
                _ = self.mesh.send_bulk(peer.index(), bytes)
            }
            Output::Reply(id, result) => {
                let waiter = self.waiters.remove(&id).expect("each request is answered once");
                let _ = waiter.respond.send(result);
                self.window.on_answered(waiter.ticket);
            }
            Output::Log(job) => self.log.submit(job),
            Output::Snapshot(job) => self.snapshots.submit(job),
            Output::Upload(job) => self.uploads.submit(job),
            Output::Stop(fault) => self.outcome = Some(Err(Error::from_fault(fault))),
        })
    }
}
