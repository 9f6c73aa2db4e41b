//! Threads for the replica's blocking work.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::thread::JoinHandle;

use hedgerow_replica::Completion;
use tokio::sync::mpsc::UnboundedSender;

use crate::Error;

/// Whether a worker's jobs are on the path of every write.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Urgency {
    Foreground,
    Background,
}

/// Gives this thread about a tenth of a busy core. Only on Linux is niceness a thread's own.
fn yield_to_other_threads() {
    const NICENESS: i32 = 10;
    if cfg!(target_os = "linux") {
        let _ = rustix::process::nice(NICENESS);
    }
}

/// A thread that runs jobs in order. The replica bounds how many are outstanding.
pub(crate) struct Worker<J> {
    jobs: mpsc::Sender<J>,
    thread: JoinHandle<()>,
}

impl<J: Send + 'static> Worker<J> {
    pub(crate) fn spawn<M: Send + 'static>(
        (name, urgency): (&str, Urgency),
        completions: UnboundedSender<Result<Completion<M>, Error>>,
        mut run: impl FnMut(J) -> Completion<M> + Send + 'static,
    ) -> Result<Self, Error> {
        let (jobs, queue) = mpsc::channel();
        let work = move || {
            if urgency == Urgency::Background {
                yield_to_other_threads();
            }
            for job in queue {
                // A snapshot job runs the user's code, and the node must hear if that panics.
                let done = catch_unwind(AssertUnwindSafe(|| run(job))).map_err(|_| Error::Panicked);
                let panicked = done.is_err();
                if completions.send(done).is_err() || panicked {
                    break;
                }
            }
        };
        match std::thread::Builder::new().name(name.to_owned()).spawn(work) {
            Ok(thread) => Ok(Self { jobs, thread }),
            Err(cause) => Err(Error::Storage(format!("cannot start the {name} thread: {cause}"))),
        }
    }

    pub(crate) fn submit(&self, job: J) {
        // A worker that has ended has reported why.
        let _ = self.jobs.send(job);
    }

    /// Returns once the thread has let go of the data directory.
    pub(crate) async fn finish(self) {
        drop(self.jobs);
        let _ = tokio::task::spawn_blocking(|| self.thread.join()).await;
    }
}
