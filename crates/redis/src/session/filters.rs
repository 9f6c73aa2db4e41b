//! The filters with which CLIENT LIST and CLIENT KILL choose connections.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::commands::keyword;
use crate::error::CommandError;
use crate::keyspace::DATABASES;
use crate::number::parse_integer;
use crate::registry::{Activity, Profile};

/// The flags that Valkey knows, though no connection here has some of them.
const FLAGS: &[u8] = b"OSMPxbtRBdcuAUreTIiEN";

/// Each is tried on every connection.
const FILTERS_MAX: usize = 64;

type Test<'a> = Box<dyn Fn(&Profile) -> bool + 'a>;

/// What a connection must all be like.
#[derive(Default)]
pub(super) struct Filters<'a> {
    tests: Vec<Test<'a>>,
    /// Whether the caller's own connection is left out, if that is said.
    pub(super) skips_caller: Option<bool>,
    /// The users that the filters name.
    pub(super) users: Vec<&'a [u8]>,
}

fn positive(word: &[u8], name: &str) -> Result<u64, CommandError> {
    match parse_integer(word) {
        Some(number @ 1..) => Ok(number as u64),
        Some(_) => Err(format!("ERR {name} should be greater than 0").into()),
        None => Err(format!("ERR {name} is not an integer or out of range").into()),
    }
}

/// Takes all the ids that `words` start with.
fn ids<'a>(words: &mut &[&[u8]]) -> Result<Test<'a>, CommandError> {
    let count = words.iter().take_while(|word| parse_integer(word).is_some()).count();
    let given = words.split_off(..count).filter(|it| !it.is_empty()).ok_or(CommandError::SYNTAX)?;
    let ids =
        given.iter().map(|word| positive(word, "client-id")).collect::<Result<BTreeSet<_>, _>>()?;
    Ok(Box::new(move |it| ids.contains(&it.id)))
}

fn test<'a>(name: &[u8], value: &'a [u8], now: Duration) -> Result<Test<'a>, CommandError> {
    let equals = |text: fn(&Profile) -> String| -> Test<'a> {
        Box::new(move |it| text(it).as_bytes() == value)
    };
    let has_letters =
        |what: &str, known: &[u8], own: fn(&Profile) -> String| -> Result<Test<'a>, CommandError> {
            if !value.iter().all(|letter| known.contains(letter)) {
                return Err(CommandError::quoting(
                    &format!("ERR Unknown {what} found in the provided filter: "),
                    value,
                    "",
                ));
            }
            let letters = BTreeSet::from_iter(value);
            Ok(Box::new(move |it| letters.iter().all(|letter| own(it).as_bytes().contains(letter))))
        };
    Ok(match name {
        b"ADDR" => equals(|it| it.peer.to_string()),
        b"LADDR" => equals(|it| it.local.to_string()),
        b"IP" => equals(|it| it.peer.tcp().map(|peer| peer.ip().to_string()).unwrap_or_default()),
        b"USER" => equals(|it| it.user().into()),
        b"NAME" => equals(|it| it.choices.name.clone()),
        b"LIB-NAME" => equals(|it| it.choices.library_name.clone()),
        b"LIB-VER" => equals(|it| it.choices.library_version.clone()),
        b"FLAGS" => has_letters("flags", FLAGS, Profile::flags)?,
        b"CAPA" => has_letters("capa", b"r", |it| it.capabilities().into())?,
        b"MAXAGE" => positive(value, "maxage")
            .map(|least| Box::new(move |it: &Profile| it.age_seconds(now) >= least))?,
        b"IDLE" => positive(value, "idle")
            .map(|least| Box::new(move |it: &Profile| it.idle_seconds(now) >= least))?,
        b"DB" => match parse_integer(value)
            .ok_or(CommandError::new("ERR DB is not an integer or out of range"))?
        {
            db if (0..DATABASES as i64).contains(&db) => {
                Box::new(move |it| i64::from(it.choices.db) == db)
            }
            _ => {
                return Err(
                    format!("ERR DB number should be between 0 and {}", DATABASES - 1).into()
                );
            }
        },
        b"TYPE" => match &keyword(value)[..] {
            b"NORMAL" => Box::new(|it| !it.is_on(Activity::Listening)),
            b"PUBSUB" => Box::new(|it| it.is_on(Activity::Listening)),
            b"MASTER" | b"PRIMARY" | b"SLAVE" | b"REPLICA" => Box::new(|_| false),
            _ => return Err(CommandError::quoting("ERR Unknown client type '", value, "'")),
        },
        _ => return Err(CommandError::SYNTAX),
    })
}

impl<'a> Filters<'a> {
    pub(super) fn parse(mut words: &[&'a [u8]], now: Duration) -> Result<Self, CommandError> {
        let mut filters = Self::default();
        while let Some(word) = words.split_off_first() {
            let spelled = keyword(word);
            let negated = spelled
                .strip_prefix(b"NOT-")
                .filter(|name| !matches!(*name, b"MAXAGE" | b"IDLE" | b"SKIPME"));
            let test = match negated.unwrap_or(&spelled) {
                b"ID" => ids(&mut words)?,
                name => match (name, words.split_off_first().ok_or(CommandError::SYNTAX)?) {
                    (b"SKIPME", answer) if matches!(&keyword(answer)[..], b"YES" | b"NO") => {
                        filters.skips_caller = Some(answer.eq_ignore_ascii_case(b"YES"));
                        continue;
                    }
                    (name, value) => {
                        filters.users.extend((name == b"USER").then_some(*value));
                        test(name, value, now)?
                    }
                },
            };
            filters.tests.push(if negated.is_some() {
                Box::new(move |it| !test(it))
            } else {
                test
            });
            if filters.tests.len() > FILTERS_MAX {
                return Err(format!("ERR a command may have {FILTERS_MAX} filters").into());
            }
        }
        Ok(filters)
    }

    pub(super) fn admit(&self, profile: &Profile) -> bool {
        self.tests.iter().all(|test| test(profile))
    }
}
