use hedgerow_consensus::{
    AnyEngine, Cut, CutEntry, EngineKind, Evidence, MemberId, Realm, Scheme, Seat, Signer, Tip,
    Topic, Urgency,
};

use super::decode::{BATCH_BYTES_MAX, BATCHES_MAX, PLAIN_BYTES_MAX};
use super::*;
use crate::audit::Finding;
use crate::batch::Command;
use crate::charter::{Bar, Stage};
use crate::clock::Source;
use crate::control::Control;
use crate::journal::Record;
use crate::post::Post;
use crate::roster::tests::contact;
use crate::roster::{Amendment, Roster};
use crate::{Change, ClientKey, Exhibit, KeyHolder, Lineup, LogTime, PeerId, Version};

const LANE: LaneId = LaneId { member: MemberId(1), incarnation: 2 };

const MARK: SyncMark = SyncMark { boot: 4, frame: 5 };

fn seat() -> Seat {
    Seat::new(0, 3)
}

fn cut() -> Cut {
    Cut::from_iter([CutEntry { lane: LANE, height: 300, certified: false }])
}

fn one_of_each() -> Vec<Bytes> {
    let (stamp, span) = (Stamp { incarnation: 2, sent: Instant(5) }, Duration::from_micros(6));
    let (wall, nonce) = (LogTime::from_micros(8), Nonce { incarnation: 2, round: 3 });
    let signer = Signer::new([1; 32], Realm { cluster: 7, scheme: Scheme::Simulated });
    let tip = Tip { member: LANE.member, height: 3, digest: [5; 32] };
    let signature = signer.sign(&tip.statement(2, Topic::Claim));
    let claim = Claim { tip, signature: signature.clone() };
    let certified = LaneCertificate { tip, certificate: Default::default() };
    let client = ClientKey { name: "c".into(), key: signer.public_key() };
    let lineup = Lineup {
        epoch: 2,
        voters: vec![contact(0)],
        clients: vec![client.clone()],
        ..Lineup::default()
    };
    let removal = Amendment::Ordered(Change::Remove(PeerId(1)), None);
    let roster =
        Roster::of_founders(&[0, 1].map(contact), EngineKind::Racs, 5).amended(&removal).unwrap();
    let amendments = [
        removal,
        Amendment::Ordered(Change::Add(contact(2)), None),
        Amendment::Ordered(Change::Admit(client), Some(signature.clone())),
        Amendment::Ordered(Change::Revoke("c".into()), None),
        Amendment::Promote(PeerId(2), 9),
        Amendment::Ordered(Change::Engine(EngineKind::Rabia), None),
        Amendment::Upgrade(Version::V2),
    ];
    let controls = amendments.map(|it| Control::Amend(2, it)).into_iter().chain([
        Control::Barrier,
        Control::Audit(4),
        Control::SetDateOffset { from: 1, to: -1 },
        Control::KeyUsed(KeyHolder::Member(PeerId(1)), 3),
        Control::Endorse(2, signature.clone()),
    ]);
    let commands =
        controls.map(|it| Command::Control(it.encode())).chain([Command::Machine("one".into())]);
    let (batches, chunk) = (
        vec![Batch::new(wall, Vec::from_iter(commands).iter())],
        ChunkId { transfer: nonce, index: 6 },
    );
    let decisions = vec![Decision { cut: cut(), note: vec![1, 2], proof: vec![3] }];
    let mut post = Post { epoch: 2, mark: MARK, ..Post::default() };
    let clock = ClockReport { wall, steady: LogTime::from_micros(7), source: Source::Quorum };
    for message in [
        Message::Heartbeat(Box::new(Heartbeat {
            credentials: Credentials { disk: 9, stage: Stage::Founded, roster },
            pulse: Pulse { stamp, echo: Some((stamp, span)), wants_echo: true, clock },
            survey: Survey {
                round_trips: vec![(PeerId(1), span)],
                sync_time: span,
                commands: 9,
                is_unfit: true,
                is_disk_full: false,
                is_lagging: true,
            },
            progress: Progress { decided: 5, applied: 4, recoverable: 3 },
            history: HistoryPoint { position: 4, digest: 5, landmark: 6 },
            marks: MarkReport { seen: Some(MARK), confirmed: None },
            lanes: vec![LaneReport { lane: LANE, held: 7, stored: 6, certified: 5 }],
            audit: AuditReport {
                latest: Some(Finding { epoch: 1, position: 2, bytes: 3, digest: [7; 32] }),
                signature: Some(signature.clone()),
                is_running: true,
            },
            wants_vote: false,
            testimony: Some(Testimony {
                lineup_epoch: 2,
                handovers: vec![Handover { lineup, certificate: Default::default() }],
                claim: Some(claim.clone()),
                certificates: vec![certified.clone()],
            }),
        })),
        Message::Vouch(Vouch::Claim(claim)),
        Message::Vouch(Vouch::Custody(3, signature)),
        Message::Vouch(Vouch::Certified(certified)),
        Message::Fetch(Fetch::Links { lane: LANE, first: 3, through: 5, applied: 4 }),
        Message::Links(Links { lane: LANE, first: 3, batches: Vec::new(), rest: vec![[5; 32]] }),
        Message::Batches { lane: LANE, first: 3, batches, fetched: true },
        Message::Stored { lane: LANE, height: 3 },
        Message::Certified { lane: LANE, height: 3 },
        Message::Fetch(Fetch::Batches { lane: LANE, first: 3, applied: 4 }),
        Message::Fetch(Fetch::Decisions { first: 3 }),
        Message::Decisions { first: 3, decisions, fetched: false },
        Message::Forked(4),
        Message::Probe(nonce),
        Message::Touched(nonce, Mark(4)),
        Message::Transfer(Transfer::Offer(Offer { position: 4, floor: 3, attestation: None })),
        Message::Transfer(Transfer::Fetch(chunk)),
        Message::Transfer(Transfer::Chunk(chunk, "bytes".into())),
        Message::Transfer(Transfer::Gone(nonce)),
    ] {
        post.send(MemberId(1), message);
    }
    // Rabia's offer. The engines' crate pins all that they say.
    post.send_for_engine(MemberId(1).into(), (2u8, 0u8, cut()), Urgency::Prompt);
    post.messages.into_iter().map(|letter| letter.bytes).collect()
}

/// If this fails, members of two releases no longer understand each other: raise the version.
#[test]
fn the_messages_of_this_protocol_version_are_pinned() {
    let hex = |bytes: &Bytes| format!("{bytes:x}\n");
    let messages: String = one_of_each().iter().map(hex).collect();
    assert_eq!(format!("version {PROTOCOL_VERSION}\n{messages}"), include_str!("pinned.txt"));
}

#[test]
fn a_message_that_is_cut_short_or_names_a_stranger_is_refused() {
    for bytes in one_of_each() {
        assert!(decode::<AnyEngine>(&bytes, 2, seat()).is_ok());
        assert!((0..bytes.len()).all(|end| decode::<AnyEngine>(&bytes[..end], 2, seat()).is_err()));
    }
    let is_refused = |bytes: &&Bytes| decode::<AnyEngine>(bytes, 2, Seat::new(0, 1)).is_err();
    let name_no_member = 11;
    assert_eq!(
        one_of_each().iter().filter(is_refused).count(),
        one_of_each().len() - name_no_member
    );
}

#[test]
fn only_data_may_be_large_and_no_list_decodes_to_far_more_than_its_bytes() {
    let takes = |message| {
        let bytes = encode(&Envelope { mark: MARK, epoch: 2, body: Body::<()>::Replica(message) });
        decode::<AnyEngine>(&bytes, 2, seat()).is_ok()
    };
    let batch =
        |bytes| Batch::new(LogTime::default(), [Command::Machine(vec![0; bytes].into())].iter());
    let sent = |batches| Message::Batches { lane: LANE, first: 1, batches, fetched: false };
    let links = |batches| Message::Links(Links { lane: LANE, first: 1, batches, rest: Vec::new() });
    for wrap in [sent, links] {
        assert!(takes(wrap(vec![batch(PLAIN_BYTES_MAX)])));
        assert!(!takes(wrap(vec![batch(0); BATCHES_MAX + 1])));
    }
    assert!(!takes(sent(vec![batch(BATCH_BYTES_MAX)])));
    let chunk = ChunkId { transfer: Nonce { incarnation: 1, round: 1 }, index: 0 };
    assert!(takes(Message::Transfer(Transfer::Chunk(chunk, vec![0; PLAIN_BYTES_MAX].into()))));
    let decisions = vec![Decision { proof: vec![0; PLAIN_BYTES_MAX], ..Decision::default() }];
    assert!(!takes(Message::Decisions { first: 1, decisions, fetched: false }));
}

#[test]
fn the_refusals_of_changes_are_pinned() {
    use crate::Refusal::*;
    let no_quorum = NoQuorum { voters: 5, needed: 3, unwell: vec!["b".into()] };
    let all =
        [Overtaken, Unknown, Taken("a".into()), Full, Unsigned, OtherTrust, LastVoter, no_quorum];
    assert_eq!(encode(&all), [0, 1, 2, 1, b'a', 3, 4, 5, 6, 7, 5, 3, 1, 1, b'b']);
    assert_eq!(encode(&[TooFewSeats, NewcomerWaits("c".into())]), [8, 9, 1, b'c']);
}

/// The stored fixtures are of runs without faults, which leave none of these.
#[test]
fn the_records_of_faults_are_pinned() {
    let bars = [Bar::Lost, Bar::Diverged(4), Bar::Forked(5)].map(Stage::Barred);
    assert_eq!(encode(&bars), [3, 0, 3, 1, 4, 3, 2, 5]);
    let decision = Decision { cut: Cut::default(), note: vec![1], proof: vec![2] };
    assert_eq!(encode(&Record::<()>::Anchor(7, 8, decision)), [5, 7, 8, 0, 1, 1, 1, 2]);

    let signer = Signer::new([1; 32], Realm { cluster: 7, scheme: Scheme::Simulated });
    let signed = [[5; 32], [6; 32]].map(|digest| {
        let statement = Tip { member: LANE.member, height: 3, digest }.statement(2, Topic::Claim);
        (statement, signer.sign(&statement))
    });
    let expected = [&[6, 9][..], &encode(&signed)].concat();
    let exhibit = Exhibit { culprit: PeerId(9), evidence: Evidence(signed) };
    assert_eq!(encode(&Record::<()>::Exhibit(exhibit.into())), expected);
}
