use std::time::Duration;

use hedgerow_consensus::{CutEntry, MemberIndex, QuorumConfig};

use super::*;
use crate::crash::Acknowledgements;
use crate::ordering::retry::Rotation;

const LANE: LaneId = LaneId { member: MemberIndex(0), incarnation: 1 };
const OWN: OwnLane = OwnLane { id: LANE, opened_at: 0, is_migrating: false };

/// The first of three members, whose batches take two commands.
struct Member {
    batcher: Batcher,
    lanes: Lanes,
    health: ClusterHealth,
    services: Services,
    requests: u64,
}

impl Member {
    fn new(lane: OwnLane) -> Self {
        let mut services = Services::for_test();
        services.limits.batch_bytes = 2 * Batch::packed_len(&Command::Machine("a".into()));
        let mut health =
            ClusterHealth::calm(QuorumConfig::new(0, 3).others(), Duration::from_millis(1));
        health.clock = LogTime::from_micros(77);
        let lanes = Lanes::new(services.limits, Rotation::Sticky);
        Self { batcher: Batcher::new(lane), lanes, health, services, requests: 0 }
    }

    /// Submits each byte as a command.
    fn submit(&mut self, commands: &str) {
        for byte in commands.bytes() {
            self.requests += 1;
            let command = Command::Machine(vec![byte].into());
            self.batcher.enqueue(Some(RequestId(self.requests)), command, Instant::default());
        }
    }

    /// Returns the commands in each batch of the lane afterwards, with `#` for a control command.
    fn seal_at(&mut self, millis: u64) -> Vec<String> {
        let certifier = &mut Acknowledgements::new(QuorumConfig::new(0, 3));
        let alarm = &mut Alarm::new(Instant(millis * 1000));
        self.batcher.seal(&mut self.lanes, certifier, &self.health, alarm, &mut self.services);
        let text = |command: Command<&[u8]>| match command {
            Command::Machine(&[byte]) => char::from(byte),
            _ => '#',
        };
        let batches = self.lanes.get(LANE).into_iter().flat_map(|lane| lane.batches_from(1));
        batches.map(|batch| batch.commands().map(text).collect()).collect()
    }

    fn failures_after_patience(&mut self) -> Vec<(u64, RequestError)> {
        let alarm = &mut Alarm::new(Instant::default() + self.health.patience);
        self.batcher.give_up(&self.lanes, &self.health, alarm, &mut self.services.outbox);
        self.services.outbox.failures_for_test()
    }
}

#[test]
fn full_batches_go_at_once_and_a_partial_one_waits_its_turn_behind_them() {
    let mut member = Member::new(OWN);
    member.submit("abcde");
    assert_eq!(member.seal_at(0), ["ab", "cd"]);
    assert_eq!(member.seal_at(1), ["ab", "cd", "e"]);
    assert_eq!(member.batcher.take_callers(LANE, 1), [1, 2].map(|id| Some(RequestId(id))));
}

#[test]
fn a_command_fails_as_not_executed_only_if_it_never_left() {
    let mut member = Member::new(OWN);
    member.submit("a");
    member.seal_at(0);
    member.health.has_quorum = false;
    member.submit("b");
    assert_eq!(member.seal_at(1), ["a"]);
    assert_eq!(
        member.failures_after_patience(),
        [(1, RequestError::OutcomeUnknown), (2, RequestError::NotExecuted)]
    );
}

#[test]
fn nothing_more_is_sealed_while_the_lane_is_not_being_ordered() {
    let mut member = Member::new(OWN);
    member.submit("a");
    member.seal_at(0);
    member.submit("bc");
    assert_eq!(member.seal_at(600), ["a"]);
    member.lanes.on_decided(&Cut::from_iter([CutEntry { lane: LANE, height: 1, certified: true }]));
    assert_eq!(member.seal_at(601), ["a", "bc"]);
}

#[test]
fn the_batches_that_an_epoch_did_not_run_go_first_in_the_next_unless_nobody_knows_which() {
    let ran = Cut::from_iter([CutEntry { lane: LANE, height: 1, certified: true }]);
    for (ran, expected, unknown) in [(Some(&ran), vec!["cd", "e"], 2), (None, vec!["e"], 4)] {
        let mut member = Member::new(OWN);
        member.submit("abcde");
        member.seal_at(0);
        member.batcher.move_to(OWN, ran, &mut member.services.outbox);
        member.lanes = Lanes::new(member.services.limits, Rotation::Sticky);
        assert_eq!(member.seal_at(0), expected);
        assert_eq!(member.services.outbox.failures_for_test().len(), unknown);
    }
}

#[test]
fn under_a_version_that_is_only_replayed_only_control_commands_go_and_no_time_passes() {
    let mut member = Member::new(OwnLane { is_migrating: true, ..OWN });
    member.submit("ab");
    member.batcher.enqueue_control(None, &Control::Barrier, Instant::default());
    assert_eq!(member.seal_at(0), ["#"]);
    let first = member.lanes.get(LANE).unwrap().batches_from(1).next().unwrap();
    assert_eq!(first.time, LogTime::default());
}
