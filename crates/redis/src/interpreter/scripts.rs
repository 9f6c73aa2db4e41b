//! Running a script, and the commands that it calls.

use super::{Halt, Interpreter, Pace, Setting};
use crate::budget::Budget;
use crate::commands::{self, Call, Command, Effect, Handler, SessionCommand, catalogue, topology};
use crate::denials::Context;
use crate::error::{CommandError, Outcome};
use crate::keyspace::Access;
use crate::library::{Flags, Invocation};
use crate::lua::Intent;
use crate::permissions::NO_AUTH;
use crate::resp::Reply;
use crate::slow_commands::{Abort, NO_SERVER, Role, TIME_LIMIT};
use crate::{lua, migration};

const STEP_LIMIT: CommandError = CommandError::new(
    "ERR the script was stopped after 100,000,000 steps, and has changed nothing",
);

impl Interpreter<'_> {
    #[inline(never)]
    pub(super) fn run_script(
        &mut self,
        invocation: &Invocation<'_>,
        call: Call<'_>,
        reply: &mut Reply,
    ) -> Outcome {
        let flags = invocation.flags;
        let may_write = !(call.name.ends_with("_ro") || flags.is_some_and(Flags::forbid_writes));
        // One that declares its flags meets the quota now or never, and any other until it writes.
        if flags.is_some_and(|it| may_write && !it.ignore_quota()) {
            self.setting.policy.check_quota(Effect::Grow)?;
        }
        call.budget.spend(0)?;
        let (own_budget, listing) = match self.setting.pace {
            Pace::Inline => (None, None),
            Pace::ToTheEnd => (Some(Budget::limit(call.version)), None),
            Pace::OnWorker(cancellation) => {
                // The work of a reservation has been listed as a whole.
                let list =
                    || self.keyspace().slow_commands.begin(Role::Script, cancellation.clone());
                let budget = Budget::for_script_on_worker(cancellation, call.version);
                (Some(budget), self.confinement.is_none().then(list))
            }
        };
        let budget = own_budget.as_ref().unwrap_or(call.budget);
        let mut rights = ScriptRights { may_write, meets_quota: flags.is_none() };
        self.is_in_script = true;
        let mut host = |intent, words: &[&[u8]], reply: &mut Reply| {
            let outcome = match intent {
                Intent::Run => self.run_call(words, &mut rights, budget, reply),
                Intent::CheckRights => self.check_rights(words, budget, reply),
            };
            if self.halt.is_some() {
                budget.exhaust();
            }
            outcome
        };
        let outcome = lua::run(invocation, (&mut host, budget, call.random), reply);
        self.is_in_script = false;
        self.caller.db = call.db;
        if matches!(self.setting.pace, Pace::ToTheEnd) {
            _ = call.budget.spend(budget.spent());
        }
        if !budget.is_spent() || !migration::undoes_stopped_scripts(call.version) {
            return outcome;
        }
        self.break_off(match (self.setting.pace, budget.refusal()) {
            (Pace::Inline, _) => Halt::OverAllowance,
            (_, Some(refusal)) => Halt::Failed(refusal),
            (Pace::ToTheEnd, None) => Halt::Failed(STEP_LIMIT),
            (Pace::OnWorker(_), None) => {
                let abort = listing.and_then(|listing| listing.abort());
                Halt::Failed(abort.and_then(Abort::error).unwrap_or(TIME_LIMIT))
            }
        })
    }

    /// Answers `redis.acl_check_cmd`.
    fn check_rights(&self, words: &[&[u8]], budget: &Budget, reply: &mut Reply) -> Outcome {
        let Setting { policy, version, .. } = self.setting;
        let command = Command::resolve_at(words, version).map_err(|_| {
            CommandError::new("ERR Invalid command passed to server.acl_check_cmd()")
        })?;
        let denial =
            policy.user(self.caller.user)?.denial_of(self.request(command, words), budget)?;
        reply.integer(denial.is_none().into());
        Ok(())
    }

    /// Runs one `redis.call`.
    fn run_call(
        &mut self,
        words: &[&[u8]],
        rights: &mut ScriptRights,
        budget: &Budget,
        reply: &mut Reply,
    ) -> Outcome {
        let policy = self.setting.policy;
        let command = commands::callable_from_script(words, self.setting.version)?;
        self.permit(self.request(command, words), Context::Script, budget).map_err(|error| {
            CommandError::joining(&[b"ERR ACL failure in script: ", error.without_code()])
        })?;
        if command.writes_data() && !rights.may_write {
            return Err(CommandError::new(
                "ERR Write commands are not allowed from read-only scripts.",
            ));
        }
        self.check_follower(command)?;
        policy.check_quota(if rights.meets_quota { command.effect } else { Effect::None })?;
        rights.meets_quota &= !command.writes_data();
        match (command.handler, &words[1..]) {
            (Handler::Session(SessionCommand::Ping), []) => reply.status("PONG"),
            (Handler::Session(SessionCommand::Ping | SessionCommand::Echo), [word]) => {
                reply.bulk(word)
            }
            (Handler::Session(SessionCommand::Ping), _) => return Err(CommandError::arity("ping")),
            (Handler::Session(SessionCommand::Cluster), _) => {
                topology::cluster(command.name, &words[command.depth..], reply)?
            }
            (Handler::Session(SessionCommand::Wait), args) => topology::wait(args, reply)?,
            (Handler::Session(kind), _) if kind != SessionCommand::Select => {
                self.ask_server(kind, command, words, budget, reply)?
            }
            (Handler::Subcommands(_), _) => {
                self.ask_server(SessionCommand::Command, command, words, budget, reply)?
            }
            _ => {
                self.notify_of_misses(command, words)?;
                self.run_command(command, words, (budget, None), reply)?
            }
        }
        Ok(())
    }

    /// Runs a command whose reply differs between members or between releases. A script that every member runs must
    /// not see such a reply, so it is left to a worker, which runs it once.
    #[cold]
    fn ask_server(
        &mut self,
        kind: SessionCommand,
        command: &Command,
        words: &[&[u8]],
        budget: &Budget,
        reply: &mut Reply,
    ) -> Outcome {
        match (self.setting.pace, &self.access) {
            (Pace::Inline, _) => return self.break_off(Halt::OverAllowance),
            (Pace::ToTheEnd, Access::Write(_)) => return Err(NO_SERVER),
            _ => budget.spend(0)?,
        }
        let (name, args) = (command.name, &words[command.depth..]);
        match kind {
            SessionCommand::Command => catalogue::command(name, args, reply)?,
            SessionCommand::Help => catalogue::help(name, reply),
            SessionCommand::Lolwut => catalogue::lolwut(args, reply)?,
            _ => {
                let server = self.keyspace().slow_commands.server.get().ok_or(NO_SERVER)?;
                let user = self.setting.policy.users.get(self.caller.user).ok_or(NO_AUTH)?;
                server.answer((kind, name), args, (self.caller.user, user), reply)?
            }
        }
        Ok(())
    }
}

/// What a script's next command may do.
struct ScriptRights {
    may_write: bool,
    /// Whether the quota can still refuse it.
    meets_quota: bool,
}
