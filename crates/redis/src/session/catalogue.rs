//! What the table of commands tells clients: COMMAND and HELP.

use crate::commands::{self, Command, Effect, Handler, Keys};
use crate::error::{CommandError, Outcome};
use crate::resp::Reply;

/// There is no DOCS, which makes redis-cli fall back on its built-in help.
pub(super) fn command(name: &str, args: &[&[u8]], reply: &mut Reply) -> Outcome {
    match name {
        "command|count" => reply.count(Command::all().count()),
        "command|list" => reply.bulks(&Vec::from_iter(Command::all().map(|it| it.name))),
        "command|getkeys" => reply.bulks(&keys(args)?),
        _ if args.is_empty() => {
            reply.array(Command::all().count());
            Command::all().for_each(|command| describe(command, reply));
        }
        _ => {
            reply.array(args.len());
            for name in args {
                match commands::find(name) {
                    Some(command) => describe(command, reply),
                    None => reply.null(),
                }
            }
        }
    }
    Ok(())
}

fn keys<'a>(words: &[&'a [u8]]) -> Result<Vec<&'a [u8]>, CommandError> {
    commands::find(words[0]).ok_or(CommandError::new("ERR Invalid command specified"))?;
    let command = Command::resolve(words)
        .map_err(|_| CommandError::new("ERR Invalid number of arguments specified for command"))?;
    let is_count_of_keys = |at: usize| {
        commands::integer(words[at]).is_ok_and(|it| (1..(words.len() - at) as i64).contains(&it))
    };
    match command.keys {
        Keys::None | Keys::Whole | Keys::Channels { .. } => {
            Err(CommandError::new("ERR The command has no key arguments"))
        }
        Keys::Counted { at, .. } if !is_count_of_keys(at) => match command.handler {
            Handler::Script(_) => Ok(Vec::new()),
            _ => Err(CommandError::new("ERR Invalid arguments specified for command")),
        },
        keys => Ok(keys.among(words).to_vec()),
    }
}

fn describe(command: &Command, reply: &mut Reply) {
    let (positions, are_movable) = match command.keys {
        Keys::Range(positions) => (positions, false),
        Keys::Sort | Keys::Counted { stores: true, .. } => ([1; 3], true),
        Keys::Streams | Keys::Counted { .. } => ([0; 3], true),
        Keys::None | Keys::Whole | Keys::Channels { .. } => ([0; 3], false),
    };
    let flags = [
        ("write", command.writes_data()),
        ("readonly", matches!(command.handler, Handler::Read(_))),
        ("denyoom", command.effect == Effect::Grow),
        ("pubsub", matches!(command.keys, Keys::Channels { .. })),
        ("blocking", command.is_blocking),
        ("movablekeys", are_movable),
    ];
    let flags =
        Vec::from_iter(flags.into_iter().filter_map(|(flag, is_set)| is_set.then_some(flag)));
    reply.array(10);
    reply.bulk(command.name);
    reply.integer(command.arity.into());
    reply.set(flags.len());
    flags.iter().for_each(|flag| reply.status(flag));
    positions.iter().for_each(|&position| reply.integer(position.into()));
    // Categories, tips and key specifications.
    (0..3).for_each(|_| reply.set(0));
    reply.array(command.subcommands().len());
    command.subcommands().iter().for_each(|it| describe(it, reply));
}

/// `name` is that of a family's HELP.
pub(super) fn help(name: &str, reply: &mut Reply) {
    let family = name.split('|').next().and_then(|it| commands::find(it.as_bytes()));
    let members = family.map(Command::subcommands).unwrap_or_default();
    reply.array(members.len());
    members.iter().for_each(|it| reply.status(&it.name.replace('|', " ").to_uppercase()));
}
