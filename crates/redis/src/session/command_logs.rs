//! SLOWLOG, COMMANDLOG and LATENCY. A client sees, and may reset, only the log entries of its own user.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use hedgerow_machine::SlowRequest;

use super::client::{Action, Client};
use crate::commands::{find_by_full_name, integer, keyword};
use crate::error::{CommandError, Outcome};
use crate::resp::Reply;
use crate::settings::Number;
use crate::statistics::{Delays, LogKind};

const DEFAULT_COUNT: usize = 10;

/// The one kind of event whose latency is kept.
const EVENT: &str = "command";

const GRAPH_ROWS: u64 = 4;

impl Client {
    pub(super) fn command_log(&mut self, name: &str, args: &[&[u8]], reply: &mut Reply) -> Outcome {
        let count = match (name, args) {
            ("slowlog|get", [_, _, ..]) => return Err(CommandError::subcommand_syntax(name)),
            ("slowlog|get" | "commandlog|get", [count, ..]) => wanted_count(count)?,
            _ => DEFAULT_COUNT,
        };
        let kind = match args
            .last()
            .filter(|_| name.starts_with("commandlog"))
            .map(|word| keyword(word))
            .as_deref()
        {
            None | Some(b"SLOW") => LogKind::Slow,
            Some(b"LARGE-REQUEST") => LogKind::LargeRequest,
            Some(b"LARGE-REPLY") => LogKind::LargeReply,
            _ => {
                return Err(CommandError::new(
                    "ERR type should be one of the following: slow, large-request, large-reply",
                ));
            }
        };
        let requests = self.server.registry.statistics().log(kind).of_user(self.user());
        if name.ends_with("len") {
            reply.count(requests.len());
        } else if name.ends_with("reset") {
            self.act(Action::ResetLog(kind, self.user()));
            reply.ok();
        } else {
            reply.array(requests.len().min(count));
            requests.iter().take(count).for_each(|request| show(request, kind, reply));
        }
        Ok(())
    }

    pub(super) fn latency(&mut self, name: &str, args: &[&[u8]], reply: &mut Reply) -> Outcome {
        let (delays, threshold) = {
            let statistics = self.server.registry.statistics();
            (statistics.delays.clone(), statistics.settings[Number::LatencyMillis])
        };
        let Delays { latest, longest_millis, total_millis, count } = &delays;
        let is_named = args.is_empty() || args.contains(&EVENT.as_bytes());
        match (name, latest.back().filter(|_| is_named)) {
            ("latency|histogram", _) => self.histograms(args, reply),
            ("latency|reset", last) => {
                last.into_iter().for_each(|_| self.act(Action::ResetDelays));
                reply.count(last.is_some().into());
            }
            ("latency|doctor", None) if threshold == 0 => {
                reply.text("No delays are kept. `CONFIG SET latency-monitor-threshold MILLISECONDS` turns that on.\n")
            }
            ("latency|doctor", None) => reply.text(&format!("No command has taken {threshold} ms on this member.\n")),
            ("latency|doctor", Some(_)) => reply.text(&format!(
                "Commands were delayed {count} times on this member, by {} ms on average and by {longest_millis} ms at most. \
                 That includes the wait for a quorum. `hedgerow status` shows each member's disk and links, and SLOWLOG GET \
                 the large commands.\n",
                total_millis / count
            )),
            ("latency|graph", None) => return Err(CommandError::quoting("ERR No samples available for event '", args[0], "'")),
            ("latency|graph", Some(_)) => reply.text(&graph(&delays)),
            ("latency|latest", Some(last)) => {
                reply.array(1);
                reply.array(6);
                reply.bulk(EVENT);
                [last.second, last.millis, *longest_millis, *total_millis, *count].into_iter().for_each(|it| reply.count(it as usize));
            }
            (_, Some(_)) => {
                reply.array(latest.len());
                for delay in latest {
                    reply.array(2);
                    [delay.second, delay.millis].into_iter().for_each(|it| reply.count(it as usize));
                }
            }
            (_, None) => reply.array(0),
        }
        Ok(())
    }

    /// The buckets end at powers of two.
    fn histograms(&self, names: &[&[u8]], reply: &mut Reply) {
        let named = names.iter().filter_map(|name| find_by_full_name(name));
        let wanted = std::collections::BTreeSet::from_iter(
            named.flat_map(|it| [it].into_iter().chain(it.subcommands())).map(|it| it.name),
        );
        let mut commands =
            BTreeMap::from_iter(self.server.registry.statistics().counts.commands.clone());
        commands
            .retain(|name, counts| counts.calls > 0 && (names.is_empty() || wanted.contains(name)));
        reply.map(commands.len());
        for (name, counts) in commands {
            let buckets = BTreeMap::from_iter(
                counts
                    .latencies
                    .cumulative()
                    .map(|(micros, calls)| (micros.next_power_of_two(), calls)),
            );
            reply.field(name).map(2);
            reply.field("calls").count(counts.calls as usize);
            reply.field("histogram_usec").map(buckets.len());
            buckets
                .into_iter()
                .flat_map(<[u64; 2]>::from)
                .for_each(|number| reply.count(number as usize));
        }
    }
}

/// A column for each second that had a delay.
fn graph(Delays { latest, longest_millis, .. }: &Delays) -> String {
    let highest = latest.iter().map(|it| it.millis).max().unwrap_or(0);
    let lowest = latest.iter().map(|it| it.millis).min().unwrap_or(0);
    let row = |level: u64| {
        let marks = latest
            .iter()
            .map(|it| if it.millis * GRAPH_ROWS > highest * level { '#' } else { ' ' });
        String::from_iter(marks.chain(['\n']))
    };
    let heading = format!(
        "{EVENT} - high {highest} ms, low {lowest} ms (all time high {longest_millis} ms)\n"
    );
    (0..GRAPH_ROWS).rev().map(row).fold(heading, |all, row| all + &row)
}

fn wanted_count(word: &[u8]) -> Result<usize, CommandError> {
    match integer(word) {
        Ok(-1) => Ok(usize::MAX),
        Ok(count @ 0..) => Ok(count as usize),
        _ => Err(CommandError::new("ERR count should be greater than or equal to -1")),
    }
}

fn show(
    SlowRequest { id, began, duration, bytes, summary, client }: &SlowRequest,
    kind: LogKind,
    reply: &mut Reply,
) {
    reply.array(6);
    reply.integer(*id as i64);
    reply.integer(began.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64);
    reply.count(if kind == LogKind::Slow { duration.as_micros() as usize } else { *bytes });
    reply.bulks(&summary.words);
    reply.bulk(&client.address);
    reply.bulk(&client.name);
}
