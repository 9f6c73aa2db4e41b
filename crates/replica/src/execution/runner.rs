//! Running batches and queries on the state machine.

use bytes::Bytes;
use hedgerow_machine::{Context, Environment, StateMachine};
use hedgerow_store::Checkpoint;

use super::replies::Replies;
use crate::protocol::{BUNDLE_REPLY_BYTES_MAX, packing};
use crate::work::{
    ClearedReads, CommittedBatch, Entry, MachineState, Read, Report, UnansweredReads,
};

/// Says, after each command or query, whether the turn has taken so long that the rest must wait for the next.
pub(crate) type Interrupt<'a> = &'a mut dyn FnMut() -> bool;

/// A batch that has begun.
pub(super) struct BatchInProgress {
    context: Context,
    entries: std::vec::IntoIter<Entry>,
}

impl BatchInProgress {
    pub(super) fn begin(
        machine: &mut dyn StateMachine,
        batch: CommittedBatch,
        environment: Environment,
    ) -> Self {
        machine.advance(batch.time);
        let context = Context::new(batch.time, batch.seed).within(environment);
        Self { context, entries: batch.entries.into_iter() }
    }

    /// Runs entries, and adds a report for each bundle. Returns whether it has come to the end.
    pub(super) fn apply(
        &mut self,
        machine: &mut dyn StateMachine,
        latest: &Checkpoint,
        replies: &mut Replies,
        reports: &mut Vec<Report>,
        interrupt: Interrupt<'_>,
    ) -> bool {
        let context = &mut self.context;
        while let Some(entry) = self.entries.next() {
            match entry {
                Entry::Command { command, caller } => {
                    context.set_wants_reply(caller.is_some());
                    let response = machine.begin_command(&command, context);
                    if let Some(id) = caller {
                        replies.respond(id, response, latest);
                    }
                }
                Entry::Bundle { requests, id } => {
                    context.set_wants_reply(true);
                    let packed = run_bundle(machine, &requests, context);
                    replies.count(packed.len());
                    reports.push(Report::BundleDone { id, replies: packed });
                }
            }
            if self.entries.len() > 0 && interrupt() {
                return false;
            }
        }
        true
    }
}

fn run_bundle(machine: &mut dyn StateMachine, requests: &[u8], context: &mut Context) -> Bytes {
    let mut replies = Vec::new();
    for (is_query, request) in packing::items(requests) {
        let reply = match is_query {
            true => machine.query(request, context.now()),
            false => machine.apply(request, context),
        };
        let fits = replies.len() + reply.len() <= BUNDLE_REPLY_BYTES_MAX;
        packing::push(&mut replies, !fits, if fits { &reply } else { &[] });
    }
    replies.into()
}

/// Answers reads in order, up to the first whose answer would change if log time caught up.
pub(super) fn answer(
    machine: &dyn StateMachine,
    ClearedReads { mut reads, log_time, now }: ClearedReads,
    latest: &Checkpoint,
    replies: &mut Replies,
    interrupt: Interrupt<'_>,
) -> UnansweredReads {
    let is_anything_due = now > log_time && machine.next_deadline().is_some_and(|due| due <= now);
    let is_ready = |read: &mut Read| !is_anything_due || !machine.is_overdue(&read.query, now);
    while let Some(read) = reads.pop_front_if(is_ready) {
        replies.respond(read.id, machine.begin_query(&read.query, now), latest);
        if replies.is_full() || (!reads.is_empty() && interrupt()) {
            return UnansweredReads { reads, needs_tick: false };
        }
    }
    UnansweredReads { needs_tick: !reads.is_empty(), reads }
}

pub(super) fn state_of(machine: &mut dyn StateMachine) -> MachineState {
    MachineState {
        unsaved_bytes: machine.tables().iter().map(|(_, table)| table.unsaved_bytes()).sum(),
        next_deadline: machine.next_deadline(),
    }
}
