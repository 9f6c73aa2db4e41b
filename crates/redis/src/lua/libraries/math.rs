//! The parts of `math` that the C library would make differ between members.

use crate::lua::data::{Data, Failure};
use crate::lua::native::{Call, Native, Results};

pub(super) const FUNCTIONS: &[(&str, Native)] = &[
    ("acos", |call| apply(call, libm::acos)),
    ("asin", |call| apply(call, libm::asin)),
    ("atan", |call| apply(call, libm::atan)),
    ("atan2", |call| Ok(vec![Data::Number(libm::atan2(call.number(1)?, call.number(2)?))])),
    ("cos", |call| apply(call, libm::cos)),
    ("cosh", |call| apply(call, libm::cosh)),
    ("exp", |call| apply(call, libm::exp)),
    ("log", |call| apply(call, libm::log)),
    ("log10", |call| apply(call, libm::log10)),
    ("sin", |call| apply(call, libm::sin)),
    ("sinh", |call| apply(call, libm::sinh)),
    ("tan", |call| apply(call, libm::tan)),
    ("tanh", |call| apply(call, libm::tanh)),
    ("random", random),
    ("randomseed", |call| {
        call.run.random_state.set(u64::from(call.number(1)? as i64 as u32) << 16 | 0x330e);
        Ok(Vec::new())
    }),
];

fn apply(call: &Call<'_>, function: fn(f64) -> f64) -> Results {
    Ok(vec![Data::Number(function(call.number(1)?))])
}

/// POSIX's `lrand48`, so that a seed gives the numbers that it gives in Redis.
fn random(call: &Call<'_>) -> Results {
    let state =
        call.run.random_state.get().wrapping_mul(0x5_deec_e66d).wrapping_add(11) % (1 << 48);
    call.run.random_state.set(state);
    let share = f64::from((state >> 17) as i32 % i32::MAX) / f64::from(i32::MAX);
    let (low, high) = match call.count {
        0 => return Ok(vec![Data::Number(share)]),
        1 => (1.0, call.number(1)?.trunc()),
        2 => (call.number(1)?.trunc(), call.number(2)?.trunc()),
        _ => return Err("wrong number of arguments".into()),
    };
    match low <= high {
        true => Ok(vec![Data::Number((share * (high - low + 1.0)).floor() + low)]),
        false => Err(Failure::Argument(call.count, "interval is empty".into())),
    }
}
