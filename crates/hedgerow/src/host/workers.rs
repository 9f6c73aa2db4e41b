//! Threads for a replica's blocking work.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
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

/// A queue of jobs, and a thread for each worker that takes from it. With one worker they run in order. The
/// replica and admission bound how many are outstanding.
pub(super) struct WorkerThreads {
    group: GroupId,
    kind: WorkerKind,
    jobs: mpsc::Sender<Job>,
    threads: Vec<JoinHandle<()>>,
}

type Queue = Arc<Mutex<mpsc::Receiver<Job>>>;

fn spawn_thread(
    group: GroupId,
    mut worker: Worker,
    queue: Queue,
    completions: Completions,
) -> Result<JoinHandle<()>, Error> {
    let kind = worker.kind();
    let next_job = move || queue.lock().expect("waiting does not panic").recv();
    let work = move || {
        // Only the log is on the path of every write.
        if kind != WorkerKind::Log {
            yield_to_other_threads();
        }
        while let Ok(job) = next_job() {
            let done = catch_unwind(AssertUnwindSafe(|| Event::Completion(group, worker.run(job))));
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
        WorkerKind::Replies => "replies",
    };
    std::thread::Builder::new().name(name.to_owned()).spawn(work).map_err(|cause| {
        Error::Storage(Cause::within(&format!("cannot start the {name} thread"), cause))
    })
}

impl WorkerThreads {
    /// There must be at least one worker, and all must be of one kind.
    pub(super) fn spawn(
        group: GroupId,
        workers: Vec<Worker>,
        completions: &Completions,
    ) -> Result<Self, Error> {
        let kind = workers[0].kind();
        let (jobs, queue) = mpsc::channel();
        let queue = Queue::new(queue.into());
        let spawn = |worker| spawn_thread(group, worker, queue.clone(), completions.clone());
        let threads = workers.into_iter().map(spawn).collect::<Result<_, _>>()?;
        Ok(Self { group, kind, jobs, threads })
    }

    pub(super) fn runs(&self, group: GroupId, job: &Job) -> bool {
        self.group == group && self.kind == job.worker()
    }

    pub(super) fn submit(&self, job: Job) {
        // A worker that has ended has reported why.
        let _ = self.jobs.send(job);
    }

    /// Returns once the threads have let go of the data directory.
    pub(super) async fn finish(self) {
        drop(self.jobs);
        let join = || self.threads.into_iter().for_each(|thread| _ = thread.join());
        let _ = tokio::task::spawn_blocking(join).await;
    }
}
