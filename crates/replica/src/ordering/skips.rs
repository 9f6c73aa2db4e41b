//! Getting past a command on which the state machine panics.
//!
//! The member *halts*: it goes on voting, and applies nothing more. The way out cannot lead through the log, which
//! nobody delivers then. So it takes these steps:
//!
//! 1. The administrator asks each member to skip the command. One that has halted there saves a promise never to
//!    apply it, which holds even if it comes back with a release that would not panic.
//! 2. Heartbeats carry the promises. A member that has seen every member's saves that the command is void.
//! 3. It starts again from its last checkpoint, and its replay leaves the command out.
//!
//! If peers have applied the command, the panic was this member's own. It then starts again once, unasked.

use std::collections::BTreeMap;

use hedgerow_consensus::LogPosition;

use super::log::ReplicatedLog;
use super::services::{Outbox, Services};
use crate::error::Fault;
use crate::interface::{Reply, RequestId};
use crate::protocol::{EntryId, MemberId, Membership, Refusal, Skip, SkipRecord};
use crate::storage::{LogTask, SkipFile, Task};
use crate::work::{Halt, Work};

/// What follows once the record is saved.
enum Sequel {
    Answer(RequestId, LogPosition),
    GoOn,
}

/// This member's halt, and its own and its peers' promises.
pub(crate) struct Skips {
    file: SkipFile,
    saved: SkipRecord,
    saving: Option<Sequel>,
    halt: Option<Halt>,
    /// Each peer's latest.
    heard: BTreeMap<MemberId, Skip>,
}

impl Skips {
    /// Tells execution of the skips that were `saved`, which must come before any batch.
    pub(super) fn recover(file: SkipFile, saved: SkipRecord, outbox: &mut Outbox) -> Self {
        saved.skips.iter().for_each(|&skip| outbox.execute(Work::Skip(skip)));
        Self { file, saved, saving: None, halt: None, heard: BTreeMap::new() }
    }

    pub(super) fn halt(&self) -> Option<&Halt> {
        self.halt.as_ref()
    }

    /// Whether delivery must wait: for good, or until execution knows of a void command.
    pub(super) fn holds_delivery(&self) -> bool {
        self.halt.is_some() || self.saving.is_some()
    }

    pub(super) fn on_halted(&mut self, halt: Halt) {
        let advice = match halt.entry() {
            Some(_) => {
                "if every member has, install a release that does not panic, or see `hedgerow skip`"
            }
            None => "if every member has, install a release that does not panic",
        };
        let (position, reason) = (halt.position(), &halt.reason);
        tracing::error!(
            position,
            reason,
            "this member has stopped applying, and goes on voting; {advice}"
        );
        self.halt = Some(halt);
    }

    /// For heartbeats.
    pub(super) fn latest(&self) -> Option<Skip> {
        self.saved.skips.last().copied()
    }

    pub(super) fn on_heartbeat(&mut self, from: MemberId, skip: Option<Skip>) {
        self.heard.extend(skip.map(|skip| (from, skip)));
    }

    /// The administrator asks for this member's promise.
    pub(super) fn promise(&mut self, id: RequestId, position: LogPosition, outbox: &mut Outbox) {
        let entry =
            self.halt.as_ref().filter(|halt| halt.position() == position).and_then(Halt::entry);
        let reply = match entry {
            None => Reply::Refused(Refusal::NotHalted),
            Some(entry) if self.saved.get(entry).is_some() => Reply::Done(position),
            Some(_) if self.saving.is_some() => Reply::Refused(Refusal::Overtaken),
            Some(entry) => {
                let record = self.saved.with(Skip { entry, is_void: false });
                return self.save(record, Sequel::Answer(id, position), outbox);
            }
        };
        outbox.reply(id, Ok(reply));
    }

    fn save(&mut self, record: SkipRecord, sequel: Sequel, outbox: &mut Outbox) {
        self.saving = Some(sequel);
        outbox.start_job(Task::Log(LogTask::SaveSkips(self.file.clone(), record)));
    }

    pub(super) fn on_saved(&mut self, record: SkipRecord, outbox: &mut Outbox) {
        self.saved = record;
        match self.saving.take().expect("only one record is saved at a time") {
            Sequel::Answer(id, position) => outbox.reply(id, Ok(Reply::Done(position))),
            Sequel::GoOn if self.halt.is_some() => outbox.stop(Fault::MustRestart),
            Sequel::GoOn => self.latest().into_iter().for_each(|it| outbox.execute(Work::Skip(it))),
        }
    }

    /// Takes the next step, if the peers have said enough for one. `known` is the latest membership that this member
    /// believes in, which it has even before it has any state.
    pub(super) fn poll(
        &mut self,
        known: &Membership,
        log: &ReplicatedLog,
        services: &mut Services,
    ) {
        if self.saving.is_some() || (self.halt.is_none() && self.heard.is_empty()) {
            return;
        }
        let record = if let Some(entry) = self.newly_void(known, log, services) {
            tracing::warn!(position = entry.batch.position, "the members leave a command out");
            self.saved.with(Skip { entry, is_void: true })
        } else if let Some(halt) = self.halt.as_ref().filter(|it| self.is_alone(it, log, services))
        {
            SkipRecord { retried: Some(halt.batch), ..self.saved.clone() }
        } else {
            return;
        };
        self.save(record, Sequel::GoOn, &mut services.outbox);
    }

    /// A command that no member will ever apply, and that this one has yet to pass.
    fn newly_void(
        &self,
        known: &Membership,
        log: &ReplicatedLog,
        services: &Services,
    ) -> Option<EntryId> {
        let peers = &services.peers;
        let said = |peer| self.heard.get(&peers.id(peer));
        // A learner that has no state yet will hear that the command is void before it gets any.
        let is_blank = |peer| {
            log.membership().is_learner(peers.id(peer))
                && peers.is_reachable(peer, services.now())
                && peers.progress_of(peer).applied == 0
        };
        let is_member = |&peer: &_| log.membership().members().any(|it| it.id == peers.id(peer));
        let have_all_promised = |entry| {
            let has_promised =
                |peer| said(peer).is_some_and(|it| it.entry == entry) || is_blank(peer);
            self.saved.get(entry).is_some()
                && peers.others().iter().filter(is_member).all(has_promised)
        };
        let is_vouched_for = |entry| {
            let voters =
                peers.others().iter().filter(|&peer| peers.learners_among(peer.into()).is_empty());
            let count =
                voters.filter(|&peer| said(peer) == Some(&Skip { entry, is_void: true })).count();
            count > known.quorums().max_byzantine()
        };
        let mut entries =
            self.latest().into_iter().chain(self.heard.values().copied()).map(|it| it.entry);
        entries.find(|&entry| {
            entry.batch.position > log.execution.applied()
                && self.saved.get(entry).is_none_or(|own| !own.is_void)
                && (have_all_promised(entry) || is_vouched_for(entry))
        })
    }

    /// Whether some honest peer has got past the place, and this member has not tried again yet.
    fn is_alone(&self, halt: &Halt, log: &ReplicatedLog, services: &Services) -> bool {
        let peers = &services.peers;
        let past =
            peers.others().iter().filter(|&it| peers.progress_of(it).applied >= halt.position());
        past.count() > log.quorums().max_byzantine()
            && self.saved.retried != Some(halt.batch)
            && halt.entry().and_then(|entry| self.saved.get(entry)).is_none()
    }
}
