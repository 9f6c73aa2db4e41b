//! A backup that a node makes of itself.

use std::pin::Pin;

use super::Service;
use super::backup_file::Framer;
use super::protocol::{Answer, Question};
use crate::Error;

/// It outlives a cancelled call, so that the next one goes on with it.
type Step = Pin<Box<dyn Future<Output = (Service, Answer)> + Send>>;

fn ask(mut service: Service, question: Question) -> Step {
    Box::pin(async move {
        let answer = service.answer(question).await;
        (service, answer)
    })
}

/// The bytes of a backup file, from [`Node::backup`](crate::Node::backup).
pub struct BackupStream {
    step: Result<Option<Step>, Error>,
    framer: Framer,
}

impl BackupStream {
    pub(crate) fn new(service: Service) -> Self {
        let step = ask(service, Question::Backup { needs_quorum: true });
        Self { step: Ok(Some(step)), framer: Framer::default() }
    }

    /// The next few megabytes, or `None` at the end. A cancelled call loses nothing.
    ///
    /// After an error the bytes so far are useless, and every call returns that error.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let Some(step) = self.step.as_mut().map_err(|error| error.clone())? else {
            return Ok(None);
        };
        let (service, answer) = step.await;
        let part = answer
            .map_err(|failure| Error::refused(failure.to_string()))
            .inspect_err(|error| self.step = Err(error.clone()))?;
        self.step = Ok((!part.is_empty()).then(|| ask(service, Question::Chunk)));
        Ok(Some(self.framer.frame(&part)))
    }
}
