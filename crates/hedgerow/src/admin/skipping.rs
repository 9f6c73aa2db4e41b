//! Having the members leave out a command on which they all panic.

use super::protocol::Question;
use super::{Administrator, Reached, Survey};
use crate::{Error, Halt, Status};

impl Administrator {
    /// Voids the command at `position` on which every member's state machine has panicked, as
    /// [`Status::halt`] shows. All members must be running. Each then stops with [`Error::MustRestart`], and goes on
    /// without the command once it has been started again.
    ///
    /// It is refused if any member may have applied the command. If it fails part way, call it again.
    pub async fn skip(&self, position: u64) -> Result<(), Error> {
        let survey = self.survey().await;
        for member in all_halted_at(position, &survey)? {
            let name = member.route.name.clone();
            self.insist(&[member], &Question::Skip(position), true).await.map_err(|error| {
                Error::refused(format!("{name} has not promised to skip it ({error}); try again"))
            })?;
        }
        Ok(())
    }
}

/// The members that must promise, if all have halted at one command of that position.
fn all_halted_at(position: u64, survey: &Survey) -> Result<Vec<Reached>, Error> {
    let (learners, mut halted) = (survey.learners(), Vec::<Reached>::new());
    for (route, answer) in &survey.answers {
        let refuse = |why: String| Err(Error::refused(format!("{} {why}", route.name)));
        let status: &Status = match answer {
            Ok(status) => status,
            Err(error) => {
                return refuse(format!("may have applied it, and is unreachable: {error}"));
            }
        };
        match &status.halt {
            None if status.epoch == 0 && learners.contains(&route.name) => {}
            None if status.applied >= position => {
                return refuse(format!(
                    "has got past position {position}, so nothing there can be skipped"
                ));
            }
            None => return refuse(format!("has not come to position {position}")),
            Some(Halt { position: other, .. }) if *other != position => {
                return refuse(format!("has halted at position {other}, not at {position}"));
            }
            Some(Halt { command: None, .. }) => {
                return refuse(
                    "has panicked between commands, which only another release can help".into(),
                );
            }
            Some(_) if halted.first().is_some_and(|first| first.status.halt != status.halt) => {
                return refuse(format!(
                    "has halted at another command than {}",
                    halted[0].route.name
                ));
            }
            Some(_) => halted.push(Reached { route: route.clone(), status: status.clone() }),
        }
    }
    Ok(halted)
}
