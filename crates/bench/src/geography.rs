//! The five regions of QuePaxa's evaluation, and the least that a write can take among them.

use std::time::Duration;

pub(crate) const REGIONS: [&str; 5] = ["São Paulo", "Ireland", "Tokyo", "Mumbai", "Singapore"];

/// Round figures for a cloud's links, with the paper's mean of 180 ms.
const ROUND_TRIP_MILLIS: [[u64; 5]; 5] = [
    [0, 175, 255, 300, 325],
    [175, 0, 200, 120, 170],
    [255, 200, 0, 125, 70],
    [300, 120, 125, 0, 60],
    [325, 170, 70, 60, 0],
];

pub(crate) const MEAN_ROUND_TRIP: Duration = Duration::from_millis(180);

pub(crate) fn one_way(from: usize, to: usize) -> Duration {
    Duration::from_millis(ROUND_TRIP_MILLIS[from][to]) / 2
}

/// To the leader, from there to a quorum of `voters`, and from them back.
pub(crate) fn write_time(origin: usize, leader: usize, voters: &[usize]) -> Duration {
    let vote = |&voter: &usize| one_way(leader, voter) + one_way(voter, origin);
    let mut votes = Vec::from_iter(voters.iter().map(vote));
    votes.sort();
    one_way(origin, leader) + votes[REGIONS.len() / 2]
}

pub(crate) fn mean_write_time(leader: usize, members: &[usize]) -> Duration {
    let total: Duration = members.iter().map(|&origin| write_time(origin, leader, members)).sum();
    total / members.len() as u32
}

pub(crate) fn best_leader(members: &[usize]) -> usize {
    *members.iter().min_by_key(|&&it| mean_write_time(it, members)).expect("there are members")
}

/// The least that the farthest client can wait once `leader` is frozen. Its write just misses the leader, the silence
/// reaches the best hedger, that decides in QuePaxa's three rounds, and the decision goes to the client.
pub(crate) fn least_takeover(leader: usize) -> Duration {
    let others = || (0..REGIONS.len()).filter(move |&it| it != leader);
    let round = |from| {
        let mut round_trips = Vec::from_iter(others().map(|to| 2 * one_way(from, to)));
        round_trips.sort();
        round_trips[REGIONS.len() / 2]
    };
    let wait = |origin, hedger| {
        one_way(origin, leader)
            + one_way(leader, hedger)
            + 3 * round(hedger)
            + one_way(hedger, origin)
    };
    others()
        .filter_map(|origin| others().map(|it| wait(origin, it)).min())
        .max()
        .unwrap_or_default()
}
