//! Deadlines, which are absolute and in log time, so no restart, change of leader or step of a wall
//! clock moves one.

use super::Call;
use super::words::{integer, keyword};
use crate::error::{CommandError, Outcome};
use crate::keyspace::{Class, Database, Millis};
use crate::resp::Reply;

/// How a command spells a time.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Timing {
    millis_per_unit: i64,
    from_now: bool,
}

impl Timing {
    pub(super) const SECONDS: Self = Self { millis_per_unit: 1000, from_now: true };
    pub(super) const MILLIS: Self = Self { millis_per_unit: 1, from_now: true };
    pub(super) const UNIX_SECONDS: Self = Self { from_now: false, ..Self::SECONDS };
    pub(super) const UNIX_MILLIS: Self = Self { from_now: false, ..Self::MILLIS };

    /// The one that an option of SET or its kin names.
    pub(super) fn of_option(name: &[u8]) -> Option<Self> {
        match name {
            b"EX" => Some(Self::SECONDS),
            b"PX" => Some(Self::MILLIS),
            b"EXAT" => Some(Self::UNIX_SECONDS),
            b"PXAT" => Some(Self::UNIX_MILLIS),
            _ => None,
        }
    }

    /// In its own unit, rounded.
    pub(super) fn amount(self, deadline: Millis, call: Call<'_>) -> i64 {
        // A reserved key can outlive its deadline.
        let millis =
            if self.from_now { (deadline - call.now).max(0) } else { call.date_of(deadline) };
        millis.saturating_add(self.millis_per_unit / 2) / self.millis_per_unit
    }

    pub(super) fn deadline(self, amount: i64, call: Call<'_>) -> Result<Millis, CommandError> {
        let millis = amount.checked_mul(self.millis_per_unit).ok_or_else(|| invalid(call))?;
        match self.from_now {
            true => millis.checked_add(call.now).ok_or_else(|| invalid(call)),
            // The index of deadlines has no place for one before the epoch, and all those have passed.
            false => Ok(call.time_of(millis).max(0)),
        }
    }

    /// SET and its kin refuse an amount below `least`, where EXPIRE deletes the key.
    pub(super) fn deadline_from(
        self,
        least: i64,
        word: &[u8],
        call: Call<'_>,
    ) -> Result<Millis, CommandError> {
        match integer(word)? {
            amount if amount >= least => self.deadline(amount, call),
            _ => Err(invalid(call)),
        }
    }
}

fn invalid(call: Call<'_>) -> CommandError {
    CommandError::quoting("ERR invalid expire time in '", call.name.as_bytes(), "' command")
}

/// The options with which EXPIRE and its kin replace only some deadlines.
#[derive(Clone, Copy, Default)]
pub(super) struct Condition {
    nx: bool,
    xx: bool,
    gt: bool,
    lt: bool,
}

impl Condition {
    pub(super) fn parse(options: &[&[u8]]) -> Result<Self, CommandError> {
        let mut it = Self::default();
        for option in options {
            match &keyword(option)[..] {
                b"NX" => it.nx = true,
                b"XX" => it.xx = true,
                b"GT" => it.gt = true,
                b"LT" => it.lt = true,
                _ => return Err(CommandError::quoting("ERR Unsupported option ", option, "")),
            }
        }
        if it.nx && (it.xx || it.gt || it.lt) {
            let clash = "ERR NX and XX, GT or LT options at the same time are not compatible";
            return Err(CommandError::new(clash));
        }
        if it.gt && it.lt {
            return Err(CommandError::new(
                "ERR GT and LT options at the same time are not compatible",
            ));
        }
        Ok(it)
    }

    pub(super) fn allows(self, old: Option<Millis>, new: Millis) -> bool {
        let Self { nx, xx, gt, lt } = self;
        match old {
            Some(old) => !(nx || (gt && new <= old) || (lt && new >= old)),
            // No deadline counts as the latest of all.
            None => !(xx || gt),
        }
    }
}

/// Gives a live key another deadline, and tells subscribers.
pub(super) fn change_deadline(
    db: &mut Database,
    key: &[u8],
    deadline: Option<Millis>,
    now: Millis,
) {
    db.set_deadline(key, deadline, now);
    match deadline {
        Some(deadline) if deadline <= db.horizon(now) => db.notify(Class::Expired, "expired", key),
        Some(_) => db.notify(Class::Generic, "expire", key),
        None => db.notify(Class::Generic, "persist", key),
    }
}

fn set_expiry(db: &mut Database, call: Call<'_>, timing: Timing, reply: &mut Reply) -> Outcome {
    let condition = Condition::parse(&call.args[2..])?;
    let new = timing.deadline(integer(call.args[1])?, call)?;
    let allowed =
        db.get(call.args[0], call.now).is_some_and(|it| condition.allows(it.deadline(), new));
    if allowed {
        change_deadline(db, call.args[0], Some(new), call.now);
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
        change_deadline(db, call.args[0], None, call.now);
    }
    reply.integer(expires.into());
    Ok(())
}

fn show_expiry(db: &Database, call: Call<'_>, timing: Timing, reply: &mut Reply) -> Outcome {
    let entry = db.get(call.args[0], call.now);
    reply.integer(
        entry.map_or(-2, |entry| entry.deadline().map_or(-1, |it| timing.amount(it, call))),
    );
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
