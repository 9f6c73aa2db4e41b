//! A session's part of ACLs. It checks the commands that it answers or queues itself, against its member's copy of
//! the user. The keyspace checks all others, at their place in the log.

use std::sync::Arc;
use std::time::Duration;

use hedgerow_machine::Version;

use super::client::{Action, Client};
use super::greeting::{Login, Verdict};
use super::server_commands;
use crate::budget::Budget;
use crate::commands::{Command, catalogue, integer};
use crate::denials::{Context, Refusal};
use crate::error::{CommandError, Outcome};
use crate::keyspace::DbIndex;
use crate::permissions::{Denial, NO_AUTH, Reason, Request};
use crate::resp::Reply;
use crate::users::{DEFAULT_USER, User, UserId, Users};

/// How many entries ACL LOG shows unless it is given a number.
const SHOWN_ENTRIES: usize = 10;

impl Client {
    pub(super) fn must_log_in(&self) -> bool {
        self.rights.is_none() || (self.user() == 0 && self.server.requires_auth)
    }

    /// The user that it acts as, once it has been admitted.
    pub(super) fn rights(&self) -> &Arc<User> {
        self.rights.as_ref().unwrap_or(Users::anybody())
    }

    /// Whether it may see and end the connections of that user.
    pub(super) fn oversees(&self, user: UserId) -> bool {
        user == self.user() || self.rights().is_administrator
    }

    /// Takes what its member now knows of its user.
    pub(super) fn follow_user(&mut self) {
        if let Some(latest) = self.server.registry.user(self.user()) {
            self.rights = latest;
        }
    }

    /// A check that takes too long is left to the keyspace. Only commands that go there have keys.
    pub(super) fn permit(
        &self,
        command: &Command,
        words: &[&[u8]],
        queued_in: Option<DbIndex>,
        now: Duration,
    ) -> Outcome {
        let db = queued_in.unwrap_or(self.db());
        let (request, user) =
            (Request { command, words, db, version: Version::LATEST }, self.rights());
        let Ok(Some(denial)) = user.denial_of(request, &Budget::for_session()) else {
            return Ok(());
        };
        let context = if queued_in.is_some() { Context::Transaction } else { Context::Alone };
        self.observer().log_refusal(Refusal::new(denial, context, &user.name), now);
        Err(denial.error(user))
    }

    /// Without users, the default one takes any password, as in Redis.
    pub(super) fn log_in(
        &mut self,
        command: &str,
        Login { user: name, .. }: Login,
        now: Duration,
    ) -> Outcome {
        // On such a port a default user without a password must not let everybody in.
        let is_barred = |user: &User| {
            self.server.requires_auth && user.name == DEFAULT_USER && user.passwords.takes_any
        };
        match self.verdict.take() {
            Some(Verdict::Granted(user))
                if !is_barred(&user) && self.server.registry.log_in(&self.mailbox, &user) =>
            {
                self.set_user(user.id, user);
                self.rest_tracking_on_user();
                Ok(())
            }
            Some(Verdict::NoUsers) if name == DEFAULT_USER && !self.server.requires_auth => {
                self.log_out();
                Ok(())
            }
            Some(Verdict::Granted(_) | Verdict::NoUsers | Verdict::Denied) => {
                let denial =
                    Denial { reason: Reason::Login, position: 0, object: command.as_bytes() };
                self.observer().log_refusal(Refusal::new(denial, Context::Alone, &name), now);
                Err(denial.error(self.rights()))
            }
            Some(Verdict::Unavailable) | None => {
                Err(CommandError::new("CLUSTERDOWN no quorum answered in time"))
            }
        }
    }

    pub(super) fn log_out(&mut self) {
        {
            let mut profile = self.mailbox.profile();
            profile.user = None;
            profile.user_id = 0;
        }
        self.set_user(0, Users::anybody().clone());
    }

    /// A proxy has no keyspace to tell it that a user has gone, so it learns that from the reply to
    /// a request of `user`. The client may have logged in as another since it sent that request.
    pub(super) fn log_out_if_refused(&mut self, user: UserId, reply: &[u8]) {
        let is_refused = reply.strip_prefix(b"-").is_some_and(|it| it.starts_with(NO_AUTH.text()));
        if is_refused && user == self.user() && !self.server.registry.has_keyspace() {
            self.rights = None;
        }
    }

    /// The subcommands of ACL that concern only this member.
    pub(super) fn acl(
        &mut self,
        name: &str,
        args: &[&[u8]],
        now: Duration,
        reply: &mut Reply,
    ) -> Outcome {
        match (name, args) {
            ("acl|cat", _) => catalogue::categories(args, reply)?,
            ("acl|genpass", _) => server_commands::make_password(&self.server, args, reply)?,
            ("acl|whoami", _) => reply.bulk(self.mailbox.profile().user()),
            ("acl|save", _) => reply.ok(),
            ("acl|load", _) => {
                return Err(CommandError::new(
                    "ERR This instance is not configured to use an ACL file. `hedgerow user load` reads one for the whole cluster.",
                ));
            }
            ("acl|log", [word]) if word.eq_ignore_ascii_case(b"RESET") => {
                self.act(Action::ResetDenials(self.rights().clone()));
                reply.ok();
            }
            ("acl|log", [] | [_]) => {
                let count = args.first().map(|word| integer(word)).transpose()?;
                let count = count.map_or(SHOWN_ENTRIES, |it| it.max(0) as usize);
                let date = self.server.date(now);
                self.server.registry.statistics().denial_log.show(
                    self.rights(),
                    count,
                    date,
                    reply,
                );
            }
            _ => return Err(CommandError::subcommand_syntax(name)),
        }
        Ok(())
    }
}
