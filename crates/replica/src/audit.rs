//! Members compare digests of their state.
//!
//! A command in the log names the moment. Each member that is not busy then saves a checkpoint,
//! reads all of it in the background, which also finds rot, and puts the digest in its heartbeats.
//! A member asks for an audit soon after it restarts, and then whenever its last has grown old.

use std::io;
use std::time::Duration;

use hedgerow_consensus::{Digest, Instant, Position, Seat, Signature, Statement, Topic, digest_of};
use hedgerow_disk::DiskError;
use hedgerow_store::{Checkpoint, Error};
use serde::{Deserialize, Serialize};

/// After a restart, and at first after an audit that too few took part in.
const PAUSE: Duration = Duration::from_secs(3);
const PAUSE_MAX: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Finding {
    pub(crate) epoch: u32,
    pub(crate) position: Position,
    /// About the size of a copy.
    pub(crate) bytes: u64,
    pub(crate) digest: Digest,
}

impl Finding {
    pub(crate) fn copy_bytes_max(&self) -> u64 {
        self.bytes.saturating_mul(2).saturating_add(64 << 10)
    }

    pub(crate) fn statement(&self) -> Statement {
        let Self { epoch, position, bytes, digest } = *self;
        Statement { epoch, topic: Topic::Checkpoint, slot: (position, bytes), digest }
    }
}

/// What stands for the state that is not in tables.
pub(crate) enum Rest {
    /// The machine's own.
    Digest(Vec<u8>),
    /// Nothing that a copy holds may be left out of what is signed.
    WholeNote,
}

/// The part of a heartbeat that is about audits.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct AuditReport {
    pub(crate) latest: Option<Finding>,
    pub(crate) signature: Option<Signature>,
    pub(crate) is_running: bool,
}

/// A digest under way.
pub(crate) struct Digester {
    checkpoint: Checkpoint,
    moment: (u32, Position),
    rest: Option<Rest>,
    hasher: blake3::Hasher,
    table: usize,
    next_hash: u64,
}

pub(crate) enum Digested {
    Partly(Box<Digester>),
    Wholly(Checkpoint, Finding),
}

impl Digester {
    pub(crate) fn new(checkpoint: Checkpoint, moment: (u32, Position), rest: Rest) -> Box<Self> {
        let (hasher, rest) = (blake3::Hasher::new(), Some(rest));
        Box::new(Self { checkpoint, moment, rest, hasher, table: 0, next_hash: 0 })
    }

    /// Whether `copy` is the checkpoint that was `found`. It reads all of it.
    pub(crate) fn confirms(copy: Checkpoint, found: Finding) -> Result<bool, Error> {
        let digester = Self::new(copy, (found.epoch, found.position), Rest::WholeNote);
        Ok(matches!(digester.run(usize::MAX)?, Digested::Wholly(_, it) if it == found))
    }

    fn add(&mut self, parts: [&[u8]; 3]) {
        for part in parts {
            self.hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
    }

    /// Reads about `bytes` more. Unless the digest is signed, a table that is empty counts as missing.
    pub(crate) fn run(mut self: Box<Self>, mut bytes: usize) -> Result<Digested, Error> {
        let checkpoint = self.checkpoint.clone();
        match self.rest.take() {
            Some(Rest::Digest(digest)) => self.add([b"", b"", &digest]),
            Some(Rest::WholeNote) => {
                let unreadable =
                    |cause| DiskError::io("read the note of", checkpoint.path(), cause);
                self.hasher.update(&digest_of(&Vec::from_iter(checkpoint.tables())));
                self.hasher.update(&checkpoint.note_bytes().to_le_bytes());
                io::copy(&mut checkpoint.note(), &mut self.hasher)
                    .map_err(|cause| checkpoint.damage().unwrap_or_else(|| unreadable(cause)))?;
            }
            None => {}
        }
        while let Some((name, _)) = checkpoint.tables().nth(self.table) {
            let table = checkpoint.table(name);
            for pair in table.scan(self.next_hash..=u64::MAX) {
                let (key, value) = pair?;
                let last_hash = std::mem::replace(&mut self.next_hash, table.hash(key));
                if bytes == 0 && self.next_hash != last_hash {
                    return Ok(Digested::Partly(self));
                }
                self.add([name.as_bytes(), key, value]);
                bytes = bytes.saturating_sub(key.len() + value.len() + 1);
            }
            (self.table, self.next_hash) = (self.table + 1, 0);
        }
        let ((epoch, position), digest) = (self.moment, self.hasher.finalize().into());
        let finding = Finding { epoch, position, bytes: self.hasher.count(), digest };
        Ok(Digested::Wholly(checkpoint, finding))
    }
}

enum Activity {
    Idle,
    Saving(u32, Rest),
    Reading,
}

pub(crate) struct Auditor {
    interval: Duration,
    pause: Duration,
    due_at: Instant,
    activity: Activity,
    /// No audit is asked for on another's behalf before then.
    rested_at: Instant,
    began_at: Instant,
    /// None begins unasked before then, so that they take a third of the time at most.
    breath_at: Instant,
    report: AuditReport,
    confirmed: Option<Position>,
    is_disputed: bool,
    /// How many commands this boot had applied at the latest audit.
    commands: u64,
    /// The same for the confirmed one. `None` while what the disk held at the start is unchecked.
    confirmed_commands: Option<u64>,
}

impl Auditor {
    pub(crate) fn new(interval: Duration, is_restart: bool, now: Instant) -> Self {
        let pause = PAUSE.min(interval);
        Self {
            interval,
            pause,
            due_at: now + if is_restart { pause } else { interval },
            activity: Activity::Idle,
            rested_at: now,
            began_at: now,
            breath_at: now,
            report: AuditReport::default(),
            confirmed: None,
            is_disputed: false,
            commands: 0,
            confirmed_commands: (!is_restart).then_some(0),
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        matches!(self.activity, Activity::Idle)
    }

    /// Whether to ask for an audit now, with `commands` applied in this boot.
    pub(crate) fn take_turn(&mut self, commands: u64, now: Instant) -> bool {
        let is_due =
            self.is_idle() && now >= self.due_at && self.confirmed_commands != Some(commands);
        if is_due {
            (self.due_at, self.pause) = (now + self.pause, PAUSE_MAX.min(2 * self.pause));
        }
        is_due
    }

    /// The same when a peer needs one.
    pub(crate) fn take_extra_turn(&mut self, now: Instant) -> bool {
        let is_due = self.has_breath(now) && now >= self.rested_at;
        if is_due {
            (self.rested_at, self.pause) = (now + self.pause, PAUSE_MAX.min(2 * self.pause));
        }
        is_due
    }

    pub(crate) fn has_breath(&self, now: Instant) -> bool {
        self.is_idle() && now >= self.breath_at
    }

    /// An audit has come, whoever asked for it. Another too soon would wipe out its findings.
    pub(crate) fn hold_back(&mut self, now: Instant) {
        (self.due_at, self.rested_at) = (self.due_at.max(now + self.pause), now + self.pause);
    }

    /// The checkpoint that has just begun is the one to read.
    pub(crate) fn begin(&mut self, (epoch, rest): (u32, Rest), commands: u64, now: Instant) {
        (self.activity, self.commands) = (Activity::Saving(epoch, rest), commands);
        (self.report.is_running, self.began_at) = (true, now);
    }

    pub(crate) fn on_saved(
        &mut self,
        saved: &Checkpoint,
        position: Position,
    ) -> Option<Box<Digester>> {
        match std::mem::replace(&mut self.activity, Activity::Reading) {
            Activity::Saving(epoch, rest) => {
                Some(Digester::new(saved.clone(), (epoch, position), rest))
            }
            other => {
                self.activity = other;
                None
            }
        }
    }

    pub(crate) fn on_finding(
        &mut self,
        finding: Finding,
        signature: Option<Signature>,
        now: Instant,
    ) {
        self.report = AuditReport { latest: Some(finding), signature, is_running: false };
        self.breath_at = now + PAUSE.min(self.interval) / 3 + 2 * (now - self.began_at);
        self.activity = Activity::Idle;
    }

    /// Holds the latest finding against those of the other voters. Fails with its position if a
    /// majority has found otherwise.
    pub(crate) fn judge(
        &mut self,
        seat: Seat,
        others: &[Finding],
        now: Instant,
    ) -> Result<(), Position> {
        let (Some(own), majority) = (self.report.latest, seat.size() / 2 + 1) else {
            return Ok(());
        };
        let votes = |finding: &Finding| others.iter().filter(|&other| other == finding).count();
        let mut rivals = others.iter().filter(|it| it.position == own.position && **it != own);
        if rivals.clone().any(|rival| votes(rival) >= majority) {
            return Err(own.position);
        }
        let is_confirmed = votes(&own) + usize::from(seat.is_voter()) >= majority;
        self.is_disputed = !is_confirmed && (self.is_disputed || rivals.next().is_some());
        if is_confirmed
            && self.is_idle()
            && self.confirmed.replace(own.position) != Some(own.position)
        {
            // One member's turn serves all, so they take it one after the other.
            let stagger = self.interval / 16 * seat.me().0.into();
            (self.due_at, self.pause) = (now + self.interval + stagger, PAUSE.min(self.interval));
            self.confirmed_commands = Some(self.commands);
        }
        Ok(())
    }

    pub(crate) fn report(&self) -> &AuditReport {
        &self.report
    }

    /// The last position at which a quorum had this member's state.
    pub(crate) fn confirmed(&self) -> Option<Position> {
        self.confirmed
    }

    /// Whether a peer has found otherwise, and no quorum shows who is right.
    pub(crate) fn is_disputed(&self) -> bool {
        self.is_disputed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Members that each kept their own time would wipe out each other's findings for ever.
    #[test]
    fn an_audit_that_a_peer_asked_for_puts_off_this_members_turn() {
        let at = |pauses: u32| Instant::default() + PAUSE * pauses;
        let mut auditor = Auditor::new(PAUSE_MAX, true, at(0));
        auditor.hold_back(at(1));
        assert_eq!([1, 2].map(|pauses| auditor.take_turn(1, at(pauses))), [false, true]);
    }
}
