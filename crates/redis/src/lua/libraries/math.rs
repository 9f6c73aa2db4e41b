//! The parts of `math` that the C library would make differ between members.

use std::convert::identity;

use crate::lua::native::{Call, Data, Failure, Native, Results};
use crate::lua::portable::settle;

pub(super) const FUNCTIONS: &[(&str, Native)] = &[
    ("acos", |call| apply(call, libm::acos, quiet)),
    ("asin", |call| apply(call, libm::asin, quiet)),
    ("atan", |call| apply(call, libm::atan, identity)),
    ("atan2", |call| {
        let (y, x) = (call.number(1)?, call.number(2)?);
        Ok(vec![Data::Number(settle(libm::atan2(y, x), &[y, x]))])
    }),
    ("cos", |call| apply(call, libm::cos, quiet)),
    ("cosh", |call| apply(call, libm::cosh, unsigned)),
    ("exp", |call| apply(call, libm::exp, identity)),
    ("log", |call| apply(call, libm::log, logarithm)),
    ("log10", |call| apply(call, libm::log10, logarithm)),
    ("sin", |call| apply(call, libm::sin, quiet)),
    ("sinh", |call| apply(call, libm::sinh, unsigned)),
    ("tan", |call| apply(call, libm::tan, quiet)),
    ("tanh", |call| apply(call, libm::tanh, quiet)),
    ("random", random),
    ("randomseed", |call| {
        call.run.random_state.set(u64::from(call.number(1)? as i64 as u32) << 16 | 0x330e);
        Ok(Vec::new())
    }),
];

/// `of_nan` spells out what `function` makes of a NaN on x86-64, which no compiler promises to keep.
fn apply(call: &Call<'_>, function: fn(f64) -> f64, of_nan: fn(f64) -> f64) -> Results {
    let argument = call.number(1)?;
    let result = if argument.is_nan() { of_nan(argument) } else { settle(function(argument), &[]) };
    Ok(vec![Data::Number(result)])
}

fn quiet(nan: f64) -> f64 {
    settle(nan, &[nan])
}

fn unsigned(nan: f64) -> f64 {
    quiet(nan.abs())
}

fn logarithm(nan: f64) -> f64 {
    if nan.is_sign_negative() { quiet(nan) } else { nan }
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
        true => Ok(vec![Data::Number(settle((share * (high - low + 1.0)).floor() + low, &[]))]),
        false => Err(Failure::Argument(call.count, "interval is empty".into())),
    }
}
