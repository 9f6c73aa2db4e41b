//! What scripts can call beyond Lua's own libraries, and what replaces parts of those.

mod bit;
mod json;
mod json_settings;
mod math;
mod msgpack;
mod packing;
mod patterns;
mod redis;
mod strings;

use std::ffi::CStr;

pub(super) use self::json_settings::JsonInstances;
use super::native::{Call, Data, Native, Results};

type Fields = Vec<(&'static str, Data)>;

/// The name of a global table, and what goes into it.
pub(super) type Library = (&'static CStr, Fields);

/// What `os.clock` counts a step as.
const SECONDS_PER_STEP: f64 = 3e-9;

const STEPS_PER_RARE_FIELD: usize = 200;

fn functions(natives: &[(&'static str, Native)]) -> Fields {
    natives.iter().map(|&(name, native)| (name, Data::Closure(native, Box::default()))).collect()
}

pub(super) fn all() -> Vec<Library> {
    vec![
        (c"bit", functions(bit::FUNCTIONS)),
        (c"cjson", [functions(json::FUNCTIONS), vec![("null", Data::Null)]].concat()),
        (c"cmsgpack", functions(msgpack::FUNCTIONS)),
        (c"math", functions(math::FUNCTIONS)),
        (c"redis", [functions(redis::FUNCTIONS), redis::constants()].concat()),
        (c"string", functions(strings::FUNCTIONS)),
        (c"struct", functions(packing::FUNCTIONS)),
    ]
}

pub(super) fn added_by_version_2() -> Vec<Library> {
    // Members' clocks differ, but their counts of steps do not.
    let clock: Native =
        |call| Ok(vec![Data::Number(call.run.budget.spent() as f64 * SECONDS_PER_STEP)]);
    vec![(c"os", functions(&[("clock", clock)])), (c"redis", functions(redis::REPLACEMENTS))]
}

/// Metatables that make the fields which few scripts use when they are asked for, since each run copies all that is there.
pub(super) fn rare_fields() -> [(&'static CStr, Data); 2] {
    fn find(call: &Call<'_>, fields: Fields) -> Results {
        call.spend(STEPS_PER_RARE_FIELD)?;
        let name = call.text(2).unwrap_or_default();
        Ok(Vec::from_iter(fields.into_iter().find(|it| it.0.as_bytes() == name).map(|it| it.1)))
    }
    let metatable = |native: Native| Data::field("__index", Data::Closure(native, Box::default()));
    [
        (c"cjson", metatable(|call| find(call, json_settings::fields(0)))),
        (
            c"redis",
            metatable(|call| {
                find(call, [functions(redis::RARE_FUNCTIONS), redis::rare_constants()].concat())
            }),
        ),
    ]
}

/// The metatable of the globals. It catches mistakes as Redis does; no script can leave anything
/// behind in any case.
pub(super) fn global_guard() -> Data {
    let guards = functions(&[
        ("__index", |call| {
            // No more is needed for the characters that are shown, or has been paid for.
            let name = call.text(2)?;
            let name = String::from_utf8_lossy(&name[..name.len().min(1024)]);
            Err(format!("Script attempted to access nonexistent global variable '{name:.200}'")
                .into())
        }),
        ("__newindex", |_| Err("Attempt to modify a readonly table".into())),
    ]);
    Data::map(guards.into_iter().map(|(name, guard)| (Data::text(name), guard)).collect())
}
