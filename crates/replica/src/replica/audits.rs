//! Calling for audits, taking part in them, and where members may lie, attesting their checkpoints.

use std::time::Duration;

use hedgerow_consensus::{Engine, MemberSet};

use super::Replica;
use crate::audit::{Digested, Finding, Rest};
use crate::charter::Bar;
use crate::control::Control;
use crate::peers::Weather;
use crate::snapshot::{Kind, SnapshotTask};
use crate::storage::ReadTask;
use crate::{Output, RequestId, StateMachine};

/// After this long and this many rounds at one position, members take it that all are there.
const REST: Duration = Duration::from_millis(200);
const REST_ROUNDS: u32 = 8;

/// An attested checkpoint is let go once the history behind it weighs this many lane windows.
const RETAINED_WINDOWS_MAX: u64 = 16;

/// But not for the blocks and proofs that the audit itself brings after it, however small the window.
const RETAINED_BYTES_MIN: u64 = 64 << 10;

impl<E: Engine, M: StateMachine> Replica<E, M> {
    /// Once for each heartbeat.
    pub(super) fn audit(&mut self, weather: &Weather) {
        let (seat, now) = (self.epoch.seat, self.time.now);
        let reports = |peers: MemberSet| peers.iter().map(|peer| self.peers.audit_report(peer));
        let findings = Vec::from_iter(reports(seat.others()).filter_map(|it| it.latest));
        let movers = self.applier.agenda().audit_movers();
        let is_calm = weather.has_quorum
            && self.readiness.is_caught_up()
            && !movers.contains(seat.me())
            && reports(weather.reachable).filter(|it| it.is_running).count() <= seat.liars();
        if let Err(position) = self.auditor.judge(seat, &findings, now) {
            return self.bar(Bar::Diverged(position));
        }
        self.attest(weather);
        let is_asked = self.is_copy_wanted() || !movers.is_empty();
        let commands = self.applier.commands();
        if self.is_due_at_rest(&findings, weather) {
            self.join_audit();
        } else if is_calm
            && ((self.checkpoints.is_idle() && self.auditor.take_turn(commands, now))
                || (is_asked && self.auditor.take_extra_turn(now)))
        {
            self.submit(RequestId::OWN, &Control::Audit(self.applier.position()));
        }
    }

    fn is_copy_wanted(&self) -> bool {
        self.guard.as_ref().is_some_and(|guard| {
            !guard.savers.is_empty() || guard.exhibitor.is_wanted(self.epoch.number, self.time.now)
        })
    }

    /// The log may be stalled for want of the very member that needs a copy. The others then come to
    /// rest at one position, and need no command to name it.
    fn is_due_at_rest(&mut self, findings: &[Finding], weather: &Weather) -> bool {
        let (is_wanted, position, now) =
            (self.is_copy_wanted(), self.applier.position(), self.time.now);
        let Some(guard) = &mut self.guard else { return false };
        if guard.resting.0 != position || !self.applier.is_between_cuts() {
            guard.resting = (position, now);
        }
        let is_done = self.auditor.report().latest.is_some_and(|own| own.position == position);
        let is_due = match is_wanted {
            true => guard.exhibitor.pinned_at() != Some(position),
            false => !is_done && findings.iter().any(|it| it.position == position),
        };
        is_due
            && self.epoch.seat.is_voter()
            && now - guard.resting.1 >= REST + REST_ROUNDS * weather.round_time
            && self.checkpoints.is_idle()
            && self.auditor.has_breath(now)
    }

    /// A member that is busy sits the audit out, since waiting would stall all members at once. Where
    /// a peer may need its signature, applying does wait for the checkpoint under way.
    pub(super) fn join_audit(&mut self) {
        self.auditor.hold_back(self.time.now);
        self.is_audit_waiting = false;
        if self.checkpoints.is_idle() && self.auditor.is_idle() {
            self.freeze(Kind::Relieving);
            self.checkpoints.stagger(self.epoch.seat);
            let (position, now) = (self.applier.position(), self.time.now);
            let rest = match &mut self.guard {
                Some(guard) => {
                    guard.exhibitor.on_audit(position, self.applier.bytes(), now);
                    Rest::WholeNote
                }
                None => Rest::Digest(self.applier.machine_at_hand().digest()),
            };
            self.auditor.begin((self.epoch.number, rest), self.applier.commands(), now);
        } else if self.auditor.is_idle() && !self.full_disk.is_full() {
            self.is_audit_waiting = self.guard.is_some();
        }
    }

    pub(super) fn on_digested(&mut self, digested: Digested) {
        match digested {
            Digested::Partly(digester) => self.start_reading(ReadTask::Audit(digester)),
            Digested::Wholly(checkpoint, finding) => {
                let signature = self.guard.as_mut().map(|guard| {
                    guard.exhibitor.on_finding(checkpoint, finding);
                    guard.signer.sign(&finding.statement())
                });
                if signature.is_some() {
                    self.heartbeat_at = self.time.now;
                }
                self.auditor.on_finding(finding, signature, self.time.now);
            }
        }
    }

    fn attest(&mut self, weather: &Weather) {
        let Some(guard) = &mut self.guard else { return };
        let (seat, own) = (self.epoch.seat, self.auditor.report());
        let report = |voter| if voter == seat.me() { own } else { self.peers.audit_report(voter) };
        let signed =
            |voter| Some((voter, report(voter).latest?, report(voter).signature.as_ref()?));
        let forgers = guard
            .exhibitor
            .gather(seat.all().iter().filter_map(signed), (self.epoch.number, &guard.lineage));

        if let Some((checkpoint, attestation)) = guard.exhibitor.exhibit(self.epoch.number) {
            let position = attestation.finding.position;
            let served = guard.savers.extract_if(.., |(_, wanted)| *wanted <= position);
            let saved = |(id, _)| {
                Output::Saved(id, checkpoint.clone(), position, Some(attestation.clone()))
            };
            self.outputs.extend(served.map(saved));
        }
        let lacks =
            |peer| Some(self.peers.progress_of(peer).recoverable) < guard.exhibitor.pinned_at();
        let is_needed = !self.auditor.is_idle() || weather.reachable.iter().any(lacks);
        let bytes_max = RETAINED_WINDOWS_MAX * self.config.limits.lane_window_bytes as u64;
        let bytes = (self.applier.bytes(), bytes_max.max(RETAINED_BYTES_MIN));
        if let Some(released) = guard.exhibitor.release(is_needed, bytes, self.time.now) {
            self.start_job(SnapshotTask::Release(Box::new(released)));
        }
        forgers.iter().for_each(|forger| self.reject(self.peers.id(forger), None));
    }
}
