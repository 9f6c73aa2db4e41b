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
//! A learner that has no state yet cannot come to the command, and takes the voters' word in both steps.
//!
//! If peers have applied the command, the panic was this member's own. It then starts again once, unasked.

use std::collections::BTreeMap;

use hedgerow_consensus::{LogPosition, MemberIndex};

use super::log::ReplicatedLog;
use super::peers::Peers;
use super::services::{Outbox, Services};
use crate::error::Fault;
use crate::interface::{Reply, RequestId};
use crate::protocol::{EntryId, MemberId, Membership, Refusal, Skip, SkipRecord};
use crate::storage::{LogTask, SkipFile, Task};
use crate::work::{Halt, Work};

/// What follows once the record is saved.
enum Sequel {
    Answer(RequestId, LogPosition),
    TellExecution(Skip),
    Restart,
    Nothing,
}

/// This member's halt, and its own and its peers' promises.
pub(crate) struct Skips {
    file: SkipFile,
    saved: SkipRecord,
    saving: Option<Sequel>,
    halt: Option<Halt>,
    /// No earlier boot has applied anything beyond this position.
    booted_at: Option<LogPosition>,
    /// Each peer's latest.
    heard: BTreeMap<MemberId, Skip>,
}

impl Skips {
    /// Reads the file and tells execution of the skips, which must come before any batch. A member that is being
    /// salvaged waits for nobody's promise.
    pub(super) fn recover(
        file: SkipFile,
        is_salvaging: bool,
        outbox: &mut Outbox,
    ) -> Result<Self, Fault> {
        let mut saved = file.read()?;
        if is_salvaging && saved.skips.iter().any(|skip| !skip.is_void) {
            saved.skips.iter_mut().for_each(|skip| skip.is_void = true);
            saved.is_salvaged = true;
            file.write(&saved)?;
        } else if saved.is_salvaged && !is_salvaging {
            return Err(Fault::Salvaged);
        }
        saved.skips.iter().for_each(|&skip| outbox.execute(Work::Skip(skip)));
        Ok(Self { file, saved, saving: None, halt: None, booted_at: None, heard: BTreeMap::new() })
    }

    /// This boot's first batch has been delivered, at or before `position`.
    pub(super) fn on_booted(&mut self, position: LogPosition) {
        self.booted_at.get_or_insert(position);
    }

    /// Whether the command at which it has halted may have been applied before: by an earlier boot of this member,
    /// or by a voter that has left with it.
    pub(super) fn may_have_applied(&self, log: &ReplicatedLog) -> bool {
        // A learner answers no client.
        self.halt.as_ref().filter(|_| !log.membership().is_learner(log.config().me)).is_some_and(
            |halt| !self.has_never_applied(halt) || log.membership().since >= halt.position(),
        )
    }

    fn has_never_applied(&self, halt: &Halt) -> bool {
        self.is_first_attempt(halt) || self.saved.never_applied == halt.entry()
    }

    /// Whether a salvage may leave out that command. One that this member may have answered must stay, since another
    /// release can apply it. What follows a command that it never applied was never reached.
    fn may_salvage_past(&self, entry: EntryId) -> bool {
        self.saved.never_applied.is_some_and(|first| {
            first.batch.position < entry.batch.position
                || first.batch == entry.batch && first.index <= entry.index
        })
    }

    fn is_first_attempt(&self, halt: &Halt) -> bool {
        self.booted_at.is_some_and(|position| position < halt.position())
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
            Sequel::TellExecution(skip) => outbox.execute(Work::Skip(skip)),
            Sequel::Restart => outbox.stop(Fault::MustRestart),
            Sequel::Nothing => {}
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
        if self.saving.is_some() {
            return;
        }
        // A salvaged member answers no client again, and needs the mark for any later panic.
        let is_passed = |entry: EntryId| entry.batch.position <= log.execution.applied();
        if !self.saved.is_salvaged && self.saved.never_applied.is_some_and(is_passed) {
            let record = SkipRecord { never_applied: None, ..self.saved.clone() };
            return self.save(record, Sequel::Nothing, &mut services.outbox);
        }
        let own_skip = self.halt.as_ref().and_then(|halt| self.saved.get(halt.entry()?));
        if own_skip.is_some_and(|skip| skip.is_void) {
            return services.outbox.stop(Fault::MustRestart);
        }
        let witnesses = Witnesses { known, log, peers: &services.peers, heard: &self.heard };
        let (record, sequel) = match (self.next_skip(&witnesses), &self.halt) {
            (Some(skip), _) => (self.saved.with(skip), Sequel::TellExecution(skip)),
            (None, Some(halt)) if log.config().is_salvaging => {
                let Some(entry) = halt.entry().filter(|&it| self.may_salvage_past(it)) else {
                    return;
                };
                tracing::warn!(
                    position = halt.position(),
                    "the salvaged copy will lack this command"
                );
                let record = self.saved.with(Skip { entry, is_void: true });
                (SkipRecord { is_salvaged: true, ..record }, Sequel::Restart)
            }
            (None, Some(halt))
                if self.is_first_attempt(halt) && self.saved.never_applied != halt.entry() =>
            {
                (SkipRecord { never_applied: halt.entry(), ..self.saved.clone() }, Sequel::Nothing)
            }
            (None, Some(halt))
                if own_skip.is_none()
                    && self.saved.retried != Some(halt.batch)
                    && witnesses.have_passed(halt.position()) =>
            {
                // It will apply the command after all, if it can.
                (
                    SkipRecord {
                        retried: Some(halt.batch),
                        never_applied: None,
                        ..self.saved.clone()
                    },
                    Sequel::Restart,
                )
            }
            (None, _) => return,
        };
        self.save(record, sequel, &mut services.outbox);
    }

    /// What this member can now save of a command that it has yet to pass.
    fn next_skip(&self, witnesses: &Witnesses<'_>) -> Option<Skip> {
        let log = witnesses.log;
        let is_blank = log.delivered() == 0 && !log.delivery.is_amid_cut() && log.epoch.number == 0;
        let entries =
            self.latest().into_iter().chain(self.heard.values().copied()).map(|it| it.entry);
        entries.filter(|entry| entry.batch.position > log.execution.applied()).find_map(|entry| {
            let void = Skip { entry, is_void: true };
            match self.saved.get(entry) {
                Some(own) if own.is_void => None,
                _ if witnesses.vouch_for(|said| said == void) => Some(void),
                Some(_) => (!is_blank && witnesses.have_all_promised(entry)).then_some(void),
                None => (is_blank && witnesses.vouch_for(|said| said.entry == entry))
                    .then_some(Skip { entry, is_void: false }),
            }
        })
    }
}

/// What the peers have said.
struct Witnesses<'a> {
    known: &'a Membership,
    log: &'a ReplicatedLog,
    peers: &'a Peers,
    heard: &'a BTreeMap<MemberId, Skip>,
}

impl Witnesses<'_> {
    /// Whether more voters than may lie are such that `holds`. Nothing bounds the lies of learners.
    fn has_honest_voter(&self, holds: impl Fn(MemberIndex) -> bool) -> bool {
        let is_voter =
            |&peer: &_| self.known.voters.iter().any(|it| it.contact.id == self.peers.id(peer));
        let voters = self.peers.others().iter().filter(is_voter);
        voters.filter(|&peer| holds(peer)).count() > self.known.quorums().max_byzantine()
    }

    fn vouch_for(&self, is_it: impl Fn(Skip) -> bool) -> bool {
        self.has_honest_voter(|peer| {
            self.heard.get(&self.peers.id(peer)).is_some_and(|&it| is_it(it))
        })
    }

    fn have_passed(&self, position: LogPosition) -> bool {
        self.has_honest_voter(|peer| self.peers.progress_of(peer).applied >= position)
    }

    fn have_all_promised(&self, entry: EntryId) -> bool {
        let mut others = self.log.membership().members().filter(|it| it.id != self.log.config().me);
        others.all(|member| self.heard.get(&member.id).is_some_and(|said| said.entry == entry))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use hedgerow_consensus::LaneId;
    use hedgerow_disk::MemoryDirectory;

    use super::*;
    use crate::protocol::{BatchId, GroupId};

    #[test]
    fn a_salvage_leaves_out_only_what_is_at_or_after_a_command_that_was_never_applied() {
        let lane = LaneId { member: MemberIndex(0), incarnation: 1 };
        let at = |position, index| EntryId { batch: BatchId { position, lane, height: 1 }, index };
        let verdicts = |never_applied| {
            let file = SkipFile(Arc::new(MemoryDirectory::default()));
            let promised = SkipRecord::default().with(Skip { entry: at(5, 1), is_void: false });
            file.write(&SkipRecord { never_applied, ..promised }).unwrap();
            let skips = Skips::recover(file, true, &mut Outbox::new(GroupId::ROOT)).unwrap();
            [at(4, 2), at(5, 0), at(5, 2), at(6, 0)].map(|entry| skips.may_salvage_past(entry))
        };
        assert_eq!(verdicts(Some(at(5, 1))), [false, false, true, true]);
        assert_eq!(verdicts(None), [false; 4], "a forced promise covers its own command alone");
    }

    #[test]
    fn a_member_that_is_salvaged_past_a_mere_promise_never_starts_as_a_member_again() {
        let lane = LaneId { member: MemberIndex(0), incarnation: 1 };
        let entry = EntryId { batch: BatchId { position: 1, lane, height: 1 }, index: 0 };
        let file = SkipFile(Arc::new(MemoryDirectory::default()));
        file.write(&SkipRecord::default().with(Skip { entry, is_void: false })).unwrap();
        let is_void_at_start = |is_salvaging| {
            let outbox = &mut Outbox::new(GroupId::ROOT);
            Skips::recover(file.clone(), is_salvaging, outbox).ok()?;
            Some(matches!(outbox.take_work(), Some(Work::Skip(Skip { is_void: true, .. }))))
        };
        assert_eq!(
            [false, true, false, true].map(is_void_at_start),
            [Some(false), Some(true), None, Some(true)]
        );
    }
}
