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
        let members = all_halted_at(position, &self.survey().await)?;
        let is_in_doubt =
            |it: &&Reached| it.status.halt.as_ref().is_some_and(|it| it.may_have_applied);
        if let Some(Reached { route, .. }) = members.iter().find(is_in_doubt) {
            return Err(Error::refused(format!(
                "{} has started again since the command, or the members have changed, so it may have been applied and \
                 answered. If the release has changed, go back to the one before; or else give --force",
                route.name
            )));
        }
        self.gather_promises(position, members).await
    }

    /// As [`skip`](Self::skip), even if the command [may have been applied](Halt::may_have_applied). If it has, its
    /// write is lost, and the commands after it run on another state than they did.
    pub async fn skip_by_force(&self, position: u64) -> Result<(), Error> {
        self.gather_promises(position, all_halted_at(position, &self.survey().await)?).await
    }

    async fn gather_promises(&self, position: u64, members: Vec<Reached>) -> Result<(), Error> {
        for member in members {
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
    if survey.answers.iter().all(|(_, answer)| answer.as_ref().is_ok_and(|it| it.halt.is_none())) {
        return Err(Error::refused("no member has halted, so there is nothing to skip"));
    }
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
            Some(halt)
                if halted
                    .iter()
                    .flat_map(|it| &it.status.halt)
                    .any(|it| it.command != halt.command) =>
            {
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
