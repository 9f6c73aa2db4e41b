//! Running batches and queries on the state machine.

use bytes::Bytes;
use hedgerow_machine::{Context, Environment, StateMachine};
use hedgerow_store::Checkpoint;

use super::replies::Replies;
use crate::protocol::{BUNDLE_REPLY_BYTES_MAX, packing};
use crate::work::{
    ClearedReads, CommittedBatch, Entry, MachineState, Read, Report, UnansweredReads,
};

/// Runs a batch, and adds a report for each of its bundles.
pub(super) fn apply(
    machine: &mut dyn StateMachine,
    batch: CommittedBatch,
    environment: Environment,
    latest: &Checkpoint,
    replies: &mut Replies,
    reports: &mut Vec<Report>,
) {
    let context = &mut Context::new(batch.time, batch.seed).within(environment);
    machine.advance(batch.time);
    for entry in batch.entries {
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
) -> UnansweredReads {
    let is_anything_due = now > log_time && machine.next_deadline().is_some_and(|due| due <= now);
    let is_ready = |read: &mut Read| !is_anything_due || !machine.is_overdue(&read.query, now);
    while let Some(read) = reads.pop_front_if(is_ready) {
        replies.respond(read.id, machine.begin_query(&read.query, now), latest);
        if replies.is_full() {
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
