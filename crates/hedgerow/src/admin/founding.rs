//! Starting a cluster whose members cannot record that it has started.

use std::path::PathBuf;
use std::time::Duration;

use tokio::time::Instant;

use super::protocol::Question;
use super::{Administrator, RETRY_PAUSE, Survey};
use crate::cluster::files;
use crate::{Error, Status};

const FOUNDED_FILE: &str = "cluster.founded";
const NOTE: &str = "This cluster has been founded, and must never be founded again.\n";

/// How long members that have just been started get to meet, beyond the time of one question.
const MEETING_TIMEOUT: Duration = Duration::from_secs(10);

impl Administrator {
    /// Lets a new cluster start although its members' directories are read-only, and waits until it
    /// has. Returns false if it was running already. It refuses a cluster that has run before and
    /// has lost its data, as far as this directory knows.
    pub async fn found(&self) -> Result<bool, Error> {
        let (began, mut has_recorded) = (Instant::now(), false);
        loop {
            let survey = self.survey().await;
            let is_founded = survey.reached().any(|member| member.status.epoch > 0);
            let waiting = Vec::from_iter(survey.reached().filter(|it| it.status.awaits_founding));
            // Those that wait beside a cluster that was founded earlier lack their volumes, and would
            // start a second one.
            if is_founded && (!has_recorded || waiting.is_empty()) {
                return Ok(has_recorded);
            }
            if !waiting.is_empty() && !has_recorded && self.founded_file().exists() {
                return Err(Error::refused(format!(
                    "this cluster was founded before, and its members have no data; mount their \
                     volumes, or use `hedgerow restore`. Only if it has never run, delete {}",
                    self.founded_file().display()
                )));
            }
            if began.elapsed() > MEETING_TIMEOUT + 2 * self.response_times.patience() {
                return Err(not_met(&survey));
            }
            // Under HotStuff the others do not follow a single member, so each is asked until it has.
            if has_recorded || waiting.len() == survey.answers.len() {
                // This comes first, or an interruption could leave room for a second founding.
                files::write(&self.founded_file(), NOTE)?;
                has_recorded = true;
                for member in waiting {
                    // The next survey shows whether it arrived.
                    let _ = self
                        .ask_within(self.response_times.patience(), &member.route, &Question::Found)
                        .await;
                }
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    fn founded_file(&self) -> PathBuf {
        self.directory.join(FOUNDED_FILE)
    }

    /// Remembers that the cluster has run, whoever founded it. A directory that cannot be written
    /// cannot found it either.
    pub(super) fn notice_founding(&self, status: &Status) {
        if status.epoch > 0 && !self.founded_file().exists() {
            let _ = files::write(&self.founded_file(), NOTE);
        }
    }
}

fn not_met(survey: &Survey) -> Error {
    let states = survey.answers.iter().map(|(member, answer)| match answer {
        Ok(status) => format!("{} is {}", member.name, status.state()),
        Err(error) => format!("{} is unreachable: {error}", member.name),
    });
    let states = Vec::from_iter(states).join("; ");
    Error::refused(format!("all members must be running and have met, but {states}"))
}
