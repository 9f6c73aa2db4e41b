use anyhow::ensure;
use hedgerow::{Error, Member, Status};
use serde_json::json;

use super::say;
use crate::arguments;

type Answer = (Member, Result<Status, Error>);

pub(crate) async fn run(arguments: arguments::Status) -> anyhow::Result<()> {
    let answers = hedgerow::survey(&arguments.dir).await?;
    let statuses = || answers.iter().filter_map(|(_, answer)| answer.as_ref().ok());
    let freshest = statuses().max_by_key(|status| (status.quorum, status.applied));
    let leader = freshest.and_then(|status| status.leader.as_deref());
    let in_quorum = statuses().filter(|status| status.quorum).count();
    let has_quorum = in_quorum > answers.len() / 2;

    if arguments.json {
        let members: Vec<_> = answers.iter().map(|answer| member_json(answer, freshest)).collect();
        let (engine, applied) = freshest.map(|status| (&status.engine, status.applied)).unzip();
        let report = json!({
            "engine": engine, "leader": leader, "applied": applied, "quorum": has_quorum,
            "members": members,
        });
        say!("{report:#}");
    } else {
        print_table(&answers, leader);
    }
    ensure!(has_quorum, "no quorum: {in_quorum} of {} members are up and in touch", answers.len());
    Ok(())
}

fn state(answer: &Result<Status, Error>) -> String {
    match answer {
        Ok(status) if status.ready => match status.slow_disks().find(|it| it.name == status.name) {
            Some(own) => format!("ready, but its disk takes {} ms to sync", own.sync_us / 1000),
            None => "ready".into(),
        },
        Ok(status) if status.quorum => "catching up".into(),
        Ok(status) if status.members.iter().any(|member| member.voter) => "no quorum".into(),
        Ok(_) => "waiting to meet every member".into(),
        Err(error) => format!("unreachable: {error}"),
    }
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
        "state": state(answer),
    })
}

fn print_table(answers: &[Answer], leader: Option<&str>) {
    let row = |(member, answer): &Answer| {
        let role = if leader == Some(member.name()) { "leader" } else { "" };
        let applied = answer.as_ref().map_or(String::new(), |status| status.applied.to_string());
        [member.name().into(), member.address().into(), role.into(), applied, state(answer)]
    };
    let header = ["MEMBER", "ADDRESS", "ROLE", "APPLIED", "STATE"].map(String::from);
    let rows: Vec<[String; 5]> = [header].into_iter().chain(answers.iter().map(row)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    for row in &rows {
        let cells = row.iter().enumerate().map(|(at, cell)| format!("{cell:0$}  ", width(at)));
        say!("{}", cells.collect::<String>().trim_end());
    }
}
