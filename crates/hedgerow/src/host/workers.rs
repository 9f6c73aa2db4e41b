//! Threads for a replica's blocking work.

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::Instant;

use hedgerow_replica::{Completion, Event, GroupId, Job, Worker, WorkerKind};
use tokio::sync::mpsc::UnboundedSender;

use crate::{Cause, Error, Timings};

/// A job has panicked. Saving a snapshot runs the user's code, so that can happen.
pub(super) struct Panicked;

/// Where workers report the end of each job.
pub(super) type Completions = UnboundedSender<Result<Event, Panicked>>;

/// How long the jobs have taken that wait for the disk to sync.
#[derive(Clone, Default)]
pub(super) struct DiskTimings {
    pub(super) log_syncs: Timings,
    pub(super) checkpoints: Timings,
}

fn run_timed(worker: &mut Worker, job: Job, timings: &Mutex<DiskTimings>) -> Completion {
    let (is_sync, is_checkpoint, began) =
        (job.log_bytes() > 0, job.is_checkpoint(), Instant::now());
    let completion = worker.run(job);
    if is_sync || is_checkpoint {
        let DiskTimings { log_syncs, checkpoints } =
            &mut *timings.lock().expect("counting does not panic");
        (if is_sync { log_syncs } else { checkpoints }).add(began.elapsed(), false);
    }
    completion
}

/// Gives this thread about a tenth of a busy core. Only on Linux is niceness a thread's own.
fn yield_to_other_threads() {
    const NICENESS: i32 = 10;
    if cfg!(target_os = "linux") {
        let _ = rustix::process::nice(NICENESS);
    }
}

/// A queue of jobs, and a thread for each worker that takes from it. With one worker they run in order. The
/// replica and admission bound how many are outstanding.
struct WorkerThreads {
    group: GroupId,
    kind: WorkerKind,
    /// Which slow replies they build, if they do.
    queue: Option<&'static str>,
    jobs: mpsc::Sender<Job>,
    threads: Vec<JoinHandle<()>>,
}

type Queue = Arc<Mutex<mpsc::Receiver<Job>>>;

fn spawn_thread(
    group: GroupId,
    mut worker: Worker,
    name: Option<&str>,
    queue: Queue,
    completions: Completions,
    timings: Arc<Mutex<DiskTimings>>,
) -> Result<JoinHandle<()>, Error> {
    let kind = worker.kind();
    let next_job = move || queue.lock().expect("waiting does not panic").recv();
    let work = move || {
        // Only the log is on the path of every write.
        if kind != WorkerKind::Log {
            yield_to_other_threads();
        }
        while let Ok(job) = next_job() {
            let done = catch_unwind(AssertUnwindSafe(|| {
                Event::Completion(group, run_timed(&mut worker, job, &timings))
            }));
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
        WorkerKind::Replies => name.unwrap_or_default(),
    };
    std::thread::Builder::new().name(name.to_owned()).spawn(work).map_err(|cause| {
        Error::Storage(Cause::within(&format!("cannot start the {name} thread"), cause))
    })
}

/// All the worker threads of a host.
pub(super) struct Workers {
    all: Vec<WorkerThreads>,
    completions: Completions,
    timings: Arc<Mutex<DiskTimings>>,
    /// How many each queue of slow replies gets, once it has its first.
    pub(super) threads_per_queue: NonZeroUsize,
}

impl Workers {
    pub(super) fn new(completions: Completions) -> Self {
        Self {
            all: Vec::new(),
            completions,
            timings: Arc::default(),
            threads_per_queue: NonZeroUsize::MIN,
        }
    }

    pub(super) fn disk_timings(&self) -> DiskTimings {
        self.timings.lock().expect("counting does not panic").clone()
    }

    /// There must be at least one worker, and all must be of one kind.
    pub(super) fn spawn(
        &mut self,
        group: GroupId,
        queue: Option<&'static str>,
        workers: Vec<Worker>,
    ) -> Result<(), Error> {
        let (kind, (jobs, waiting)) = (workers[0].kind(), mpsc::channel());
        let waiting = Queue::new(waiting.into());
        let spawn = |worker| {
            spawn_thread(
                group,
                worker,
                queue,
                waiting.clone(),
                self.completions.clone(),
                self.timings.clone(),
            )
        };
        let threads = workers.into_iter().map(spawn).collect::<Result<_, _>>()?;
        self.all.push(WorkerThreads { group, kind, queue, jobs, threads });
        Ok(())
    }

    pub(super) fn submit(&mut self, group: GroupId, job: Job) -> Result<(), Error> {
        let runs_it = |it: &WorkerThreads| {
            (it.group, it.kind, it.queue) == (group, job.worker(), job.queue())
        };
        if job.queue().is_some() && !self.all.iter().any(runs_it) {
            let workers = (0..self.threads_per_queue.get()).map(|_| Worker::for_replies());
            self.spawn(group, job.queue(), workers.collect())?;
        }
        let threads =
            self.all.iter().find(|it| runs_it(it)).expect("each replica comes with its workers");
        // A worker that has ended has reported why.
        let _ = threads.jobs.send(job);
        Ok(())
    }

    /// Returns once the threads have let go of the data directory.
    pub(super) async fn finish(self) {
        let threads = Vec::from_iter(self.all.into_iter().flat_map(|it| it.threads));
        let join = || threads.into_iter().for_each(|thread| _ = thread.join());
        let _ = tokio::task::spawn_blocking(join).await;
    }
}
