//! Showing, holding and releasing the cluster version.

use std::time::{Duration, Instant};

use anyhow::Context;
use hedgerow::{Administrator, Status};

use super::status::{Answer, check_quorum, freshest};
use crate::arguments::Upgrade;
use crate::output::{print_columns, say};

/// How long the members get to show a hold, or to raise the version once they can.
const PATIENCE: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) async fn run(Upgrade { dir, hold, release }: Upgrade) -> anyhow::Result<()> {
    if hold {
        Administrator::open(&dir)?.hold_version().await?;
    } else if release {
        Administrator::open(&dir)?.release_version().await?;
    }
    let deadline = Instant::now() + PATIENCE;
    let is_settled = |answers: &[Answer]| {
        freshest(answers)
            .is_some_and(|it| it.version_held == hold && (hold || !can_rise(it, answers)))
    };
    let mut answers = hedgerow::survey(&dir).await?;
    while (hold || release) && !is_settled(&answers) && Instant::now() < deadline {
        tokio::time::sleep(POLL_INTERVAL).await;
        answers = hedgerow::survey(&dir).await?;
    }
    print_columns(["MEMBER", "RELEASE", "SUPPORTS"], answers.iter().map(row));
    let status =
        freshest(&answers).filter(|it| it.epoch > 0).context("no member with data answers")?;
    say!("{}", summary(status, &answers));
    check_quorum(&answers)
}

/// The highest version that a member says that it supports.
fn supported((_, answer): &Answer) -> Option<u32> {
    let status = answer.as_ref().ok()?;
    status.members.iter().find(|member| member.name == status.name)?.supported_version
}

fn can_rise(status: &Status, answers: &[Answer]) -> bool {
    answers.iter().all(|answer| supported(answer) > Some(status.cluster_version))
}

fn row(answer @ (member, status): &Answer) -> [String; 3] {
    // The text goes to a terminal, and its member may lie.
    let release =
        status.as_ref().map_or("unreachable".into(), |it| it.release.escape_debug().to_string());
    [member.name().into(), release, supported(answer).map(|it| it.to_string()).unwrap_or_default()]
}

fn summary(status: &Status, answers: &[Answer]) -> String {
    let version = status.cluster_version;
    let behind = answers.iter().filter(|answer| supported(answer) <= Some(version));
    let behind = Vec::from_iter(behind.map(|(member, _)| member.name()));
    let outlook = match behind.len() {
        _ if status.version_held => {
            "It is held, so members can go back to any release that supports it.".into()
        }
        0 => "It is about to rise.".into(),
        count if count == answers.len() => "No member that answers supports a later one.".into(),
        _ => format!(
            "It rises once these members are up with a later release too, or removed: {}.",
            behind.join(", ")
        ),
    };
    format!("The cluster is at version {version}. {outlook}")
}
