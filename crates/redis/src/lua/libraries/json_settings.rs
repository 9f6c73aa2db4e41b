//! `cjson`'s settings, and `cjson.new`. They last for one run.

use super::{Fields, json};
use crate::lua::native::{Call, Data, Failure, Native, Results, Table};

/// Tables are copied by recursion, so no setting lets them nest more deeply.
pub(super) const DEPTH_MAX: usize = 1000;

const COUNT_MAX: usize = i32::MAX as usize;

/// The choices of a setting that is on or off. `encode_invalid_numbers` has the third too.
const CHOICES: [&str; 3] = ["off", "on", "null"];
pub(super) const OFF: usize = 0;
pub(super) const ON: usize = 1;

/// The settings of one instance. Those with choices hold a position in [`CHOICES`].
#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub(super) converts_sparse_arrays: usize,
    pub(super) sparse_ratio: usize,
    pub(super) sparse_safe_len: usize,
    pub(super) encode_depth: usize,
    pub(super) decode_depth: usize,
    pub(super) precision: usize,
    pub(super) encodes_invalid_numbers: usize,
    pub(super) decodes_invalid_numbers: usize,
    /// It has no effect on any result.
    keeps_buffer: usize,
}

pub(super) const DEFAULTS: Settings = Settings {
    converts_sparse_arrays: OFF,
    sparse_ratio: 2,
    sparse_safe_len: 10,
    encode_depth: DEPTH_MAX,
    decode_depth: DEPTH_MAX,
    precision: 14,
    encodes_invalid_numbers: OFF,
    decodes_invalid_numbers: ON,
    keeps_buffer: ON,
};

/// The settings of `cjson` and then of each instance that `cjson.new` has made. It is empty until any is needed.
#[derive(Clone, Default)]
pub(crate) struct JsonInstances(Vec<Settings>);

impl JsonInstances {
    pub(crate) fn bytes(&self) -> usize {
        size_of_val(&self.0[..])
    }
}

/// What a setting can be.
#[derive(Clone, Copy)]
enum Domain {
    /// So many of [`CHOICES`].
    Choices(usize),
    Between(usize, usize),
}

const SWITCH: Domain = Domain::Choices(2);
const DEPTHS: Domain = Domain::Between(1, COUNT_MAX);
const COUNTS: Domain = Domain::Between(0, COUNT_MAX);

/// One argument of a function that sets and shows settings.
type Parameter = (Domain, fn(&mut Settings) -> &mut usize);

const FUNCTIONS: &[(&str, Native)] = &[
    ("encode_sparse_array", |call| {
        configure(
            call,
            &[
                (SWITCH, |it| &mut it.converts_sparse_arrays),
                (COUNTS, |it| &mut it.sparse_ratio),
                (COUNTS, |it| &mut it.sparse_safe_len),
            ],
        )
    }),
    ("encode_max_depth", |call| configure(call, &[(DEPTHS, |it| &mut it.encode_depth)])),
    ("decode_max_depth", |call| configure(call, &[(DEPTHS, |it| &mut it.decode_depth)])),
    ("encode_number_precision", |call| {
        configure(call, &[(Domain::Between(1, 14), |it| &mut it.precision)])
    }),
    ("encode_keep_buffer", |call| configure(call, &[(SWITCH, |it| &mut it.keeps_buffer)])),
    ("encode_invalid_numbers", |call| {
        configure(call, &[(Domain::Choices(3), |it| &mut it.encodes_invalid_numbers)])
    }),
    ("decode_invalid_numbers", |call| {
        configure(call, &[(SWITCH, |it| &mut it.decodes_invalid_numbers)])
    }),
    ("new", new_instance),
];

/// The table of one instance. Each function has the instance's number as its own value.
pub(super) fn fields(instance: usize) -> Fields {
    let own = || Box::new(Table { items: vec![Data::count(instance)], pairs: Vec::new() });
    let functions = json::FUNCTIONS.iter().chain(FUNCTIONS);
    let constants =
        [("null", Data::Null), ("_NAME", Data::text("cjson")), ("_VERSION", Data::text("2.1.0"))];
    functions.map(|&(name, native)| (name, Data::Closure(native, own()))).chain(constants).collect()
}

/// The settings of the instance whose function is being called.
pub(super) fn of(call: &Call<'_>) -> Settings {
    call.run.json.borrow().0.get(call.own_count(1, None)).copied().unwrap_or(DEFAULTS)
}

fn store(call: &Call<'_>, instance: usize, settings: Settings) {
    let all = &mut call.run.json.borrow_mut().0;
    all.resize(all.len().max(instance + 1), DEFAULTS);
    all[instance] = settings;
}

fn new_instance(call: &Call<'_>) -> Results {
    /// Their settings are outside the arena, and are never collected.
    const INSTANCES_MAX: usize = 10_000;
    let instance = call.run.json.borrow().0.len().max(1);
    if instance > INSTANCES_MAX {
        return Err("a script may call cjson.new 10,000 times".into());
    }
    store(call, instance, DEFAULTS);
    Ok(vec![Data::map(
        fields(instance).into_iter().map(|(name, it)| (Data::text(name), it)).collect(),
    )])
}

/// Sets each parameter that has an argument, and returns the values of all.
fn configure(call: &Call<'_>, parameters: &[Parameter]) -> Results {
    if call.count > parameters.len() {
        return Err(Failure::Argument(parameters.len() + 1, "found too many arguments".into()));
    }
    let (mut settings, mut values) = (of(call), Vec::new());
    for (number, &(domain, field)) in (1..).zip(parameters) {
        let value = field(&mut settings);
        if !call.is_absent(number) {
            *value = domain.read(call, number)?;
        }
        values.push(domain.show(*value));
    }
    store(call, call.own_count(1, None), settings);
    Ok(values)
}

impl Domain {
    fn read(self, call: &Call<'_>, number: usize) -> Result<usize, Failure> {
        let refusal = |why| Failure::Argument(number, why);
        match (self, call.data(number, 0)?) {
            (Self::Choices(_), Data::Bool(is_on)) => Ok(is_on.into()),
            (Self::Choices(count), _) => {
                let word = call.text(number)?;
                let found = CHOICES[..count].iter().position(|it| it.as_bytes() == word);
                found.ok_or_else(|| {
                    refusal(format!("invalid option '{}'", String::from_utf8_lossy(word)))
                })
            }
            (Self::Between(least, most), _) => usize::try_from(call.integer_or(number, 0)?)
                .ok()
                .filter(|it| (least..=most).contains(it))
                .ok_or_else(|| refusal(format!("expected integer between {least} and {most}"))),
        }
    }

    fn show(self, value: usize) -> Data {
        match (self, value) {
            (Self::Choices(_), OFF | ON) => Data::Bool(value == ON),
            (Self::Choices(_), _) => Data::text(CHOICES[value]),
            (Self::Between(..), _) => Data::count(value),
        }
    }
}
