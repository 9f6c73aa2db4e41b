use std::cmp::Reverse;
use std::time::{Duration, Instant};

use anyhow::ensure;
use bytesize::ByteSize;
use hedgerow::{Error, Member, MemoryStatus, Status};
use serde_json::json;

use crate::arguments;
use crate::output::{print_columns, say};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

const HALTED: &str = " has stopped applying ";

/// A member's largest clients are named once they hold one part in this many of what they may.
const NOTABLE_MEMORY_PARTS: u64 = 16;

pub(super) type Answer = (Member, Result<Status, Error>);

pub(crate) async fn run(arguments: arguments::Status) -> anyhow::Result<()> {
    let deadline = Instant::now() + Duration::from_secs(arguments.wait.unwrap_or(0).into());
    let mut answers = hedgerow::survey(&arguments.dir).await?;
    while !are_ready(&answers) && Instant::now() < deadline {
        tokio::time::sleep(POLL_INTERVAL).await;
        answers = hedgerow::survey(&arguments.dir).await?;
    }
    let statuses = || answers.iter().filter_map(|(_, answer)| answer.as_ref().ok());
    let freshest = freshest(&answers);
    let mut conflicts = Vec::from_iter(statuses().flat_map(|status| &status.conflicts));
    conflicts.sort_by_key(|conflict| &conflict.member);
    conflicts.dedup_by_key(|conflict| &conflict.member);
    let quorum = check_quorum(&answers);
    let mut troubles = Vec::from_iter(freshest.into_iter().flat_map(|status| &status.troubles));
    troubles.retain(|trouble| !trouble.contains(" signed two conflicting "));
    // Each member knows only of its own halt.
    troubles.retain(|trouble| !trouble.contains(HALTED));
    troubles.extend(statuses().flat_map(|it| &it.troubles).filter(|it| it.contains(HALTED)));
    troubles.extend(conflicts.iter().map(|conflict| &conflict.summary));

    if arguments.json {
        let members: Vec<_> = answers.iter().map(|answer| member_json(answer, freshest)).collect();
        let report = json!({
            "engine": freshest.map(|status| &status.engine),
            "epoch": freshest.map(|status| status.epoch),
            "cluster_version": freshest.map(|status| status.cluster_version),
            "version_held": freshest.map(|status| status.version_held),
            "leader": freshest.and_then(|status| status.leader.as_ref()),
            "applied": freshest.map(|status| status.applied),
            "refuses_writes": freshest.map(|status| status.refuses_writes),
            "quorum": quorum.is_ok(), "troubles": troubles, "conflicts": conflicts, "members": members,
        });
        say!("{report:#}");
    } else {
        print_table(&answers, freshest);
        troubles.iter().for_each(|trouble| say!("! {}", trouble.replace(char::is_control, " ")));
        statuses().for_each(print_large_commands);
        statuses().for_each(print_large_clients);
        if let Some(Status { cluster_version, .. }) = freshest.filter(|it| it.version_held) {
            say!(
                "The cluster is held at version {cluster_version}, until `hedgerow upgrade --release`."
            );
        }
    }
    quorum?;
    ensure!(statuses().any(|it| it.halt.is_none()), "every member has halted; see `hedgerow skip`");
    let is_repairing = |it: &Status| it.own().is_some_and(|own| own.repairing);
    ensure!(
        !statuses().all(is_repairing),
        "every member's store is damaged, and none has been able to repair it"
    );
    ensure!(!freshest.is_some_and(|it| it.refuses_writes), "writes that add data are refused");
    ensure!(arguments.wait.is_none() || are_ready(&answers), "not every member is ready");
    Ok(())
}

/// Fails unless a quorum of voters say that they have one.
pub(super) fn check_quorum(answers: &[Answer]) -> anyhow::Result<()> {
    let freshest = freshest(answers);
    let statuses = answers.iter().filter_map(|(_, answer)| answer.as_ref().ok());
    let in_quorum = statuses.filter(|status| status.quorum && is_voter(status)).count();
    let voters = answers.iter().filter(|(member, _)| !is_learner(member, freshest)).count();
    ensure!(
        in_quorum > voters / 2 && freshest.is_some_and(|it| in_quorum >= it.quorum_size),
        "no quorum: {in_quorum} of {voters} voters are up and in touch"
    );
    Ok(())
}

/// The status of the member that is furthest on, leaving out as many as may lie about that.
pub(super) fn freshest(answers: &[Answer]) -> Option<&Status> {
    let mut ranked = Vec::from_iter(answers.iter().filter_map(|(_, answer)| answer.as_ref().ok()));
    let max_byzantine = ranked.first().map_or(0, |status| status.liars_borne);
    ranked.sort_by_key(|status| Reverse((status.quorum, status.applied)));
    ranked.get(max_byzantine).or(ranked.last()).copied()
}

pub(super) fn are_ready(answers: &[Answer]) -> bool {
    answers.iter().all(|(_, answer)| answer.as_ref().is_ok_and(|status| status.ready))
}

fn is_voter(status: &Status) -> bool {
    status.own().is_some_and(|own| own.voter)
}

fn is_learner(member: &Member, freshest: Option<&Status>) -> bool {
    let founded = freshest.filter(|status| status.epoch > 0);
    founded
        .is_some_and(|it| it.members.iter().any(|seen| seen.name == member.name() && !seen.voter))
}

fn describe(answer: &Result<Status, Error>) -> String {
    answer.as_ref().map_or_else(|error| format!("unreachable: {error}"), |it| it.state().to_owned())
}

fn member_json((member, answer): &Answer, freshest: Option<&Status>) -> serde_json::Value {
    let mut seen = freshest.into_iter().flat_map(|status| &status.members);
    json!({
        "name": member.name(),
        "address": member.address(),
        "voter": seen.any(|seen| seen.name == member.name() && seen.voter),
        "reachable": answer.is_ok(),
        "ready": answer.as_ref().is_ok_and(|status| status.ready),
        "applied": answer.as_ref().ok().map(|status| status.applied),
        "release": answer.as_ref().ok().map(|status| &status.release),
        "large_commands": answer.as_ref().ok().map(|status| &status.large_commands),
        "halt": answer.as_ref().ok().and_then(|status| status.halt.as_ref()),
        "memory": answer.as_ref().ok().map(|status| &status.memory),
        "state": describe(answer),
    })
}

fn print_table(answers: &[Answer], freshest: Option<&Status>) {
    let leader = freshest.and_then(|status| status.leader.as_deref());
    let row = |(member, answer): &Answer| {
        let role = match leader == Some(member.name()) {
            true => "leader",
            false
                if freshest
                    .iter()
                    .flat_map(|it| &it.members)
                    .any(|it| it.learner && it.name == member.name()) =>
            {
                "learner"
            }
            false if is_learner(member, freshest) => "newcomer",
            false => "",
        };
        let applied = answer.as_ref().map_or(String::new(), |status| status.applied.to_string());
        [member.name().into(), member.address().into(), role.into(), applied, describe(answer)]
    };
    let header = ["MEMBER", "ADDRESS", "ROLE", "APPLIED", "STATE"];
    print_columns(header, answers.iter().map(row));
}

fn print_large_commands(status: &Status) {
    for large in &status.large_commands {
        let seconds = Duration::from_micros(large.running_us).as_secs_f64();
        let effect = if large.reserves_keys { ", and writers of its keys wait" } else { "" };
        let line = format!("{} has run {} for {seconds:.1} s{effect}.", status.name, large.command);
        say!("{}", line.replace(char::is_control, " "));
    }
}

fn print_large_clients(Status { name, memory, .. }: &Status) {
    let MemoryStatus { client_bytes, client_bytes_max, largest_clients, .. } = memory;
    if *client_bytes > client_bytes_max / NOTABLE_MEMORY_PARTS {
        let (held, most) = (ByteSize(*client_bytes), ByteSize(*client_bytes_max));
        let largest = largest_clients
            .iter()
            .map(|it| format!("\n  {} holds {}", it.address.escape_debug(), ByteSize(it.bytes)));
        say!(
            "{}'s clients hold {held} of the {most} that they may.{}",
            name.escape_debug(),
            String::from_iter(largest)
        );
    }
}
