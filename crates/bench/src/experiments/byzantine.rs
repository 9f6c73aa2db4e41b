//! What it costs to believe no single member.

use std::time::{Duration, Instant};

use hedgerow::{Certificates, CommitRule};
use hedgerow_consensus::{
    Keyring, MemberIndex, MemberSet, QuorumConfig, SignatureCollector, Signer, SigningDomain,
    Statement, Topic,
};
use rustix::process::Signal;

use super::{Lab, throughput};
use crate::load::{Load, Plan, successes};
use crate::report::Table;
use crate::statistics::{median, millis};
use crate::targets::Deployment;
use crate::{Cluster, Outcome};

const SPAN: Duration = Duration::from_secs(3);
const SIZES: [usize; 6] = [4, 7, 16, 31, 64, 128];

const CLUSTERS: [(&str, &[&str]); 4] = [
    ("QuePaxa", &["init"]),
    ("HotStuff", &["init", "--engine=hotstuff"]),
    ("HotStuff, three-chain", &["init", "--engine=hotstuff", "--commit-rule=three-chain"]),
    ("HotStuff, BLS", &["init", "--engine=hotstuff", "--certificates=bls"]),
];

/// Four members under each form of HotStuff with a proxy, and under QuePaxa without.
pub fn hotstuff(lab: &Lab) -> anyhow::Result<Outcome> {
    let round = |_| Result::from_iter(CLUSTERS.map(|(name, init)| measure(lab, name, init)));
    let rounds: Vec<Vec<_>> = (0..lab.rounds).map(round).collect::<anyhow::Result<_>>()?;
    let mut table = Table::new([
        "Four members",
        "SET, -P 64",
        "To QuePaxa",
        "One client",
        "Gap, leader killed",
        "Longest",
        "Throughput kept",
    ]);
    for (at, (name, _)) in CLUSTERS.iter().enumerate() {
        let of = |figure: usize| rounds.iter().map(move |round| round[at][figure]);
        table.push([
            name.to_string(),
            format!("{:.0}k", median(of(0)) / 1e3),
            format!("{:.2}", median(rounds.iter().map(|round| round[at][0] / round[0][0]))),
            format!("{:.1} ms", median(of(1))),
            format!("{:.0} ms", median(of(2))),
            format!("{:.0} ms", of(2).fold(0.0, f64::max)),
            format!("{:.0}%", 100.0 * median(of(3))),
        ]);
    }
    Ok(Outcome::real("HotStuff", table))
}

fn measure(lab: &Lab, name: &str, init: &[&str]) -> anyhow::Result<[f64; 4]> {
    lab.note(name);
    let cluster = Cluster::start_from(&lab.binary, 4, None, init)?;
    let alone = Load::run(&[cluster.endpoint(0)], Plan::ONE_AT_A_TIME, SPAN / 3)?;
    let latency = median(alone.iter().map(|it| millis(it.ended - it.due)));
    let rate = throughput::PIPELINED_SET.shortened(2).rate(cluster.redis_ports[0])?;

    // The lead may move under load, and the fault must hit whoever has it.
    loop {
        let leader = cluster.leader(0)?;
        let load = Load::start(&[cluster.endpoint((leader + 1) % 4)], Plan::FLAT_OUT)?;
        std::thread::sleep(SPAN);
        if cluster.leader(0)? != leader {
            load.stop();
            continue;
        }
        let struck = Instant::now();
        cluster.process(leader).signal(Signal::KILL)?;
        std::thread::sleep(SPAN);
        let mut samples = load.abort();
        samples.retain(|sample| sample.has_succeeded && sample.ended < struck + SPAN);
        samples.sort_by_key(|sample| sample.ended);
        let (before, after) = samples.split_at(samples.partition_point(|it| it.ended < struck));
        // What was under way may be answered without a new commit, so the first second is searched.
        let soon = after.iter().map(|it| it.ended).take_while(|&at| at < struck + SPAN / 3);
        let times = Vec::from_iter([struck].into_iter().chain(soon).chain([struck + SPAN / 3]));
        let gap = times.windows(2).map(|pair| millis(pair[1] - pair[0])).fold(0.0, f64::max);
        return Ok([rate, latency, gap, successes(after) as f64 / successes(before) as f64]);
    }
}

/// The signatures that all members receive, by their number.
pub fn authenticators(_: &Lab) -> anyhow::Result<Outcome> {
    let mut table = Table::new([
        "Members",
        "Decision: messages",
        "aggregates",
        "in lists",
        "New leader: messages",
        "aggregates",
        "in lists",
    ]);
    for members in SIZES {
        let [decision, change] = hedgerow_sim::census(members, CommitRule::TwoChain);
        table.push(
            [
                members,
                decision.messages,
                decision.in_aggregates,
                decision.in_lists,
                change.messages,
                change.in_aggregates,
                change.in_lists,
            ]
            .map(|count| count.to_string()),
        );
    }
    Ok(Outcome::simulated("HotStuff's authenticators", table))
}

/// The time to check one certificate, and its size.
pub fn certificates(lab: &Lab) -> anyhow::Result<Outcome> {
    let mut table = Table::new(["Members", "Ed25519: check", "bytes", "BLS: check", "bytes"]);
    for members in SIZES {
        let [[list, list_bytes], [aggregate, aggregate_bytes]] =
            [Certificates::Ed25519, Certificates::Bls].map(|scheme| weigh(lab, members, scheme));
        table.push([members.to_string(), list, list_bytes, aggregate, aggregate_bytes]);
    }
    Ok(Outcome::real("Certificates", table))
}

fn weigh(lab: &Lab, members: usize, scheme: Certificates) -> [String; 2] {
    let (domain, quorum) =
        (SigningDomain { cluster: 1, scheme }, QuorumConfig::byzantine(0, members, 0).quorum());
    let signers = Vec::from_iter((0..members).map(|it| Signer::new([it as u8; 32], domain)));
    let keyring = Keyring::new(&Vec::from_iter(signers.iter().map(Signer::public_key)), domain);
    let vote = Statement { epoch: 1, topic: Topic::Vote, slot: (0, 1), digest: [0; 32] };
    let mut tally = SignatureCollector::new(vote);
    (0..)
        .zip(&signers)
        .for_each(|(at, signer)| tally.add(MemberIndex(at), signer.sign(&vote), false));
    let certificate =
        tally.certify(&keyring, quorum, &mut MemberSet::default()).expect("all signed");
    let check = |_| {
        let start = Instant::now();
        assert!(keyring.verify(&vote, &certificate, quorum));
        millis(start.elapsed())
    };
    let bytes = postcard::to_stdvec(&certificate).expect("it is plain data").len();
    [format!("{:.2} ms", median((0..20 * lab.rounds).map(check))), bytes.to_string()]
}
