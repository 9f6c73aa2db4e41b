//! The task that gives a client of a HotStuff cluster real time and a real network.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hedgerow_consensus::Instant;
use hedgerow_net::{Event, Mesh};
use hedgerow_replica::{Client, ClientInput, ClientOutput, PeerId, Priority, RequestId, Time};
use tokio::sync::mpsc;

use crate::admission::{Ticket, Window};
use crate::call::{Call, INPUTS_PER_TURN_MAX, Respond, Task};
use crate::clock::Clock;
use crate::cluster::ClientHome;
use crate::{Error, Request};

pub(crate) struct Proxy {
    home: ClientHome,
    clock: Clock,
    client: Client,
    mesh: Mesh,
    events: mpsc::Receiver<Event>,
    calls: mpsc::UnboundedReceiver<Call>,
    window: Window,
    waiters: HashMap<RequestId, (Respond, Option<Ticket>)>,
    requests: u64,
    /// The latest epoch that has gone to disk. The writes may start out of order.
    recorded: Arc<Mutex<u32>>,
}

impl Proxy {
    pub(crate) fn new(
        home: ClientHome,
        calls: mpsc::UnboundedReceiver<Call>,
        window: Window,
    ) -> Result<Self, Error> {
        let ((mesh, events), clock) = (Mesh::dial_only(home.endpoint()?), Clock::start());
        let client = Client::new(home.signer.clone(), home.lineup(), clock.read(), rand::random());
        let (waiters, requests, recorded) = Default::default();
        Ok(Self { home, clock, client, mesh, events, calls, window, waiters, requests, recorded })
    }

    /// Runs until every handle is dropped.
    pub(crate) async fn run(mut self) {
        let mut timer = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
        loop {
            tokio::select! {
                biased;
                Some(event) = self.events.recv() => self.on_event(self.clock.read(), event),
                call = self.calls.recv() => match call {
                    Some(call) => self.on_call(self.clock.read(), call),
                    None => return,
                },
                () = &mut timer => {}
            }
            let time = self.clock.read();
            for _ in 0..INPUTS_PER_TURN_MAX {
                let (event, call) = (self.events.try_recv().ok(), self.calls.try_recv().ok());
                if event.is_none() && call.is_none() {
                    break;
                }
                event.into_iter().for_each(|event| self.on_event(time, event));
                call.into_iter().for_each(|call| self.on_call(time, call));
            }
            let wake = self.poll();
            self.clock.ring_by(timer.as_mut(), wake);
        }
    }

    fn on_event(&mut self, time: Time, event: Event) {
        let input = match event {
            Event::Message(from, bytes) => ClientInput::Message(PeerId(from), bytes),
            Event::LinkUp(member) => ClientInput::LinkUp(PeerId(member)),
            Event::LinkDown(member) => ClientInput::LinkDown(PeerId(member)),
            Event::Dismissed(_) | Event::Admin(_) | Event::Client { .. } => return,
        };
        self.client.handle(time, input);
    }

    fn on_call(&mut self, time: Time, call: Call) {
        let Call::Task(task, respond, ticket) = call else {
            unreachable!("only a node takes that")
        };
        self.requests += 1;
        let id = RequestId(self.requests);
        self.waiters.insert(id, (respond, ticket));
        let input = match task {
            Task::Request(Request::Command(command)) => ClientInput::Command(id, command.into()),
            Task::Request(Request::Query(query)) => ClientInput::Query(id, query.into()),
            Task::Barrier => ClientInput::Barrier(id),
            Task::Change(..) | Task::KeyUsed(..) => unreachable!("only a node takes that"),
        };
        self.client.handle(time, input);
    }

    fn poll(&mut self) -> Instant {
        self.window.set_round_time(self.client.round_time());
        self.client.poll(self.clock.read(), |output| match output {
            ClientOutput::Send(to, bytes, priority) => {
                _ = self.mesh.send(to.0, bytes, priority == Priority::Urgent)
            }
            ClientOutput::Reply(id, result) => {
                let (respond, ticket) = self.waiters.remove(&id).expect("each is answered once");
                let _ = respond.send(result);
                ticket.into_iter().for_each(|ticket| self.window.on_answered(ticket));
            }
            ClientOutput::Lineup(lineup) => {
                let routes = lineup.voters.iter().map(|it| self.home.settings.route_to(it.clone()));
                self.mesh.set_peers(routes.collect(), Vec::new());
                if lineup.epoch > self.home.lineup().epoch {
                    // Members that it knew may all be gone by its next start.
                    let mut home = self.home.clone();
                    let recorded = self.recorded.clone();
                    tokio::task::spawn_blocking(move || {
                        let mut recorded = recorded.lock().expect("recording does not panic");
                        if lineup.epoch > *recorded {
                            *recorded = lineup.epoch;
                            if let Err(error) = home.record(&lineup) {
                                tracing::warn!(%error, "cannot note that the members have changed");
                            }
                        }
                    });
                }
            }
        })
    }
}
