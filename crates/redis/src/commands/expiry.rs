//! Deadlines, which are absolute and in log time, so no restart, change of leader or step of a wall
//! clock moves one.

use super::Call;
use super::words::{integer, keyword};
use crate::error::{CommandError, Outcome};
use crate::keyspace::{Database, Millis};
use crate::resp::Reply;

/// How a command spells a time.
#[derive(Clone, Copy)]
pub(super) struct Timing {
    millis_per_unit: i64,
    from_now: bool,
}

impl Timing {
    pub(super) const SECONDS: Self = Self { millis_per_unit: 1000, from_now: true };
    pub(super) const MILLIS: Self = Self { millis_per_unit: 1, from_now: true };
    pub(super) const UNIX_SECONDS: Self = Self { from_now: false, ..Self::SECONDS };
    pub(super) const UNIX_MILLIS: Self = Self { from_now: false, ..Self::MILLIS };

    /// In milliseconds.
    fn amount(self, deadline: Millis, call: Call<'_>) -> Millis {
        // A reserved key can outlive its deadline.
        if self.from_now { (deadline - call.now).max(0) } else { call.date_of(deadline) }
    }

    fn deadline(self, amount: i64, call: Call<'_>) -> Result<Millis, CommandError> {
        let millis = amount.checked_mul(self.millis_per_unit).ok_or_else(|| invalid(call))?;
        match self.from_now {
            true => millis.checked_add(call.now).ok_or_else(|| invalid(call)),
            // The index of deadlines has no place for one before the epoch, and all those have passed.
            false => Ok(call.time_of(millis).max(0)),
        }
    }

    /// SET and its kin refuse an amount of zero or less, where EXPIRE deletes the key.
    pub(super) fn positive_deadline(
        self,
        word: &[u8],
        call: Call<'_>,
    ) -> Result<Millis, CommandError> {
        match integer(word)? {
            amount @ 1.. => self.deadline(amount, call),
            _ => Err(invalid(call)),
        }
    }
}

fn invalid(call: Call<'_>) -> CommandError {
    CommandError::quoting("ERR invalid expire time in '", call.name.as_bytes(), "' command")
}

fn set_expiry(db: &mut Database, call: Call<'_>, timing: Timing, reply: &mut Reply) -> Outcome {
    let [mut nx, mut xx, mut gt, mut lt] = [false; 4];
    for option in &call.args[2..] {
        match &keyword(option)[..] {
            b"NX" => nx = true,
            b"XX" => xx = true,
            b"GT" => gt = true,
            b"LT" => lt = true,
            _ => return Err(CommandError::quoting("ERR Unsupported option ", option, "")),
        }
    }
    if nx && (xx || gt || lt) {
        let clash = "ERR NX and XX, GT or LT options at the same time are not compatible";
        return Err(CommandError::new(clash));
    }
    if gt && lt {
        return Err(CommandError::new("ERR GT and LT options at the same time are not compatible"));
    }
    let new = timing.deadline(integer(call.args[1])?, call)?;
    let allowed = db.get(call.args[0], call.now).is_some_and(|entry| match entry.deadline() {
        Some(old) => !(nx || (gt && new <= old) || (lt && new >= old)),
        // No deadline counts as the latest of all.
        None => !(xx || gt),
    });
    if allowed {
        db.set_deadline(call.args[0], Some(new), call.now);
    }
    reply.integer(allowed.into());
    Ok(())
}

pub(super) fn expire(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    set_expiry(db, call, Timing::SECONDS, reply)
}

pub(super) fn pexpire(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    set_expiry(db, call, Timing::MILLIS, reply)
}

pub(super) fn expireat(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    set_expiry(db, call, Timing::UNIX_SECONDS, reply)
}

pub(super) fn pexpireat(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    set_expiry(db, call, Timing::UNIX_MILLIS, reply)
}

pub(super) fn persist(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let expires = db.get(call.args[0], call.now).is_some_and(|entry| entry.deadline().is_some());
    if expires {
        db.set_deadline(call.args[0], None, call.now);
    }
    reply.integer(expires.into());
    Ok(())
}

fn show_expiry(db: &Database, call: Call<'_>, timing: Timing, reply: &mut Reply) -> Outcome {
    let unit = timing.millis_per_unit;
    let rounded = |deadline: Millis| timing.amount(deadline, call).saturating_add(unit / 2) / unit;
    let entry = db.get(call.args[0], call.now);
    reply.integer(entry.map_or(-2, |entry| entry.deadline().map_or(-1, rounded)));
    Ok(())
}

pub(super) fn ttl(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    show_expiry(db, call, Timing::SECONDS, reply)
}

pub(super) fn pttl(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    show_expiry(db, call, Timing::MILLIS, reply)
}

pub(super) fn expiretime(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    show_expiry(db, call, Timing::UNIX_SECONDS, reply)
}

pub(super) fn pexpiretime(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    show_expiry(db, call, Timing::UNIX_MILLIS, reply)
}

pub(super) fn time(_: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let date = call.date_of(call.now);
    reply.array(2);
    reply.bulk((date / 1000).to_string());
    reply.bulk((date % 1000 * 1000).to_string());
    Ok(())
}
