//! Answering a script that asks about the server on which it runs.

use std::sync::{Arc, Weak};

use super::about::ServerInfo;
use super::client::Client;
use crate::commands::SessionCommand;
use crate::error::Outcome;
use crate::resp::Reply;
use crate::slow_commands::{NO_SERVER, ScriptServer};
use crate::users::{User, UserId};

/// No connection has it.
const SCRIPT_CLIENT_ID: u64 = u64::MAX;

impl ScriptServer for Weak<ServerInfo> {
    fn answer(
        &self,
        command: (SessionCommand, &str),
        args: &[&[u8]],
        (id, user): (UserId, &Arc<User>),
        reply: &mut Reply,
    ) -> Outcome {
        let server = self.upgrade().ok_or(NO_SERVER)?;
        let now = server.registry.statistics().latest_time;
        let mut client = Client::unlisted(SCRIPT_CLIENT_ID, server);
        client.set_user(id, user.clone());
        client.run(command, args, (reply, now))
    }
}
