//! What the table of commands tells clients: COMMAND, ACL CAT and HELP. LOLWUT tells of the release too.

use crate::budget::Budget;
use crate::commands::{
    self, Argument, CATEGORIES, Command, Handler, Keys, find_by_full_name, integer, keyword,
};
use crate::error::{CommandError, Outcome};
use crate::glob;
use crate::resp::Reply;

pub(crate) fn command(name: &str, args: &[&[u8]], reply: &mut Reply) -> Outcome {
    let named: Vec<_> = match args {
        [] => Command::all().map(Some).collect(),
        names => names.iter().map(|name| find_by_full_name(name)).collect(),
    };
    match name {
        "command|count" => reply.count(Command::all().count()),
        "command|list" => reply.bulks(&list(args)?),
        "command|getkeys" => reply.bulks(&keys(args)?.1),
        "command|getkeysandflags" => keys_and_flags(args, reply)?,
        "command|docs" => document_all(&Vec::from_iter(named.into_iter().flatten()), reply),
        _ => {
            reply.array(named.len());
            for command in named {
                match command {
                    _ if !reply.has_room() => break,
                    Some(command) => describe(command, reply),
                    None => reply.null(),
                }
            }
        }
    }
    Ok(())
}

fn names_of(is_wanted: impl Fn(&Command) -> bool) -> Vec<&'static str> {
    Command::all_with_subcommands().filter(|it| is_wanted(it)).map(|it| it.name).collect()
}

fn list(args: &[&[u8]]) -> Result<Vec<&'static str>, CommandError> {
    let (filter, word) = match args {
        [] => return Ok(names_of(|_| true)),
        [option, filter, word] if option.eq_ignore_ascii_case(b"FILTERBY") => {
            (keyword(filter), word.to_ascii_lowercase())
        }
        _ => return Err(CommandError::SYNTAX),
    };
    let budget = Budget::default();
    match &filter[..] {
        b"MODULE" => Ok(Vec::new()),
        b"ACLCAT" => Ok(names_of(|it| it.is_in_category(&word))),
        b"PATTERN" => Ok(names_of(|it| {
            !budget.is_spent() && glob::matches((&word, it.name.as_bytes()), 0, &budget) == Ok(true)
        })),
        _ => Err(CommandError::SYNTAX),
    }
}

/// ACL CAT.
pub(crate) fn categories(args: &[&[u8]], reply: &mut Reply) -> Outcome {
    match args {
        [] => reply.bulks(&CATEGORIES),
        [name] if CATEGORIES.iter().any(|it| name.eq_ignore_ascii_case(it.as_bytes())) => {
            reply.bulks(&names_of(|it| it.is_in_category(name)))
        }
        [name] => return Err(CommandError::quoting("ERR Unknown category '", name, "'")),
        _ => return Err(CommandError::subcommand_syntax("acl|cat")),
    }
    Ok(())
}

fn keys<'a>(words: &[&'a [u8]]) -> Result<(&'static Command, Vec<&'a [u8]>), CommandError> {
    commands::find(words[0]).ok_or(CommandError::new("ERR Invalid command specified"))?;
    let command = Command::resolve(words)
        .map_err(|_| CommandError::new("ERR Invalid number of arguments specified for command"))?;
    let counts_keys = |at: usize, width: usize| {
        commands::integer(words[at])
            .is_ok_and(|it| (1..=((words.len() - at - 1) / width) as i64).contains(&it))
    };
    let is_miscounted = match command.keys {
        Keys::None | Keys::Whole | Keys::Channels { .. } => {
            return Err(CommandError::new("ERR The command has no key arguments"));
        }
        Keys::Counted { at, .. } => !counts_keys(at, 1),
        Keys::CountedPairs => !counts_keys(1, 2),
        _ => false,
    };
    match (is_miscounted, command.handler) {
        (true, Handler::Script(_)) => Ok((command, Vec::new())),
        (true, _) => Err(CommandError::new("ERR Invalid arguments specified for command")),
        (false, _) => Ok((command, command.keys.among(words).to_vec())),
    }
}

fn statuses(words: &[&str], reply: &mut Reply) {
    reply.set(words.len());
    words.iter().for_each(|word| reply.status(word));
}

fn keys_and_flags(words: &[&[u8]], reply: &mut Reply) -> Outcome {
    let (command, keys) = keys(words)?;
    reply.array(keys.len());
    for (at, key) in keys.into_iter().enumerate() {
        reply.array(2);
        reply.bulk(key);
        statuses(&Vec::from_iter(command.key_flags(words, at).split(',')), reply);
    }
    Ok(())
}

/// Where a specification's keys start, or how far they go.
fn describe_search(search: &str, reply: &mut Reply) {
    let mut words = search.split(',');
    let kind = words.next().unwrap_or_default();
    let names: &[&str] = match kind {
        "index" => &["index"],
        "keyword" => &["keyword", "startfrom"],
        "range" => &["lastkey", "keystep", "limit"],
        "keynum" => &["keynumidx", "firstkey", "keystep"],
        _ => &[],
    };
    reply.map(2);
    reply.field("type").bulk(kind);
    reply.field("spec").map(names.len());
    for (name, word) in names.iter().zip(words) {
        match word.parse() {
            Ok(number) => reply.field(name).integer(number),
            Err(_) => reply.field(name).bulk(word),
        }
    }
}

fn describe(command: &Command, reply: &mut Reply) {
    let positions = match command.keys {
        Keys::Range(positions) => positions,
        // A Cluster's client routes it by its cursor.
        _ if command.name == "clusterscan" => [1; 3],
        Keys::Sort | Keys::Radius { .. } | Keys::Counted { stores: true, .. } => [1; 3],
        Keys::Channels { all }
            if matches!(command.name, "spublish" | "ssubscribe" | "sunsubscribe") =>
        {
            [1, if all { -1 } else { 1 }, 1]
        }
        _ => [0; 3],
    };
    let reference = command.reference();
    let [flags, categories, tips, specifications] =
        ["flags", "categories", "tips", "keys"].map(|it| reference.fact(it));
    reply.array(10);
    reply.bulk(command.name);
    reply.integer(command.arity.into());
    statuses(&flags, reply);
    positions.iter().for_each(|&position| reply.integer(position.into()));
    reply.set(categories.len());
    categories.iter().for_each(|category| reply.status(&format!("@{category}")));
    reply.set(tips.len());
    tips.iter().for_each(|tip| reply.bulk(tip));
    reply.set(specifications.len());
    for specification in specifications {
        let mut parts = specification.split('/');
        let [flags, start, extent] = [(); 3].map(|()| parts.next().unwrap_or_default());
        reply.map(3);
        statuses(&Vec::from_iter(flags.split(',')), reply.field("flags"));
        describe_search(start, reply.field("begin_search"));
        describe_search(extent, reply.field("find_keys"));
    }
    match command.subcommands() {
        [] => reply.set(0),
        subcommands => reply.array(subcommands.len()),
    }
    command.subcommands().iter().for_each(|it| describe(it, reply));
}

fn document_all(commands: &[&Command], reply: &mut Reply) {
    reply.map(commands.len());
    for command in commands {
        if !reply.has_room() {
            break;
        }
        let (reference, subcommands) = (command.reference(), Vec::from_iter(command.subcommands()));
        let arguments = reference.arguments();
        reply
            .field(command.name)
            .map(3 + usize::from(!arguments.is_empty()) + usize::from(!subcommands.is_empty()));
        reply.field("summary").bulk(reference.summary);
        ["since", "group"]
            .into_iter()
            .for_each(|name| reply.field(name).bulk(reference.fact(name).concat()));
        document_arguments(&arguments, reply);
        if !subcommands.is_empty() {
            document_all(&subcommands, reply.field("subcommands"));
        }
    }
}

/// It adds a field unless there are none.
fn document_arguments(arguments: &[Argument], reply: &mut Reply) {
    if !arguments.is_empty() {
        reply.field("arguments").array(arguments.len());
    }
    for Argument { name, kind, token, key_specification, flags, parts } in arguments {
        let optional_fields = [token.is_some(), key_specification.is_some(), !flags.is_empty()];
        reply.map(3 + optional_fields.into_iter().filter(|&it| it).count());
        reply.field("name").bulk(name);
        reply.field("type").bulk(kind);
        if parts.is_empty() {
            reply.field("display_text").bulk(name);
        }
        key_specification.iter().for_each(|&number| reply.field("key_spec_index").count(number));
        token.iter().for_each(|token| reply.field("token").bulk(token));
        if !flags.is_empty() {
            statuses(flags, reply.field("flags"));
        }
        document_arguments(parts, reply);
    }
}

/// `name` is that of a family's HELP.
pub(crate) fn help(name: &str, reply: &mut Reply) {
    let family = name.split('|').next().and_then(|it| commands::find(it.as_bytes()));
    let members = family.map(Command::subcommands).unwrap_or_default();
    reply.array(2 * members.len());
    for member in members {
        reply.status(&member.name.replace('|', " ").to_uppercase());
        reply.status(&format!("    {}", member.reference().summary));
    }
}

/// There is no art, in any version.
pub(crate) fn lolwut(args: &[&[u8]], reply: &mut Reply) -> Outcome {
    if let [option, version, ..] = args
        && option.eq_ignore_ascii_case(b"VERSION")
    {
        integer(version)?;
    }
    reply.text(concat!("Hedgerow ver. ", env!("CARGO_PKG_VERSION"), "\n"));
    Ok(())
}
