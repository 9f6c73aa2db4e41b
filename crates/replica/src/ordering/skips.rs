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

/// A record to save, and what follows once it is.
struct Save {
    record: SkipRecord,
    sequel: Sequel,
}

/// What follows once a record is saved.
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
    /// The command that the last boot has halted at, if no boot has ever applied it.
    never_applied_at_boot: Option<EntryId>,
    /// The latest skip that each peer has told of.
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
        let mut saved = file.read()?.unwrap_or_default();
        if is_salvaging && saved.skips.iter().any(|skip| !skip.is_void) {
            saved.skips.iter_mut().for_each(|skip| skip.is_void = true);
            saved.is_salvaged = true;
            file.write(&saved)?;
        } else if saved.is_salvaged && !is_salvaging {
            return Err(Fault::Salvaged);
        }
        saved.skips.iter().for_each(|&skip| outbox.execute(Work::Skip(skip)));
        Ok(Self {
            never_applied_at_boot: saved.never_applied,
            file,
            saved,
            saving: None,
            halt: None,
            booted_at: None,
            heard: BTreeMap::new(),
        })
    }

    /// Unless the replay has halted, this boot may apply the command that none before it has, and clients may then
    /// see its effects. So the file must stop saying that first. A salvage serves no client.
    pub(super) fn before_serving(&mut self, is_salvaging: bool) -> Result<(), Fault> {
        let is_still_unapplied =
            self.halt.as_ref().is_some_and(|it| it.entry() == self.never_applied_at_boot);
        if !is_salvaging && !is_still_unapplied && self.saved.never_applied.take().is_some() {
            self.file.write(&self.saved)?;
        }
        Ok(())
    }

    /// This boot's first batch has been delivered, at or before `position`.
    pub(super) fn on_booted(&mut self, position: LogPosition) {
        self.booted_at.get_or_insert(position);
    }

    /// Whether the command at which it has halted may have been applied before: by an earlier boot of this member,
    /// or by a voter that has left with it.
    pub(super) fn may_have_applied(&self, log: &ReplicatedLog) -> bool {
        // A learner answers no client.
        let halt = self.halt.as_ref().filter(|_| !log.membership().is_learner(log.config().me));
        halt.is_some_and(|halt| {
            !self.has_never_applied(halt) || log.membership().since >= halt.position()
        })
    }

    /// Whether no boot of this member has applied the command.
    fn has_never_applied(&self, halt: &Halt) -> bool {
        let is_first_attempt = self.booted_at.is_some_and(|position| position < halt.position());
        is_first_attempt || halt.entry().is_some_and(|it| Some(it) == self.never_applied_at_boot)
    }

    /// Whether a salvage may leave out that command. One that may have been answered must stay, since another release
    /// can apply it: by this member, by the peers that it has seen pass it, or by a voter that has left with it. What
    /// follows a command that nobody applied was never reached.
    fn may_salvage_past(&self, entry: EntryId, epoch_since: LogPosition) -> bool {
        self.never_applied_at_boot.is_some_and(|first| {
            first <= entry
                && self.saved.retried != Some(first.batch)
                && epoch_since < first.batch.position
        })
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

    /// The skip that this member's heartbeats tell of.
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
                return self.save(Save { record, sequel: Sequel::Answer(id, position) }, outbox);
            }
        };
        outbox.reply(id, Ok(reply));
    }

    fn save(&mut self, Save { record, sequel }: Save, outbox: &mut Outbox) {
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
        if self.own_skip().is_some_and(|skip| skip.is_void) {
            return services.outbox.stop(Fault::MustRestart);
        }
        let witnesses = Witnesses { known, log, peers: &services.peers, heard: &self.heard };
        let save = match (self.next_skip(&witnesses), &self.halt) {
            (Some(skip), _) => {
                Some(Save { record: self.saved.with(skip), sequel: Sequel::TellExecution(skip) })
            }
            (None, Some(halt)) if log.config().is_salvaging => {
                self.salvage_past(halt, log.membership().since)
            }
            (None, Some(halt)) => {
                self.mark_unapplied(halt).or_else(|| self.retry(halt, &witnesses))
            }
            (None, None) => None,
        };
        save.into_iter().for_each(|save| self.save(save, &mut services.outbox));
    }

    /// What it has saved of the command at which it has halted.
    fn own_skip(&self) -> Option<Skip> {
        self.saved.get(self.halt.as_ref()?.entry()?)
    }

    fn salvage_past(&self, halt: &Halt, epoch_since: LogPosition) -> Option<Save> {
        let entry = halt.entry().filter(|&it| self.may_salvage_past(it, epoch_since))?;
        tracing::warn!(position = halt.position(), "the salvaged copy will lack this command");
        let record = self.saved.with(Skip { entry, is_void: true });
        Some(Save { record: SkipRecord { is_salvaged: true, ..record }, sequel: Sequel::Restart })
    }

    /// Lets the next boot know that the command has never been applied.
    fn mark_unapplied(&self, halt: &Halt) -> Option<Save> {
        let is_news = self.has_never_applied(halt) && self.saved.never_applied != halt.entry();
        let record =
            is_news.then(|| SkipRecord { never_applied: halt.entry(), ..self.saved.clone() })?;
        Some(Save { record, sequel: Sequel::Nothing })
    }

    /// Starts again, once, if the peers have applied the command.
    fn retry(&self, halt: &Halt, witnesses: &Witnesses<'_>) -> Option<Save> {
        let is_due = self.own_skip().is_none()
            && self.saved.retried != Some(halt.batch)
            && witnesses.have_passed(halt.position());
        let record =
            is_due.then(|| SkipRecord { retried: Some(halt.batch), ..self.saved.clone() })?;
        Some(Save { record, sequel: Sequel::Restart })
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
        let next_batch = EntryId { batch: BatchId { height: 2, ..at(5, 0).batch }, index: 0 };
        let verdicts = |never_applied, retried, epoch_since| {
            let file = SkipFile::within(Arc::new(MemoryDirectory::default()));
            let promised = SkipRecord::default().with(Skip { entry: at(5, 1), is_void: false });
            file.write(&SkipRecord { never_applied, retried, ..promised }).unwrap();
            let skips = Skips::recover(file, true, &mut Outbox::new(GroupId::ROOT)).unwrap();
            [at(4, 2), at(5, 0), at(5, 2), next_batch, at(6, 0)]
                .map(|it| skips.may_salvage_past(it, epoch_since))
        };
        assert_eq!(verdicts(Some(at(5, 1)), None, 4), [false, false, true, true, true]);
        assert_eq!(
            verdicts(None, None, 4),
            [false; 5],
            "a forced promise covers its own command alone"
        );
        assert_eq!(
            verdicts(Some(at(5, 1)), Some(at(5, 1).batch), 4),
            [false; 5],
            "peers have applied it"
        );
        assert_eq!(verdicts(Some(at(5, 1)), None, 5), [false; 5], "a voter may have left with it");
    }

    #[test]
    fn a_boot_that_may_apply_a_command_leaves_no_word_that_it_was_never_applied() {
        let lane = LaneId { member: MemberIndex(0), incarnation: 1 };
        let entry = EntryId { batch: BatchId { position: 5, lane, height: 1 }, index: 0 };
        let halt = Halt { batch: entry.batch, index: Some(0), reason: String::new() };
        let file = SkipFile::within(Arc::new(MemoryDirectory::default()));
        file.write(&SkipRecord { never_applied: Some(entry), ..SkipRecord::default() }).unwrap();
        // Each boot ends by a crash, before it has been polled.
        let believes_it_unapplied = |halts_in_replay: bool| {
            let outbox = &mut Outbox::new(GroupId::ROOT);
            let mut skips = Skips::recover(file.clone(), false, outbox).unwrap();
            skips.halt = halts_in_replay.then(|| halt.clone());
            skips.before_serving(false).unwrap();
            skips.has_never_applied(&halt)
        };
        assert_eq!([true, true, false, true].map(believes_it_unapplied), [true, true, true, false]);
    }

    #[test]
    fn a_member_that_is_salvaged_past_a_mere_promise_never_starts_as_a_member_again() {
        let lane = LaneId { member: MemberIndex(0), incarnation: 1 };
        let entry = EntryId { batch: BatchId { position: 1, lane, height: 1 }, index: 0 };
        let file = SkipFile::within(Arc::new(MemoryDirectory::default()));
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
