use super::*;
use crate::Uptime;

const SECOND: Duration = Duration::from_secs(1);
const ROUND_TRIP: Duration = Duration::from_millis(100);

fn seconds(count: u64) -> LogTime {
    LogTime::default().after(Duration::from_secs(count))
}

fn time(machine_boot: u64, uptime: u32, wall: u64) -> Time {
    let uptime = Uptime { machine_boot, now: Instant::default() + SECOND * uptime };
    Time { now: uptime.now, wall: seconds(wall), uptime }
}

/// It showed 1000 when the wall clock showed 5000, ten seconds into the machine's first boot.
fn recovered(now: Time) -> Clock {
    Clock::recover(Some(ClockAnchor::at(time(1, 10, 5000), seconds(1000))), 0, now)
}

fn samples(now: Time, readings: &[(ClockSource, u64)]) -> Vec<ClockSample> {
    let sample = |&(source, steady): &(ClockSource, u64)| ClockSample {
        report: ClockReport { wall: now.wall, steady: seconds(steady), source },
        arrived: now.uptime.now,
        round_trip: ROUND_TRIP,
    };
    readings.iter().map(sample).collect()
}

/// What a recovered clock shows after steering, unless it is still a guess. Log time is at 900.
fn steered(quorums: QuorumConfig, now: Time, readings: &[(ClockSource, u64)]) -> Option<u64> {
    let mut clock = recovered(now);
    clock.raise_to(seconds(900), now);
    clock.steer(quorums, &samples(now, readings), now);
    (!clock.is_guess()).then(|| clock.read(now).since(LogTime::default()).as_secs())
}

#[test]
fn a_restart_counts_uptime_and_a_reboot_guesses_from_the_advance_of_the_wall_clock() {
    for (now, is_guess, expected) in [
        (time(1, 70, 99_000), false, 1060),
        (time(2, 70, 5030), true, 1030),
        (time(2, 70, 0), true, 1000),
    ] {
        let clock = recovered(now);
        assert_eq!((clock.is_guess(), clock.read(now)), (is_guess, seconds(expected)));
    }
}

#[test]
fn one_voter_that_has_kept_the_time_outweighs_any_number_of_guesses() {
    let readings = [(ClockSource::WallClock, 9000), (ClockSource::Uptime, 1050)];
    assert_eq!(steered(QuorumConfig::new(0, 3), time(2, 1, 13_000), &readings), Some(1050));
}

#[test]
fn guesses_count_only_after_a_wait_for_the_other_voters_and_then_the_least_of_a_quorum_does() {
    let (quorums, now, later) = (QuorumConfig::new(0, 3), time(2, 1, 13_000), time(2, 2, 13_001));
    let (mut clock, samples) = (recovered(now), samples(now, &[(ClockSource::WallClock, 1050)]));
    clock.steer(quorums, &samples, now);
    assert!(clock.is_guess());
    clock.steer(quorums, &samples, later);
    assert_eq!((clock.is_guess(), clock.read(later)), (false, seconds(1051).after(ROUND_TRIP)));
}

#[test]
fn a_copy_that_is_behind_the_log_holds_nobody_back() {
    assert_eq!(
        steered(QuorumConfig::new(0, 3), time(1, 70, 0), &[(ClockSource::Quorum, 400)]),
        Some(1060)
    );
}

#[test]
fn a_guess_that_is_behind_the_log_still_outvotes_one_that_is_far_ahead() {
    assert_eq!(
        steered(QuorumConfig::new(0, 2), time(2, 1, 90_000), &[(ClockSource::WallClock, 400)]),
        Some(900)
    );
}

#[test]
fn a_members_own_anchor_does_not_overrule_a_quorum_that_has_gone_on_from_an_earlier_time() {
    let readings = [(ClockSource::Quorum, 950); 2];
    assert_eq!(steered(QuorumConfig::new(0, 3), time(1, 70, 0), &readings), Some(950));
}

#[test]
fn a_wrong_guess_that_a_liar_confirms_waits_for_the_honest_voters() {
    let (quorums, now) = (QuorumConfig::byzantine(0, 4, 0), time(2, 1, 90_000));
    let readings =
        [(ClockSource::Quorum, 86_000), (ClockSource::Quorum, 1060), (ClockSource::Uptime, 1060)];
    assert_eq!(steered(quorums, now, &readings[..2]), None);
    assert_eq!(steered(quorums, now, &readings), Some(1060));
}

#[test]
fn a_liar_moves_no_clock_whatever_source_it_claims() {
    let (quorums, now) = (QuorumConfig::byzantine(0, 4, 0), time(1, 70, 0));
    for lie in [1001, 90_000] {
        for honest in [ClockSource::WallClock, ClockSource::Uptime, ClockSource::Quorum] {
            assert_eq!(
                steered(quorums, now, &[(ClockSource::Quorum, lie), (honest, 1060)]),
                Some(1060)
            );
        }
    }
}

#[test]
fn an_anchor_is_logged_again_only_after_a_step() {
    let mut clock = recovered(time(1, 70, 5060));
    assert_eq!(clock.take_anchor(time(1, 80, 5070)), None);
    let anchor = clock.take_anchor(time(1, 90, 7000));
    let rebooted = time(2, 1, 7005);
    assert_eq!(Clock::recover(anchor, 0, rebooted).read(rebooted), seconds(1085));
}

#[test]
fn the_date_steps_only_after_a_quorum_has_disagreed_in_one_way_for_ten_seconds() {
    const MINUTE: i64 = 60_000_000;
    let mut watch = DateWatch::default();
    let mut observe = |second: u32, skews: [i64; 3]| {
        watch.observe(QuorumConfig::new(0, 3), &skews, None, Instant::default() + SECOND * second)
    };
    assert!((0..30).all(|second| observe(second, [MINUTE, 0, -MINUTE]).is_none()));
    assert!((30..39).all(|second| observe(second, [200_000, 200_000, 0]).is_none()));
    assert!((39..49).all(|second| observe(second, [MINUTE, 2 * MINUTE, 0]).is_none()));
    assert_eq!(observe(49, [MINUTE, 2 * MINUTE, 0]), Some(MINUTE));
}

#[test]
fn a_step_that_waits_in_the_log_is_moved_again_only_if_the_clocks_have_stepped_since() {
    let steps = |skew: i64| {
        let mut watch = DateWatch::default();
        Vec::from_iter((0..15).filter_map(|second| {
            let now = Instant::default() + SECOND * second;
            watch.observe(QuorumConfig::new(0, 3), &[skew; 3], Some(-100_500), now)
        }))
    };
    assert_eq!(steps(-100_800), []);
    assert_eq!(steps(-900_000), [-900_000]);
    assert_eq!(steps(100_800), [100_800]);
}
