//! Threads for a replica's blocking work.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::thread::JoinHandle;

use hedgerow_replica::{Event, GroupId, Job, Worker, WorkerKind};
use tokio::sync::mpsc::UnboundedSender;

use crate::{Cause, Error};

/// A job has panicked. Saving a snapshot runs the user's code, so that can happen.
pub(super) struct Panicked;

/// Where workers report the end of each job.
pub(super) type Completions = UnboundedSender<Result<Event, Panicked>>;

/// Gives this thread about a tenth of a busy core. Only on Linux is niceness a thread's own.
fn yield_to_other_threads() {
    const NICENESS: i32 = 10;
    if cfg!(target_os = "linux") {
        let _ = rustix::process::nice(NICENESS);
    }
}

/// A thread that runs one worker's jobs in order. The replica bounds how many are outstanding.
pub(super) struct WorkerThread {
    group: GroupId,
    kind: WorkerKind,
    jobs: mpsc::Sender<Job>,
    thread: JoinHandle<()>,
}

impl WorkerThread {
    pub(super) fn spawn(
        group: GroupId,
        mut worker: Worker,
        completions: Completions,
    ) -> Result<Self, Error> {
        let kind = worker.kind();
        let (jobs, queue) = mpsc::channel();
        let work = move || {
            // Only the log is on the path of every write.
            if kind != WorkerKind::Log {
                yield_to_other_threads();
            }
            for job in queue {
                let done =
                    catch_unwind(AssertUnwindSafe(|| Event::Completion(group, worker.run(job))));
                let has_panicked = done.is_err();
                if completions.send(done.map_err(|_| Panicked)).is_err() || has_panicked {
                    break;
                }
            }
        };
        let name = match kind {
            WorkerKind::Log => "log",
            WorkerKind::Store => "store",
            WorkerKind::Reader => "reader",
        };
        match std::thread::Builder::new().name(name.to_owned()).spawn(work) {
            Ok(thread) => Ok(Self { group, kind, jobs, thread }),
            Err(cause) => Err(Error::Storage(Cause::within(
                &format!("cannot start the {name} thread"),
                cause,
            ))),
        }
    }

    pub(super) fn runs(&self, group: GroupId, job: &Job) -> bool {
        self.group == group && self.kind == job.worker()
    }

    pub(super) fn submit(&self, job: Job) {
        // A worker that has ended has reported why.
        let _ = self.jobs.send(job);
    }

    /// Returns once the thread has let go of the data directory.
    pub(super) async fn finish(self) {
        drop(self.jobs);
        let _ = tokio::task::spawn_blocking(|| self.thread.join()).await;
    }
}
