//! SLOWLOG. A client sees, and may reset, only the entries of its own user.

use std::time::UNIX_EPOCH;

use hedgerow_machine::SlowRequest;

use super::client::Client;
use crate::commands::integer;
use crate::error::{CommandError, Outcome};
use crate::resp::Reply;

const DEFAULT_COUNT: usize = 10;

impl Client {
    pub(super) fn slow_log(&mut self, name: &str, args: &[&[u8]], reply: &mut Reply) -> Outcome {
        let (log, user) = (&self.server.slow_log, self.user());
        match name {
            "slowlog|len" => reply.count(log.of_user(user).len()),
            "slowlog|reset" => {
                match &mut self.tentative {
                    Some(tentative) => tentative.resets_slow_log = true,
                    None => log.reset(user),
                }
                reply.ok();
            }
            _ => {
                let mut requests = log.of_user(user);
                requests.truncate(wanted_count(args)?);
                reply.array(requests.len());
                requests.iter().for_each(|request| show(request, reply));
            }
        }
        Ok(())
    }
}

fn wanted_count(args: &[&[u8]]) -> Result<usize, CommandError> {
    match args {
        [] => Ok(DEFAULT_COUNT),
        [count] => match integer(count) {
            Ok(-1) => Ok(usize::MAX),
            Ok(count @ 0..) => Ok(count as usize),
            _ => Err(CommandError::new("ERR count should be greater than or equal to -1")),
        },
        _ => Err(CommandError::arity("slowlog|get")),
    }
}

fn show(SlowRequest { id, began, duration, summary, client }: &SlowRequest, reply: &mut Reply) {
    reply.array(6);
    reply.integer(*id as i64);
    reply.integer(began.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64);
    reply.integer(duration.as_micros() as i64);
    reply.bulks(&summary.words);
    reply.bulk(&client.address);
    reply.bulk(&client.name);
}
