//! Checking a command's rights, and telling its session what has been refused.

use super::{Halt, Interpreter, Setting};
use crate::budget::Budget;
use crate::commands::{Command, Handler, SessionCommand};
use crate::denials::{Context, Refusal};
use crate::error::{CommandError, Outcome};
use crate::outlet::REFUSALS_MAX;
use crate::permissions::{NO_AUTH, Request};

const TOO_LARGE: CommandError = CommandError::new(
    "ERR a long transaction cannot change users, the quota or eviction, and has changed nothing",
);

impl Interpreter<'_> {
    pub(super) fn request<'w, 'a>(
        &self,
        command: &'w Command,
        words: &'w [&'a [u8]],
    ) -> Request<'w, 'a> {
        Request { command, words, db: self.caller.db, version: self.setting.version }
    }

    #[inline]
    pub(super) fn permit(
        &mut self,
        request: Request<'_, '_>,
        context: Context,
        budget: &Budget,
    ) -> Outcome {
        let Some(user) = self.user else { return Err(NO_AUTH) };
        match user.denial_of(request, budget) {
            // Its change would be made much later, when the user may have lost the right.
            Ok(None) if self.is_on_worker() && request.administers() => {
                self.break_off(Halt::Failed(TOO_LARGE))
            }
            Ok(None) => Ok(()),
            Ok(Some(denial)) => {
                if self.refusals.len() < REFUSALS_MAX {
                    self.refusals.push(Refusal::new(denial, context, &user.name));
                }
                Err(denial.error(user))
            }
            Err(error) => self.on_error(error, budget),
        }
    }

    /// Finds the command of an item, and checks its rights and the quota.
    #[inline]
    pub(super) fn admit(
        &mut self,
        words: &[&[u8]],
        context: Context,
        budget: &Budget,
    ) -> Result<&'static Command, CommandError> {
        let Setting { policy, version, .. } = self.setting;
        let command = Command::resolve_at(words, version)?;
        match command.handler {
            // They carry the reply to some other command, whose rights the session has checked.
            Handler::Session(SessionCommand::Echo | SessionCommand::Auth) => {
                _ = self.user.ok_or(NO_AUTH)?
            }
            _ => self.permit(self.request(command, words), context, budget)?,
        }
        self.check_follower(command)?;
        policy.check_quota(command.effect).map(|()| command)
    }

    /// Refuses a write while an import follows another server, unless it is the import's.
    #[inline]
    pub(super) fn check_follower(&self, command: &Command) -> Outcome {
        match &self.keyspace().metadata.follower {
            Some(follower) => follower.admit(command, self.caller.connection),
            None => Ok(()),
        }
    }

    /// Only the member that has the connection finds its outlet.
    #[cold]
    pub(super) fn report_refusals(&mut self) {
        if let Some(outlet) = self.keyspace().slow_commands.outlet_of(self.caller.connection) {
            outlet.add_refusals(std::mem::take(&mut self.refusals));
        }
    }
}
