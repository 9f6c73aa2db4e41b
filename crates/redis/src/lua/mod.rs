//! Lua 5.1, made to give the same result on every member.
//!
//! Each run starts from the same bytes in an [`arena`], so nothing survives from one to the next,
//! and addresses, table order and the collector's timing are the same everywhere. One [`Budget`]
//! pays for instructions, memory and commands, so a script that is cut short ends at the same place
//! everywhere too. [`portable`] gives arithmetic one result on every machine.

mod arena;
mod frozen;
mod guards;
mod libraries;
mod meter;
mod native;
mod portable;
mod replies;
mod vm;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hedgerow_machine::Version;
use hedgerow_machine::memory::{Gathered, MemoryBudget};

use self::libraries::JsonInstances;
use self::meter::Meter;
use self::native::Reference;
use self::vm::{Image, Vm};
use crate::budget::{Budget, cost};
use crate::error::{CommandError, Outcome};
use crate::library::{Function, Invocation};
use crate::migration;
use crate::random::Random;
use crate::resp::{Protocol, Reply};

/// Beyond this, a thread forgets all that it has compiled.
static COMPILED_BYTES_MAX: AtomicUsize = AtomicUsize::new(128 << 20);

/// Many threads compile, so each may keep only one part in this many of the member's memory.
const MEMORY_PARTS_PER_THREAD: usize = 128;

/// Each run pays a share of compiling, since it must not matter whether this member has to.
const RUNS_PER_COMPILATION: usize = 256;

/// What a script wants done with a command.
#[derive(Clone, Copy)]
pub(crate) enum Intent {
    Run,
    /// The reply is 1 if its user may run it, and otherwise 0.
    CheckRights,
}

/// Takes the commands of a script.
pub(crate) type Host<'a> = &'a mut dyn FnMut(Intent, &[&[u8]], &mut Reply) -> Outcome;

/// By their names in lower case.
type Functions = BTreeMap<String, (Function, Reference)>;

/// What lives for one run, outside the arena.
struct Run<'a> {
    budget: &'a Budget,
    meter: Meter,
    /// There is none while a library is loaded.
    host: Option<RefCell<Host<'a>>>,
    /// The protocol of the replies that the script sees.
    protocol: Cell<Protocol>,
    random_state: Cell<u64>,
    /// Where the script was when it failed.
    line: Cell<Option<i32>>,
    functions: RefCell<Functions>,
    json: RefCell<JsonInstances>,
    /// What the arena has grown to.
    arena_memory: RefCell<Gathered>,
}

impl<'a> Run<'a> {
    fn new(budget: &'a Budget, host: Option<Host<'a>>, mut random: Random) -> Self {
        let (protocol, line, functions) = Default::default();
        Self {
            budget,
            meter: Meter::new(budget),
            host: host.map(RefCell::new),
            protocol,
            random_state: random.next().into(),
            line,
            functions,
            json: RefCell::default(),
            arena_memory: RefCell::default(),
        }
    }

    /// Charges for `steps`, and for the work that Lua has done since the last call.
    fn spend(&self, steps: usize) -> Outcome {
        self.meter.charge(self.budget);
        self.budget.spend(steps)
    }
}

/// A script that has been compiled, or a library that has also been run.
struct Compiled {
    code: Box<[u8]>,
    image: Image,
    chunk: Reference,
    functions: Functions,
    /// As a library's own code has left them.
    json: JsonInstances,
    steps: usize,
    /// It decides the libraries, and what counts as a step.
    version: Version,
}

/// It affects nothing but speed.
#[derive(Default)]
struct Cache {
    by_digest: foldhash::HashMap<String, Rc<Compiled>>,
    /// The digests of short scripts, by their code. Many clients send the code with each call.
    digests: foldhash::HashMap<Box<[u8]>, String>,
    bytes: usize,
}

impl Cache {
    fn make_room(&mut self, bytes: usize) {
        if self.bytes > COMPILED_BYTES_MAX.load(Relaxed) {
            *self = Self::default();
        }
        self.bytes += bytes;
    }
}

thread_local! {
    static MACHINE: RefCell<(Vm, Cache)> = {
        // Failing the script instead would make this member differ.
        let vm = Vm::new().unwrap_or_else(|error| panic!("{error}"));
        RefCell::new((vm, Cache::default()))
    };
}

/// Fails if this process would stop at the first script that any member is sent, because it cannot
/// map the memory or would compute other results than other members.
pub fn check_lua() -> io::Result<()> {
    Vm::new().map(drop)
}

/// Makes this process's caches of compiled scripts small enough for `memory`.
pub fn limit_script_caches(memory: &MemoryBudget) {
    COMPILED_BYTES_MAX.fetch_min(memory.total_bytes() / MEMORY_PARTS_PER_THREAD, Relaxed);
}

pub(crate) fn sha1(bytes: &[u8]) -> String {
    sha1_smol::Sha1::from(bytes).digest().to_string()
}

/// The [`sha1`] of a script's code. No script may be running on this thread.
pub(crate) fn digest_of_script(code: &[u8]) -> String {
    const CODE_BYTES_MAX: usize = 64 << 10;
    const OVERHEAD_BYTES: usize = 128;
    MACHINE.with_borrow_mut(|(_, cache)| {
        cache.digests.get(code).cloned().unwrap_or_else(|| {
            let digest = sha1(code);
            if code.len() <= CODE_BYTES_MAX {
                cache.make_room(code.len() + OVERHEAD_BYTES);
                cache.digests.insert(code.into(), digest.clone());
            }
            digest
        })
    })
}

fn compile(
    vm: &mut Vm,
    (code, is_library): (&[u8], bool),
    budget: &Budget,
) -> Result<Compiled, CommandError> {
    const TOO_LARGE: CommandError = CommandError::new("ERR the script is too large to compile");
    budget.spend(guards::parsing_steps(code)).map_err(|_| TOO_LARGE)?;
    let run = Run::new(budget, None, Random::default());
    // The line stays, so that errors have the right numbers.
    let first_line = if code.starts_with(b"#!") {
        code.iter().take_while(|&&it| it != b'\n').count()
    } else {
        0
    };
    let (name, refusal) = match is_library {
        true => (c"@user_function", "ERR Error compiling function: "),
        false => (c"@user_script", "ERR Error compiling script (new function): "),
    };
    let mut state = vm.start(None, &run);
    let chunk = state.load(&code[first_line..], name);
    // What Lua makes without credit is of no use.
    let has_lost = || run.spend(0).is_err() && budget.counts_lua_work();
    if has_lost() {
        return Err(TOO_LARGE);
    }
    let chunk =
        chunk.map_err(|why| CommandError::joining(&[refusal.as_bytes(), &why.into_message()]))?;
    let error = is_library.then(|| state.call(chunk, []).err()).flatten();
    if has_lost() || error.is_some() {
        let why = match error {
            Some(error) if !budget.is_spent() => error.into_error(),
            _ => b"ERR FUNCTION LOAD timeout".into(),
        };
        return Err(CommandError::joining(&[b"ERR Error registering functions: ", &why]));
    }
    let (image, functions) = (state.freeze(), run.functions.take());
    if is_library && functions.is_empty() {
        return Err(CommandError::new("ERR No functions registered"));
    }
    let (json, steps, version) = (run.json.take(), budget.spent(), budget.version());
    Ok(Compiled { code: code.into(), image, chunk, functions, json, steps, version })
}

/// Nothing that fails is kept, so every member charges `budget` the same for it.
fn with_compiled<T>(
    (code, digest, is_library): (&[u8], &str, bool),
    budget: &Budget,
    work: impl FnOnce(&mut Vm, &Compiled) -> Result<T, CommandError>,
) -> Result<T, CommandError> {
    MACHINE.with_borrow_mut(|(vm, cache)| {
        // Two texts can be made to share a SHA-1.
        let is_same = |it: &&Rc<Compiled>| {
            *it.code == *code
                && it.functions.is_empty() != is_library
                && it.version == budget.version()
        };
        if let Some(compiled) = cache.by_digest.get(digest).filter(is_same) {
            return work(vm, compiled);
        }
        let own = budget.for_compiling();
        let compiled = compile(vm, (code, is_library), &own);
        let compiled = Rc::new(compiled.inspect_err(|_| _ = budget.spend(own.spent()))?);
        cache.make_room(code.len() + compiled.image.len() + compiled.json.bytes());
        cache.by_digest.insert(digest.into(), compiled.clone());
        work(vm, &compiled)
    })
}

/// Compiles a script, or runs a library's code and returns the functions that it registers.
pub(crate) fn load(
    source: (&[u8], &str, bool),
    budget: &Budget,
) -> Result<BTreeMap<String, Function>, CommandError> {
    budget.spend(0)?;
    with_compiled(source, budget, |_, Compiled { functions, steps, .. }| {
        _ = budget.spend(*steps);
        Ok(functions.iter().map(|(name, it)| (name.clone(), it.0.clone())).collect())
    })
}

pub(crate) fn run(
    invocation: &Invocation<'_>,
    (host, budget, random): (Host<'_>, &Budget, Random),
    reply: &mut Reply,
) -> Outcome {
    let Invocation { code, digest, function, keys, args, .. } = invocation;
    let run = Run::new(budget, Some(host), random);
    let outcome = with_compiled((code, digest, function.is_some()), budget, |vm, compiled| {
        _ = budget.spend(compiled.steps / RUNS_PER_COMPILATION);
        _ = budget.spend(compiled.json.bytes() / cost::BYTES_PER_STEP);
        run.json.replace(compiled.json.clone());
        let mut state = vm.start(Some(&compiled.image), &run);
        let outcome = match function {
            Some(name) => {
                // A name may be made of an address, which another release can change.
                let found = compiled.functions.get(&name.to_ascii_lowercase());
                state.call(found.ok_or(CommandError::NO_FUNCTION)?.1, [keys, args])
            }
            None => state
                .define("KEYS", keys)
                .and_then(|()| state.define("ARGV", args))
                .and_then(|()| state.call(compiled.chunk, [])),
        };
        run.meter.charge(budget);
        Ok(outcome)
    })?;
    let (name, source) = function.as_ref().map_or((digest, "script"), |name| (name, "function"));
    let place = |line| match migration::follows_valkey(budget.version()) {
        true => format!(" script: on @user_{source}:{line}."),
        false => format!(" script: {name}, on @user_{source}:{line}."),
    };
    match outcome {
        _ if budget.is_spent() => Err(migration::SCRIPT_STOPPED),
        Ok(value) => {
            replies::write(&value, run.protocol.get(), reply);
            Ok(())
        }
        Err(error) => {
            let place = run.line.get().map(place).unwrap_or_default();
            Err(CommandError::joining(&[&error.into_error(), place.as_bytes()]))
        }
    }
}
