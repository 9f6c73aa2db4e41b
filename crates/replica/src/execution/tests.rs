use std::collections::VecDeque;
use std::io::{self, Cursor, Read as IoRead};
use std::sync::{Arc, Mutex};

use hedgerow_consensus::{Instant, LaneId, MemberIndex};
use hedgerow_disk::{Directory, Log, LogOptions, MemoryDirectory};
use hedgerow_machine::{Context, LogTime, Response, SlowReply, StateMachine, Version};

use super::Executor;
use crate::interface::{Output, Reply, RequestId};
use crate::protocol::tests::config;
use crate::protocol::{
    BUNDLE_REQUESTS_MAX, BatchId, ClientId, Manifest, RequestLabel, packing, slow_statement,
};
use crate::storage::{Completion, Done, Worker, open_store, restore};
use crate::work::{
    Bundle, BundleId, CheckpointPlan, ClearedReads, CommittedBatch, Entry, Read, Report, Work,
};

const DEADLINE: LogTime = LogTime::from_micros(100);

/// Appends each command to a text, which is the answer to any query. The query `timed` depends on a deadline.
#[derive(Default)]
struct Text {
    text: Vec<u8>,
    /// The text as of each release of events.
    released: Arc<Mutex<Vec<u8>>>,
    /// How long the text was at each prefetch, and how many requests that was for.
    prefetched: Arc<Mutex<Vec<[usize; 2]>>>,
}

impl StateMachine for Text {
    fn apply(&mut self, command: &[u8], context: &mut Context) -> Vec<u8> {
        self.text.extend(command);
        vec![u8::from(context.wants_reply())]
    }

    fn prefetch(&self, requests: &[&[u8]]) {
        self.prefetched.lock().unwrap().push([self.text.len(), requests.len()]);
        assert!(!requests.contains(&&b"undecodable"[..]));
    }

    fn release_events(&mut self) {
        self.released.lock().unwrap().clone_from(&self.text);
    }

    fn query(&self, _: &[u8], _: LogTime) -> Vec<u8> {
        self.text.clone()
    }

    fn begin_query(&self, query: &[u8], now: LogTime) -> Response {
        match query {
            b"slow" => Response::Slow(SlowReply::new(Default::default(), Vec::new)),
            _ => Response::Ready(self.query(query, now)),
        }
    }

    fn snapshot(&self) -> Box<dyn IoRead + Send> {
        Box::new(Cursor::new(self.text.clone()))
    }

    fn restore(&mut self, snapshot: &mut dyn IoRead) -> io::Result<()> {
        snapshot.read_to_end(&mut self.text).map(drop)
    }

    fn next_deadline(&self) -> Option<LogTime> {
        Some(DEADLINE)
    }

    fn is_overdue(&self, query: &[u8], _: LogTime) -> bool {
        query == b"timed"
    }
}

fn start(machine: Text) -> (Executor, Worker) {
    let directory: Arc<dyn Directory> = Arc::new(MemoryDirectory::default());
    let store = open_store(&directory, [0; 16]).unwrap();
    let log =
        Log::open(directory, LogOptions { segment_bytes: 1 << 16, salt: 0 }, 1, |_, _| Ok(()));
    let executor = Executor::new(Box::new(machine), store.latest().clone(), &config());
    let [_, store_worker, _] = Worker::all(log.unwrap(), store);
    (executor, store_worker)
}

fn batch(command: &'static str, caller: Option<u64>) -> Work {
    batch_of(vec![Entry::Command { command: command.into(), caller: caller.map(RequestId) }])
}

fn batch_of(entries: Vec<Entry>) -> Work {
    let lane = LaneId { member: MemberIndex(0), incarnation: 1 };
    let id = BatchId { position: 1, lane, height: 1 };
    Work::Apply(CommittedBatch { id, time: LogTime::default(), seed: [0; 32], entries, bytes: 1 })
}

fn reads(queries: &[&'static str], now: LogTime) -> Work {
    let read = |(id, &query): (u64, &&'static str)| Read {
        id: RequestId(id),
        query: query.into(),
        arrived: Instant(0),
    };
    let reads = VecDeque::from_iter((1..).zip(queries).map(read));
    Work::Read(ClearedReads { reads, log_time: LogTime::default(), now })
}

fn replies(executor: &mut Executor) -> Vec<Vec<u8>> {
    executor.end_turn();
    let reply = |output| match output {
        Output::Reply(_, Ok(Reply::Machine(reply))) => reply,
        _ => panic!("it is no reply"),
    };
    executor.outputs().map(reply).collect()
}

#[test]
fn a_read_sees_the_batches_before_it_and_only_a_command_with_a_caller_is_answered() {
    let (mut executor, _) = start(Text::default());
    for work in [batch("a", None), reads(&[""], DEADLINE), batch("b", Some(7))] {
        executor.handle(work);
    }
    assert_eq!(replies(&mut executor), [b"a", b"\x01"]);
}

#[test]
fn events_leave_only_at_the_end_of_a_turn() {
    let machine = Text::default();
    let released = machine.released.clone();
    let (mut executor, _) = start(machine);
    executor.handle(batch("a", None));
    assert_eq!(*released.lock().unwrap(), b"");
    executor.end_turn();
    assert_eq!(*released.lock().unwrap(), b"a");
}

#[test]
fn the_machine_is_shown_a_few_dozen_requests_before_they_run_but_no_single_one() {
    let machine = Text::default();
    let prefetched = machine.prefetched.clone();
    let (mut executor, _) = start(machine);
    let command = |_| Entry::Command { command: "a".into(), caller: None };
    for work in
        [batch_of((0..40).map(command).collect()), batch("b", None), reads(&[""; 33], DEADLINE)]
    {
        executor.handle(work);
    }
    assert_eq!(*prefetched.lock().unwrap(), [[0, 32], [32, 8], [41, 32]]);
}

#[test]
fn a_panic_in_a_prefetch_stops_no_command() {
    let (mut executor, _) = start(Text::default());
    let command = |text: &'static str| Entry::Command { command: text.into(), caller: None };
    executor.handle(batch_of(["a", "undecodable"].map(command).into()));
    executor.handle(reads(&[""], DEADLINE));
    assert_eq!(replies(&mut executor), [b"aundecodable"]);
}

#[test]
fn an_overdue_read_goes_back_with_all_behind_it() {
    for (now, answered) in [(LogTime::from_micros(99), 3), (DEADLINE, 1)] {
        let (mut executor, _) = start(Text::default());
        executor.handle(reads(&["", "timed", ""], now));
        let Some(Report::Read(rest)) = executor.reports().next() else {
            panic!("it reports on the reads")
        };
        assert_eq!((rest.reads.len(), rest.needs_tick), (3 - answered, answered < 3));
        assert_eq!(replies(&mut executor).len(), answered);
    }
}

#[test]
fn a_checkpoint_holds_the_batches_before_its_freeze_however_late_it_is_saved() {
    let (mut executor, mut worker) = start(Text::default());
    let manifest = Manifest { position: 5, ..Manifest::default() }.into();
    let freeze = Work::Freeze(CheckpointPlan { manifest, replay_from: 1, check: None });
    for work in [batch("a", None), freeze, batch("b", None), Work::Save] {
        executor.handle(work);
    }
    let Some(Output::Job(job)) = executor.outputs().next() else {
        panic!("it has the state saved")
    };
    let Completion(Ok(Done::Checkpoint(done))) = worker.run(job) else {
        panic!("the disk is sound")
    };
    executor.on_checkpoint_done(done);
    let Some(Report::Saved(checkpoint)) = executor.reports().last() else {
        panic!("it reports that")
    };
    let mut restored = Text::default();
    let manifest = restore(&checkpoint, &mut restored, Version::LATEST).unwrap();
    assert_eq!((manifest.position, restored.text), (5, b"a".into()));
}

#[test]
fn a_batch_of_bundles_holds_only_one_bundles_share_of_slow_replies_at_a_time() {
    let bundle = |sequence| {
        let mut requests = Vec::new();
        (0..2 * BUNDLE_REQUESTS_MAX).for_each(|_| packing::push(&mut requests, true, b"slow"));
        let label = RequestLabel { client: ClientId(1), session: 1, sequence, follows: true };
        let id = BundleId { label, statement: slow_statement([0; 32], None), position: 1 };
        Entry::Bundle(Bundle { id, requests: requests.into(), is_trusted: false }.into())
    };
    let slow_replies = |executor: &mut Executor| {
        let count = |report| if let Report::BundleDone(it) = report { it.slow.len() } else { 0 };
        executor.reports().map(count).sum::<usize>()
    };
    let (mut executor, _worker) = start(Text::default());
    executor.handle(batch_of((1..4).map(bundle).collect()));
    assert_eq!(slow_replies(&mut executor), BUNDLE_REQUESTS_MAX, "in a replay");
    executor.begin(batch_of((4..7).map(bundle).collect()), &mut || false);
    assert!(slow_replies(&mut executor) == BUNDLE_REQUESTS_MAX && executor.is_amid_batch());
}
