//! What a client says about itself, and CLIENT.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use super::client::Client;
use super::greeting::{check_name_length, client_name, printable};
use crate::commands::{integer, keyword};
use crate::error::{CommandError, Outcome};
use crate::registry::{Activity, Mailbox, Profile};
use crate::resp::Reply;

impl Profile {
    fn user(&self) -> &str {
        self.user.as_deref().unwrap_or("default")
    }

    fn kind(&self) -> &str {
        if self.activities[Activity::Listening as usize] { "PUBSUB" } else { "NORMAL" }
    }

    /// The value of one of CLIENT KILL's filters.
    fn attribute(&self, filter: &[u8]) -> Option<String> {
        let address = |it: Option<SocketAddr>| it.map(|it| it.to_string()).unwrap_or_default();
        Some(match &keyword(filter)[..] {
            b"ID" => self.id.to_string(),
            b"ADDR" => address(self.peer),
            b"LADDR" => address(self.local),
            b"USER" => self.user().into(),
            _ => return None,
        })
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, line: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, name, db, library_name, library_version, .. } = self;
        let [peer, local] =
            ["ADDR", "LADDR"].map(|it| self.attribute(it.as_bytes()).unwrap_or_default());
        let (user, resp) = (self.user(), self.protocol as u8);
        let flags =
            match [Activity::Waiting, Activity::Listening].map(|it| self.activities[it as usize]) {
                [true, true] => "Pb",
                [true, false] => "b",
                [false, true] => "P",
                [false, false] => "N",
            };
        writeln!(
            line,
            "id={id} addr={peer} laddr={local} name={name} flags={flags} db={db} user={user} \
             resp={resp} lib-name={library_name} lib-ver={library_version}"
        )
    }
}

impl Client {
    pub(super) fn client(&mut self, name: &str, args: &[&[u8]], reply: &mut Reply) -> Outcome {
        match name {
            "client|list" => return self.list(args, reply),
            "client|kill" => return self.kill(args, reply),
            _ => {}
        }
        let mut profile = self.mailbox.profile();
        match (name, args) {
            ("client|id", _) => reply.integer(profile.id as i64),
            ("client|info", _) => reply.text(&profile.to_string()),
            ("client|getname", _) => {
                reply.bulk_or_null(Some(profile.name.as_bytes()).filter(|it| !it.is_empty()))
            }
            ("client|setname", [name]) => {
                profile.name = client_name(name)?;
                reply.ok();
            }
            ("client|setinfo", [attribute, value]) => {
                let field = match &keyword(attribute)[..] {
                    b"LIB-NAME" => &mut profile.library_name,
                    b"LIB-VER" => &mut profile.library_version,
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
                reply.ok();
            }
            // NO-EVICT and NO-TOUCH, where nothing is ever evicted.
            (_, [mode]) if matches!(&keyword(mode)[..], b"ON" | b"OFF") => reply.ok(),
            _ => return Err(CommandError::SYNTAX),
        }
        Ok(())
    }

    /// A client sees, and may kill, only the connections of its own user. One that replaces that
    /// user has the same name, but another id.
    fn fellows(&self, is_wanted: impl Fn(&Profile) -> bool) -> Vec<Arc<Mailbox>> {
        let mut all = self.server.registry.connections();
        all.retain(|it| {
            let profile = it.profile();
            profile.user_id == self.user() && is_wanted(&profile)
        });
        all
    }

    fn list(&self, args: &[&[u8]], reply: &mut Reply) -> Outcome {
        let shown = match (args.first().map(|it| keyword(it)).as_deref(), args) {
            (None, _) => self.fellows(|_| true),
            (Some(b"TYPE"), [_, kind]) => {
                self.fellows(|it| it.kind().as_bytes() == &keyword(kind)[..])
            }
            (Some(b"ID"), [_, ids @ ..]) => {
                let ids = ids.iter().map(|it| integer(it)).collect::<Result<Vec<_>, _>>()?;
                self.fellows(|it| ids.contains(&(it.id as i64)))
            }
            _ => return Err(CommandError::SYNTAX),
        };
        reply.text(&String::from_iter(shown.iter().map(|it| it.profile().to_string())));
        Ok(())
    }

    fn kill(&mut self, args: &[&[u8]], reply: &mut Reply) -> Outcome {
        let filters = match args.as_chunks() {
            ([], [address]) => &[[&b"ADDR"[..], address]][..],
            (filters, [])
                if filters.iter().all(|[name, _]| Profile::default().attribute(name).is_some()) =>
            {
                filters
            }
            _ => return Err(CommandError::SYNTAX),
        };
        let own_id = self.mailbox.profile().id;
        let victims = self.fellows(|it| {
            it.id != own_id
                && filters.iter().all(|[name, value]| {
                    it.attribute(name).is_some_and(|it| it.as_bytes() == *value)
                })
        });
        match &mut self.tentative {
            Some(tentative) => tentative.victims.extend(victims.iter().cloned()),
            None => victims.iter().for_each(|it| it.kill()),
        }
        match args {
            [_] if victims.is_empty() => return Err(CommandError::new("ERR No such client")),
            [_] => reply.ok(),
            _ => reply.count(victims.len()),
        }
        Ok(())
    }
}
