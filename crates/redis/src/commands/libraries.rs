//! Keeping libraries of functions.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;

use super::Call;
use super::words::keyword;
use crate::error::{CommandError, Outcome};
use crate::keyspace::{Keyspace, Libraries};
use crate::library::{self, Library};
use crate::rdb::{self, Reader};
use crate::resp::Reply;
use crate::{glob, lua};

/// Libraries are part of every snapshot.
const LIBRARIES_BYTES_MAX: usize = 16 << 20;

const TOO_LARGE: CommandError = CommandError::new("OOM the libraries would take over 16 MiB");

fn exists_already(name: &str) -> CommandError {
    format!("ERR Library '{name}' already exists").into()
}

fn compile(code: &[u8], call: Call<'_>) -> Result<Library, CommandError> {
    let digest = lua::sha1(code);
    let functions = lua::load((code, &digest, true), call.budget)?;
    Ok(Library { code: Bytes::copy_from_slice(code), digest, functions })
}

/// Refuses `new` libraries that clash with each other or with the `kept` ones, or do not fit beside those.
fn check_together<'a>(
    kept: impl Iterator<Item = &'a Library>,
    new: impl Iterator<Item = &'a Library>,
) -> Outcome {
    let (mut names, mut bytes) = (BTreeSet::new(), 0);
    for library in kept.chain(new) {
        if let Some((_, taken)) = library.functions.iter().find(|(name, _)| !names.insert(*name)) {
            return Err(format!("ERR Function {} already exists", taken.name).into());
        }
        bytes += postcard::experimental::serialized_size(library).unwrap_or(0);
    }
    (bytes <= LIBRARIES_BYTES_MAX).then_some(()).ok_or(TOO_LARGE)
}

pub(super) fn load_library(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (code, options) = call.args.split_last().expect("the arity has been checked");
    if let Some(option) = options.iter().find(|it| !it.eq_ignore_ascii_case(b"REPLACE")) {
        return Err(CommandError::quoting("ERR Unknown option given: ", option, ""));
    }
    let (name, libraries) = (library::library_name(code)?, &mut keyspace.metadata.libraries);
    if options.is_empty() && libraries.contains_key(&name) {
        return Err(exists_already(&name));
    }
    let library = compile(code, call)?;
    check_together(
        libraries.iter().filter(|it| *it.0 != name).map(|it| it.1),
        [&library].into_iter(),
    )?;
    reply.bulk(&name);
    Arc::make_mut(libraries).insert(name, library);
    Ok(())
}

pub(super) fn dump(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let libraries = &keyspace.metadata.libraries;
    call.budget.spend(libraries.values().map(|it| it.code.len()).sum::<usize>() / 4)?;
    reply.bulk(rdb::payload(call.date_offset, |writer| {
        libraries.values().for_each(|library| writer.library(&library.code))
    }));
    Ok(())
}

pub(super) fn restore(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let policy = match call.args {
        [_] => keyword(b"APPEND"),
        [_, policy] => keyword(policy),
        _ => return Err(CommandError::subcommand_syntax(call.name)),
    };
    if !matches!(&policy[..], b"APPEND" | b"REPLACE" | b"FLUSH") {
        return Err(CommandError::new(
            "ERR Wrong restore policy given, value should be either FLUSH, APPEND or REPLACE.",
        ));
    }
    let body = &mut rdb::open(call.args[0])?;
    let (mut reader, mut new, mut bytes) = (Reader::new(body, call.budget), Libraries::new(), 0);
    while !reader.is_at_end() {
        if reader.byte()? != rdb::tag::LIBRARY {
            return Err(CommandError::new("ERR given type is not a function"));
        }
        let code = reader.element()?;
        bytes += code.len();
        if bytes > LIBRARIES_BYTES_MAX {
            return Err(TOO_LARGE);
        }
        let name = library::library_name(&code)?;
        if new.contains_key(&name) {
            return Err(exists_already(&name));
        }
        new.insert(name, compile(&code, call)?);
    }
    let libraries = &mut keyspace.metadata.libraries;
    if let Some(name) =
        new.keys().find(|&name| &policy[..] == b"APPEND" && libraries.contains_key(name))
    {
        return Err(format!("ERR Library {name} already exists").into());
    }
    let kept =
        libraries.iter().filter(|(name, _)| &policy[..] != b"FLUSH" && !new.contains_key(*name));
    check_together(kept.clone().map(|it| it.1), new.values())?;
    let mut all = Libraries::from_iter(kept.map(|(name, library)| (name.clone(), library.clone())));
    all.append(&mut new);
    *libraries = all.into();
    reply.ok();
    Ok(())
}

pub(super) fn delete_library(
    keyspace: &mut Keyspace,
    call: Call<'_>,
    reply: &mut Reply,
) -> Outcome {
    let name = library::name(call.args[0]).unwrap_or_default();
    let removed = Arc::make_mut(&mut keyspace.metadata.libraries).remove(&name);
    removed.map(|_| reply.ok()).ok_or(CommandError::new("ERR Library not found"))
}

pub(super) fn list_libraries(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (mut with_code, mut pattern, mut words) = (false, None, call.args.iter());
    while let Some(word) = words.next() {
        match &keyword(word)[..] {
            b"WITHCODE" if !with_code => with_code = true,
            b"LIBRARYNAME" if pattern.is_none() => {
                pattern = Some(
                    words
                        .next()
                        .ok_or(CommandError::new("ERR library name argument was not given"))?
                        .to_ascii_lowercase(),
                );
            }
            _ => return Err(CommandError::quoting("ERR Unknown argument ", word, "")),
        }
    }
    let (pattern, mut shown) = (pattern.unwrap_or(b"*".into()), Vec::new());
    for entry @ (name, _) in keyspace.metadata.libraries.iter() {
        shown.extend(
            glob::matches((&pattern, name.to_ascii_lowercase().as_bytes()), 0, call.budget)?
                .then_some(entry),
        );
    }
    reply.array(shown.len());
    for (name, library) in shown {
        reply.map(3 + usize::from(with_code));
        reply.field("library_name").bulk(name);
        reply.field("engine").bulk("LUA");
        reply.field("functions").array(library.functions.len());
        for function in library.functions.values() {
            reply.map(3);
            reply.field("name").bulk(&function.name);
            reply.field("description").bulk_or_null(function.description.as_deref());
            reply.field("flags").set(function.flags.names().len());
            function.flags.names().into_iter().for_each(|flag| reply.status(flag));
        }
        if with_code {
            reply.field("library_code").bulk(&library.code);
        }
    }
    Ok(())
}

pub(super) fn library_stats(keyspace: &Keyspace, _: Call<'_>, reply: &mut Reply) -> Outcome {
    let libraries = &keyspace.metadata.libraries;
    reply.map(2);
    reply.field("running_script").null();
    reply.field("engines").map(1);
    reply.field("LUA").map(2);
    reply.field("libraries_count").count(libraries.len());
    reply.field("functions_count").count(libraries.values().map(|it| it.functions.len()).sum());
    Ok(())
}
