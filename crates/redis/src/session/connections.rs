//! CLIENT. A client sees, and may act on, only the connections of its own user to its own member. An administrator
//! sees those of all users.

use std::sync::Arc;
use std::time::Duration;

use super::client::{Action, Client, Replies};
use super::filters::Filters;
use super::greeting::{check_name_length, client_name, printable};
use crate::commands::{integer, keyword};
use crate::error::{CommandError, Outcome};
use crate::registry::{Activity, Mailbox, Pause, Unblocking};
use crate::resp::Reply;

pub(super) fn is_on(word: &[u8]) -> Result<bool, CommandError> {
    match &keyword(word)[..] {
        b"ON" => Ok(true),
        b"OFF" => Ok(false),
        _ => Err(CommandError::SYNTAX),
    }
}

impl Client {
    pub(super) fn client(
        &mut self,
        name: &str,
        args: &[&[u8]],
        now: Duration,
        reply: &mut Reply,
    ) -> Outcome {
        match name {
            "client|id" => reply.count(self.id as usize),
            "client|info" => reply.text(&self.mailbox.profile().line(now)),
            "client|getname" => reply.bulk_or_null(
                Some(self.mailbox.profile().choices.name.as_bytes()).filter(|it| !it.is_empty()),
            ),
            "client|list" => self.list(args, now, reply)?,
            "client|kill" => self.kill(args, now, reply)?,
            "client|unblock" => self.unblock(args, reply)?,
            "client|reply" => self.choose_replies(args[0], reply)?,
            "client|getredir" | "client|trackinginfo" => self.show_tracking(name, reply),
            _ => {
                match name {
                    "client|pause" => self.pause(args, now)?,
                    "client|unpause" => self.act(Action::Unpause(self.user())),
                    "client|tracking" => self.choose_tracking(args)?,
                    "client|caching" => self.choose_caching(args[0])?,
                    _ => self.choose(name, args)?,
                }
                reply.ok();
            }
        }
        Ok(())
    }

    fn choose(&mut self, name: &str, args: &[&[u8]]) -> Outcome {
        let choices = &mut self.mailbox.profile().choices;
        match (name, args) {
            ("client|setname", [name]) => choices.name = client_name(name)?,
            ("client|setinfo", [attribute, value]) => {
                let field = match &keyword(attribute)[..] {
                    b"LIB-NAME" => &mut choices.library_name,
                    b"LIB-VER" => &mut choices.library_version,
                    _ => {
                        return Err(CommandError::quoting(
                            "ERR Unrecognized option '",
                            attribute,
                            "'",
                        ));
                    }
                };
                check_name_length(value)?;
                let refusal = " cannot contain spaces, newlines or special characters.";
                *field = printable(value)
                    .ok_or_else(|| CommandError::quoting("ERR ", attribute, refusal))?;
            }
            ("client|capa", _) => {
                choices.follows_redirects |=
                    args.iter().any(|it| it.eq_ignore_ascii_case(b"REDIRECT"))
            }
            ("client|no-evict", [mode]) => choices.is_no_evict = is_on(mode)?,
            ("client|no-touch", [mode]) => choices.is_no_touch = is_on(mode)?,
            (_, [mode]) if !mode.eq_ignore_ascii_case(b"OFF") => {
                return Err(CommandError::new("ERR Server is not in import mode"));
            }
            _ => {}
        }
        Ok(())
    }

    fn choose_replies(&mut self, mode: &[u8], reply: &mut Reply) -> Outcome {
        self.replies = match (&keyword(mode)[..], self.replies) {
            (b"ON", _) => Replies::On,
            (b"OFF", _) | (b"SKIP", Replies::Off) => Replies::Off,
            (b"SKIP", _) => Replies::SkipNext,
            _ => return Err(CommandError::SYNTAX),
        };
        if self.replies == Replies::On {
            reply.ok();
        }
        Ok(())
    }

    /// Only an administrator learns which users there are. One that was removed may still have connections.
    fn filters<'a>(&self, words: &[&'a [u8]], now: Duration) -> Result<Filters<'a>, CommandError> {
        let filters = Filters::parse(words, now)?;
        let registry = &self.server.registry;
        let is_connected = |name: &[u8]| {
            registry.connections().iter().any(|it| it.profile().user().as_bytes() == name)
        };
        match filters.users.iter().find(|name| registry.lacks_user(name) && !is_connected(name)) {
            Some(name) if self.rights().is_administrator => {
                Err(CommandError::quoting("ERR No such user '", name, "'"))
            }
            _ => Ok(filters),
        }
    }

    fn fellows(&self, filters: &Filters<'_>, skips_caller_by_default: bool) -> Vec<Arc<Mailbox>> {
        let skipped = filters.skips_caller.unwrap_or(skips_caller_by_default).then_some(self.id);
        let mut all = self.server.registry.connections();
        all.retain(|it| {
            let profile = it.profile();
            self.oversees(profile.user_id) && Some(profile.id) != skipped && filters.admit(&profile)
        });
        all
    }

    fn list(&self, args: &[&[u8]], now: Duration, reply: &mut Reply) -> Outcome {
        let shown = self.fellows(&self.filters(args, now)?, false);
        reply.text(&String::from_iter(shown.iter().map(|it| it.profile().line(now))));
        Ok(())
    }

    fn kill(&mut self, args: &[&[u8]], now: Duration, reply: &mut Reply) -> Outcome {
        let victims = match args {
            [address] => self.fellows(&Filters::parse(&[b"ADDR", address], now)?, false),
            _ => self.fellows(&self.filters(args, now)?, true),
        };
        match args {
            [_] if victims.is_empty() => return Err(CommandError::new("ERR No such client")),
            [_] => reply.ok(),
            _ => reply.count(victims.len()),
        }
        self.act(Action::Kill(victims));
        Ok(())
    }

    fn unblock(&mut self, args: &[&[u8]], reply: &mut Reply) -> Outcome {
        let how = match args[1..] {
            [] | [_, _, ..] => Unblocking::Timeout,
            [how] if how.eq_ignore_ascii_case(b"TIMEOUT") => Unblocking::Timeout,
            [how] if how.eq_ignore_ascii_case(b"ERROR") => Unblocking::Error,
            [_] => {
                return Err(CommandError::new(
                    "ERR CLIENT UNBLOCK reason should be TIMEOUT or ERROR",
                ));
            }
        };
        let waiter = self.server.registry.connection(integer(args[0])? as u64).filter(|it| {
            let profile = it.profile();
            self.oversees(profile.user_id) && profile.is_on(Activity::Waiting)
        });
        reply.count(waiter.is_some().into());
        waiter.into_iter().for_each(|waiter| self.act(Action::Unblock(waiter, how)));
        Ok(())
    }

    fn pause(&mut self, args: &[&[u8]], now: Duration) -> Outcome {
        let holds_reads = match args[1..] {
            [] => true,
            [mode] if matches!(&keyword(mode)[..], b"ALL" | b"WRITE") => {
                mode.eq_ignore_ascii_case(b"ALL")
            }
            [_] => return Err(CommandError::new("ERR CLIENT PAUSE mode must be WRITE or ALL")),
            _ => return Err(CommandError::subcommand_syntax("client|pause")),
        };
        let millis = integer(args[0]).map_err(|_| CommandError::BAD_TIMEOUT)?;
        let millis = u64::try_from(millis).map_err(|_| CommandError::NEGATIVE_TIMEOUT)?;
        self.act(Action::Pause {
            user: self.user(),
            pause: Pause { until: now + Duration::from_millis(millis), holds_reads },
            now,
        });
        Ok(())
    }
}
