//! Members compare digests of their state.
//!
//! A command in the log names the moment. Each member that is not busy then saves a checkpoint,
//! reads all of it in the background, which also finds rot, and puts the digest in its heartbeats.
//! A member asks for an audit soon after it restarts, and then whenever its last has grown old.

use std::time::Duration;

use hedgerow_consensus::{Instant, Position, Seat};
use hedgerow_store::{Checkpoint, Error};
use serde::{Deserialize, Serialize};

/// After a restart, and at first after an audit that too few took part in.
const PAUSE: Duration = Duration::from_secs(3);
const PAUSE_MAX: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Finding {
    pub(crate) position: Position,
    pub(crate) digest: [u8; 16],
}

/// The part of a heartbeat that is about audits.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct AuditReport {
    pub(crate) latest: Option<Finding>,
    pub(crate) is_running: bool,
}

/// A digest under way.
pub(crate) struct Digester {
    checkpoint: Checkpoint,
    position: Position,
    hasher: blake3::Hasher,
    table: usize,
    next_hash: u64,
}

pub(crate) enum Digested {
    Partly(Box<Digester>),
    Wholly(Finding),
}

impl Digester {
    fn add(&mut self, parts: [&[u8]; 3]) {
        for part in parts {
            self.hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
    }

    /// Reads about `bytes` more. A table that is empty counts as one that is missing.
    pub(crate) fn run(mut self: Box<Self>, mut bytes: usize) -> Result<Digested, Error> {
        let checkpoint = self.checkpoint.clone();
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
        let digest = *self.hasher.finalize().as_bytes().first_chunk().expect("a hash is longer");
        Ok(Digested::Wholly(Finding { position: self.position, digest }))
    }
}

enum Activity {
    Idle,
    /// With the digest of the state that is not in tables.
    Saving(Vec<u8>),
    Reading,
}

pub(crate) struct Auditor {
    interval: Duration,
    pause: Duration,
    due_at: Instant,
    activity: Activity,
    latest: Option<Finding>,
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
            latest: None,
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

    /// An audit has come, whoever asked for it. Another too soon would wipe out its findings.
    pub(crate) fn hold_back(&mut self, now: Instant) {
        self.due_at = self.due_at.max(now + self.pause);
    }

    /// The checkpoint that has just begun is the one to read.
    pub(crate) fn begin(&mut self, machine_digest: Vec<u8>, commands: u64) {
        (self.activity, self.commands) = (Activity::Saving(machine_digest), commands);
    }

    pub(crate) fn on_saved(&mut self, saved: &Checkpoint, position: Position) -> Option<Digester> {
        let Activity::Saving(machine_digest) = &self.activity else { return None };
        let (checkpoint, hasher) = (saved.clone(), blake3::Hasher::new());
        let mut digester = Digester { checkpoint, position, hasher, table: 0, next_hash: 0 };
        digester.add([b"", b"", machine_digest]);
        self.activity = Activity::Reading;
        Some(digester)
    }

    pub(crate) fn on_finding(&mut self, finding: Finding) {
        (self.activity, self.latest) = (Activity::Idle, Some(finding));
    }

    /// Holds the latest finding against those of the other voters. Fails with its position if a
    /// quorum has found otherwise.
    pub(crate) fn judge(
        &mut self,
        seat: Seat,
        others: &[Finding],
        now: Instant,
    ) -> Result<(), Position> {
        let Some(own) = self.latest else { return Ok(()) };
        let votes = |finding: &Finding| others.iter().filter(|&other| other == finding).count();
        let mut rivals = others.iter().filter(|it| it.position == own.position && **it != own);
        if rivals.clone().any(|rival| votes(rival) >= seat.quorum()) {
            return Err(own.position);
        }
        let is_confirmed = votes(&own) + usize::from(seat.is_voter()) >= seat.quorum();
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

    pub(crate) fn report(&self) -> AuditReport {
        AuditReport { latest: self.latest, is_running: !self.is_idle() }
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
