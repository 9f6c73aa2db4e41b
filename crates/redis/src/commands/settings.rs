//! The keyspace's part of CONFIG. The session has seen to the settings that are not replicated.

use super::Call;
use crate::error::{CommandError, Outcome};
use crate::keyspace::Keyspace;
use crate::resp::Reply;
use crate::settings::Update;
use crate::slow_commands::Abort;

pub(super) fn set(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (old, (pairs, [])) = (keyspace.metadata.settings, call.args.as_chunks()) else {
        return Err(CommandError::SYNTAX);
    };
    let Update { settings: new, quota } = Update::of(old, pairs)?;
    keyspace.metadata.requested_quota = quota.or(keyspace.metadata.requested_quota);
    keyspace.metadata.settings = new;
    keyspace.follow_settings();
    // A worker lists the notifications that were wanted when it began, so it must begin again.
    if new.notifications != old.notifications && !keyspace.is_of_a_worker() {
        let writers = keyspace.metadata.reservations.running(|it| !it.claim.keys.is_empty());
        writers.into_iter().for_each(|id| keyspace.abort(id, Abort::Lapsed, call.now));
    }
    reply.ok();
    Ok(())
}
