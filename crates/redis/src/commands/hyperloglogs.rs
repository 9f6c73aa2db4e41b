//! PFADD, PFCOUNT and PFMERGE.

use super::Call;
use super::bits::window;
use crate::budget::cost;
use crate::error::{CommandError, Outcome};
use crate::hyperloglog::{
    CACHE, Corrupted, Header, Observation, REGISTERS, Registers, SPARSE_BYTES_MAX, Sketch,
};
use crate::keyspace::{Class, Database, Value};
use crate::resp::Reply;

/// About the steps that it takes to go through all of one's registers.
const STEPS_PER_SKETCH: usize = REGISTERS / 2;

/// A dense one takes up to this many elements in place. For more it is cheaper to rewrite it whole.
const PATCHED_ELEMENTS_MAX: usize = 2;

/// A longer element must be paid for before it is hashed.
const QUICK_ELEMENT_BYTES_MAX: usize = 256;

impl From<Corrupted> for CommandError {
    fn from(_: Corrupted) -> Self {
        Self::new("INVALIDOBJ Corrupted HLL object detected")
    }
}

/// A string that has the header of a HyperLogLog.
#[derive(Clone, Copy)]
struct Stored<'a> {
    header: Header,
    value: Value<'a>,
}

fn open<'a>(
    db: &'a Database,
    key: &[u8],
    call: Call<'_>,
) -> Result<Option<Stored<'a>>, CommandError> {
    let Some(value) = db.string(key, call.now)? else { return Ok(None) };
    let header = Header::of(window(value, 0), value.len());
    let header = header
        .ok_or(CommandError::new("WRONGTYPE Key is not a valid HyperLogLog string value."))?;
    Ok(Some(Stored { header, value }))
}

fn sketch_of(stored: Option<Stored<'_>>) -> Sketch {
    stored.map_or_else(Sketch::default, |it| Sketch::new(it.value.whole().into_owned()))
}

/// The key keeps its deadline.
fn save(db: &mut Database, sketch: Sketch, call: Call<'_>) -> Outcome {
    db.update(call.args[0], call.now, |_| Ok(sketch.into_stale_string())).map(drop)
}

/// Whether `value` is a dense one that the observation leaves as it is, as it does nearly always in a large one. Each of
/// its pieces is read at most once.
fn is_counted(value: Value<'_>, observation: Observation) -> bool {
    let (offset, mut start, mut is_dense, mut register) =
        (observation.dense_offset(), 0, false, None);
    value.read(0..value.len().min(offset + 2), |part| {
        if let Some(&header) = part.first_chunk().filter(|_| start == 0) {
            is_dense = Header::of(header, value.len()).is_some_and(Header::is_dense);
        }
        register = register
            .or(offset.checked_sub(start).and_then(|at| part.get(at..)?.first_chunk().copied()));
        start += part.len();
    });
    is_dense && register.is_some_and(|bytes| observation.raise(bytes).is_none())
}

pub(super) fn pfadd(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (key, elements) = (call.args[0], &call.args[1..]);
    if let [element] = elements
        && element.len() <= QUICK_ELEMENT_BYTES_MAX
        && db
            .string(key, call.now)?
            .is_some_and(|value| is_counted(value, Observation::of(element)))
    {
        reply.integer(0);
        return Ok(());
    }
    let (stored, bytes) = (open(db, key, call)?, elements.iter().map(|it| it.len()).sum::<usize>());
    call.budget.pay_ahead(bytes / cost::BYTES_PER_STEP, 1)?;
    let has_changed = match stored {
        Some(Stored { header, .. })
            if header.is_dense() && elements.len() <= PATCHED_ELEMENTS_MAX =>
        {
            add_in_place(db, header, call)?
        }
        _ => {
            // Each element of a sparse one takes a walk through its runs.
            if stored.is_none_or(|it| !it.header.is_dense()) {
                let len = stored.map_or(0, |it| it.value.len());
                call.budget.pay_ahead(
                    elements.len(),
                    len.max(SPARSE_BYTES_MAX.min(len + 3 * elements.len())) / 2,
                )?;
            }
            let (mut sketch, mut has_changed) = (sketch_of(stored), stored.is_none());
            for element in elements {
                // This lets a worker be stopped.
                call.budget.spend(1)?;
                has_changed |= sketch.observe(Observation::of(element))?;
            }
            if has_changed {
                save(db, sketch, call)?;
            }
            has_changed
        }
    };
    if has_changed {
        db.notify(Class::String, "pfadd", key);
    }
    reply.integer(has_changed.into());
    Ok(())
}

/// Most elements change no register of a dense one, and then only two of its bytes are read.
fn add_in_place(db: &mut Database, header: Header, call: Call<'_>) -> Result<bool, CommandError> {
    let (key, mut has_changed) = (call.args[0], false);
    for observation in call.args[1..].iter().map(|element| Observation::of(element)) {
        let (value, offset) =
            (db.string(key, call.now)?.unwrap_or_default(), observation.dense_offset());
        if let Some(bytes) = observation.raise(window(value, offset)) {
            let width = bytes.len().min(value.len() - offset);
            db.patch(key, offset, &bytes[..width], call.now);
            has_changed = true;
        }
    }
    if has_changed && header.cached_count().is_some() {
        db.patch(key, CACHE.end - 1, &[header.stale_byte()], call.now);
    }
    Ok(has_changed)
}

/// The highest value of each register among the call's keys, and whether any of them is dense.
fn union(db: &Database, call: Call<'_>) -> Result<(Registers, bool), CommandError> {
    call.budget.spend(call.args.len().saturating_mul(STEPS_PER_SKETCH))?;
    let (mut registers, mut has_dense) = (Registers::default(), false);
    for key in call.args {
        if let Some(Stored { header, value }) = open(db, key, call)? {
            registers.merge(header, &value.whole())?;
            has_dense |= header.is_dense();
        }
    }
    Ok((registers, has_dense))
}

/// The count, and whether it belongs in the string of the call's one key.
fn count(db: &Database, call: Call<'_>) -> Result<(u64, bool), CommandError> {
    let mut is_to_cache = false;
    if let [key] = call.args {
        let Some(Stored { header, .. }) = open(db, key, call)? else { return Ok((0, false)) };
        if let Some(count) = header.cached_count() {
            return Ok((count, false));
        }
        // Neither a reader nor a reservation's key may be changed.
        is_to_cache =
            !call.user.is_read_only() && db.held_since(key).is_none() && !db.is_of_a_worker();
    }
    Ok((union(db, call)?.0.estimate(), is_to_cache))
}

pub(super) fn pfcount(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    match count(db, call)? {
        (_, true) => Err(CommandError::MUST_BE_LOGGED),
        (count, false) => {
            reply.integer(count as i64);
            Ok(())
        }
    }
}

pub(super) fn pfcount_and_cache(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (count, is_to_cache) = count(db, call)?;
    if is_to_cache {
        db.patch(call.args[0], CACHE.start, &count.to_le_bytes(), call.now);
    }
    reply.integer(count as i64);
    Ok(())
}

pub(super) fn pfmerge(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (registers, has_dense) = union(db, call)?;
    let mut sketch = sketch_of(open(db, call.args[0], call)?);
    if has_dense {
        sketch.make_dense()?;
    } else {
        // A sparse string has at most a run for each of its bytes, and each register takes a walk through them.
        let count = registers.observations().count();
        call.budget.pay_ahead(count, SPARSE_BYTES_MAX.min(3 * count) / 4)?;
    }
    for observation in registers.observations() {
        sketch.observe(observation)?;
    }
    save(db, sketch, call)?;
    db.notify(Class::String, "pfadd", call.args[0]);
    reply.ok();
    Ok(())
}
