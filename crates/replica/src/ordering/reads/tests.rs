use super::*;
use crate::ordering::services::Services;

const PEER: MemberIndex = MemberIndex(1);
const LOG_TIME: LogTime = LogTime::from_micros(10);
const CLOCK: LogTime = LogTime::from_micros(20);

/// The first of three members, whose engine counts read indexes in positions.
struct Member {
    reads: Reads,
    health: ClusterHealth,
    outbox: Outbox,
    now: Instant,
}

impl Member {
    fn new() -> Self {
        let quorums = QuorumConfig::new(0, 3);
        let health = ClusterHealth::calm(quorums.others(), Duration::from_millis(1));
        let outbox = Services::for_test().outbox;
        Self { reads: Reads::new(quorums, 1), health, outbox, now: Instant::default() }
    }

    /// Takes a read, and starts a round for it.
    fn ask(&mut self, id: u64) {
        self.now = self.now + Duration::from_millis(1);
        self.reads.enqueue(RequestId(id), Bytes::new(), self.now);
        self.reads.ask(
            ReadIndex::default,
            &self.health,
            &mut Alarm::new(self.now),
            &mut self.outbox,
        );
    }

    fn answer(&mut self, round: u64, read_index: u128) {
        self.reads.on_read_index(PEER, Nonce { incarnation: 1, round }, ReadIndex(read_index));
    }

    /// What goes to execution, once that position and that much of the own lane are delivered.
    fn release(&mut self, position: LogPosition, own_height: Height) -> Option<ClearedReads> {
        let delivered = ReadPoint { position, own_height, log_time: LOG_TIME };
        self.reads.release(|it| Some(it.0 as u64), delivered, CLOCK, &mut self.outbox);
        self.outbox.take_work().map(|work| match work {
            Work::Read(reads) => reads,
            _ => panic!("it is no read"),
        })
    }

    /// The same for reads that execution then answers.
    fn answered(&mut self, position: LogPosition, own_height: Height) -> Vec<u64> {
        let Some(cleared) = self.release(position, own_height) else { return Vec::new() };
        self.reads.on_executed(UnansweredReads { reads: VecDeque::new(), needs_tick: false }, || 0);
        cleared.reads.iter().map(|read| read.id.0).collect()
    }
}

#[test]
fn a_read_waits_for_a_quorum_and_then_for_its_read_index_to_be_delivered() {
    let mut member = Member::new();
    member.ask(1);
    assert_eq!(member.answered(9, 0), []);
    member.answer(1, 5);
    assert_eq!(member.answered(4, 0), []);
    assert_eq!(member.answered(5, 0), [1]);
}

#[test]
fn an_answer_counts_for_earlier_rounds_but_for_no_later_one_and_no_other_boot() {
    let mut member = Member::new();
    (1..=3).for_each(|id| member.ask(id));
    member.reads.on_read_index(PEER, Nonce { incarnation: 0, round: 3 }, ReadIndex(0));
    member.answer(2, 0);
    assert_eq!(member.answered(0, 0), [1, 2]);
}

#[test]
fn a_new_epoch_needs_a_new_round() {
    let mut member = Member::new();
    member.ask(1);
    member.answer(1, 5);
    member.reads.start_over(QuorumConfig::new(0, 3));
    assert_eq!(member.answered(5, 0), []);
    member.ask(2);
    member.answer(2, 5);
    assert_eq!(member.answered(5, 0), [1, 2]);
}

#[test]
fn an_overdue_read_goes_by_log_time_after_its_tick_and_no_later_read_overtakes_it() {
    let mut member = Member::new();
    member.ask(1);
    member.answer(1, 0);
    let first = member.release(0, 0).unwrap();
    assert_eq!(first.now, CLOCK);
    member.ask(2);
    member.answer(2, 0);
    assert!(member.release(0, 0).is_none(), "execution has not reported on the first");
    member.reads.on_executed(UnansweredReads { reads: first.reads, needs_tick: true }, || 7);
    assert!(member.release(0, 6).is_none());
    let again = member.release(0, 7).unwrap();
    assert_eq!((again.now, again.reads.len()), (LOG_TIME, 1));
    assert!(
        member
            .reads
            .on_executed(UnansweredReads { reads: VecDeque::new(), needs_tick: false }, || 0)
    );
    assert_eq!(member.release(0, 7).unwrap().now, CLOCK);
}

#[test]
fn a_read_without_a_quorum_fails_in_its_time() {
    let mut member = Member::new();
    (1..=2).for_each(|id| member.ask(id));
    let alarm = &mut Alarm::new(Instant(1000) + member.health.patience);
    member.reads.give_up(&member.health, alarm, &mut member.outbox);
    assert_eq!(member.outbox.failures_for_test(), [(1, RequestError::NotExecuted)]);
}

#[test]
fn a_local_read_needs_a_quorum_only_after_a_start_or_a_snapshot() {
    let mut member = Member::new();
    for (round, first) in [(1, 10), (2, 20)] {
        member.reads.enqueue_local(RequestId(first), Bytes::new(), member.now);
        assert_eq!(member.answered(5, 0), []);
        member.ask(first + 1);
        member.answer(round, 6);
        assert_eq!(member.answered(5, 0), []);
        assert_eq!(member.answered(6, 0), [first, first + 1]);

        member.reads.enqueue_local(RequestId(first + 2), Bytes::new(), member.now);
        assert_eq!(member.answered(6, 0), [first + 2]);
        member.reads.on_installed();
    }
}

#[test]
fn local_reads_wait_for_no_tick_and_take_turns_with_the_others() {
    let mut member = Member::new();
    member.ask(1);
    member.answer(1, 0);
    let overdue = member.release(0, 0).unwrap().reads;
    member.reads.on_executed(UnansweredReads { reads: overdue, needs_tick: true }, || 7);

    member.reads.enqueue_local(RequestId(2), Bytes::new(), member.now);
    let local = member.release(0, 0).unwrap();
    assert_eq!((local.log_time, local.now), (CLOCK, CLOCK));
    member.reads.on_executed(UnansweredReads { reads: local.reads, needs_tick: false }, || 0);
    assert_eq!([member.answered(0, 7), member.answered(0, 7)], [[1], [2]]);
}
