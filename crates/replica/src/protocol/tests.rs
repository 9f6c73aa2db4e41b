//! Pinned forms, and values that other modules' tests start from.

use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::{
    AnyMessage, Cut, CutEntry, Decision, EngineKind, Evidence, Instant, LaneCertificate, LaneId,
    MemberIndex, QuorumConfig, ReadIndex, Scheme, Signer, SigningDomain, Tip, Topic,
};
use hedgerow_machine::{LogTime, Version};

use super::decode::{BATCH_BYTES_MAX, PLAIN_BYTES_MAX};
use super::lane::BATCHES_MAX;
use hedgerow_store::Excerpt;

use super::*;
use crate::config::Config;
use crate::interface::{Time, Uptime};

pub(crate) fn contact(id: u64) -> Contact {
    Contact { id: MemberId(id), name: format!("m{id}"), address: format!("host:{id}"), key: None }
}

pub(crate) fn requested(change: Change) -> ConfigChange {
    ConfigChange::Requested { change, signature: None }
}

pub(crate) fn time_at(micros: u64) -> Time {
    let now = Instant(micros);
    Time { now, wall: LogTime::from_micros(micros), uptime: Uptime { machine_boot: 1, now } }
}

/// The configuration of a member that is alone.
pub(crate) fn config() -> Config {
    Config {
        cluster: 7,
        group: GroupId::ROOT,
        hash_key: [0; 16],
        me: MemberId(0),
        founders: vec![contact(0)],
        engine: EngineKind::default(),
        entropy: 1,
        limits: Default::default(),
        byzantine: None,
        supported: Version::LATEST,
        is_salvaging: false,
        has_peers: true,
        owns_directory: true,
    }
}

/// Rabia's offer of `cut`. The engines' crate pins all that they say.
pub(crate) fn engine_message(cut: &Cut) -> AnyMessage {
    postcard::from_bytes(&encode(&(2u8, 0u8, cut))).unwrap()
}

const LANE: LaneId = LaneId { member: MemberIndex(1), incarnation: 2 };
const MARK: SyncMark = SyncMark { admission: 3, boot: 4, frame: 5 };
const NONCE: Nonce = Nonce { incarnation: 2, round: 3 };
const CHUNK: ChunkId = ChunkId { transfer: NONCE, index: 6 };
const TIP: Tip = Tip { member: LANE.member, height: 3, digest: [5; 32] };

fn quorums() -> QuorumConfig {
    QuorumConfig::new(0, 3)
}

fn signer() -> Signer {
    Signer::new([1; 32], SigningDomain { cluster: 7, scheme: Scheme::Simulated })
}

fn client() -> ClientKey {
    ClientKey { name: "c".into(), key: signer().public_key() }
}

fn claim() -> LaneClaim {
    LaneClaim { tip: TIP, signature: signer().sign(&TIP.statement(2, Topic::Claim)) }
}

fn certificate() -> LaneCertificate {
    LaneCertificate { tip: TIP, certificate: Default::default() }
}

fn membership() -> Membership {
    let founders = Membership::of_founders(&[0, 1].map(contact), EngineKind::Racs, 5);
    let founders = Membership { version: Version::V2, ..founders };
    founders.after(&requested(Change::Remove(MemberId(1)))).unwrap().unwrap()
}

fn heartbeat() -> Heartbeat {
    let (stamp, span) = (Stamp { incarnation: 2, sent: Instant(5) }, Duration::from_micros(6));
    let [wall, steady] = [8, 7].map(LogTime::from_micros);
    let validator_set = ValidatorSet {
        epoch: 2,
        voters: vec![contact(0)],
        clients: vec![client()],
        ..ValidatorSet::default()
    };
    let entry = EntryId { batch: BatchId { position: 5, lane: LANE, height: 6 }, index: 7 };
    Heartbeat {
        skip: Some(Skip { entry, is_void: true }),
        supported: Version::V2,
        credentials: Credentials {
            admission: Admission { number: 3, disk: 9, since: 4 },
            stage: Stage::Founded,
            membership: Some(membership()),
        },
        pulse: Pulse {
            stamp,
            echo: Some(Echo { stamp, held_for: span }),
            wants_echo: true,
            clock: ClockReport { wall, steady, source: ClockSource::Quorum },
        },
        stats: PeerStats {
            nomination: Some(Nomination { made_at: steady, member: MemberId(1) }),
            round_trips: vec![(MemberId(1), span)],
            sync_time: span,
            commands: 9,
            is_unfit: true,
            is_disk_full: false,
            is_lagging: true,
            is_on_reserve: true,
            store: StoreHealth::Damaged,
        },
        progress: Progress { decided: 5, applied: 4, recoverable: 3 },
        history: HistoryPoint { position: 4, digest: 5, landmark: 6 },
        marks: MarkReport { seen: Some(MARK), confirmed: None },
        lanes: vec![LaneReport { lane: LANE, held: 7, stored: 6, certified: 5 }],
        check: CheckReport {
            latest: Some(StateDigest { epoch: 1, position: 2, bytes: 3, digest: [7; 32] }),
            signature: Some(claim().signature),
            is_running: true,
            is_copy: false,
            computed_since: 1,
        },
        wants_vote: false,
        lane_proofs: LaneProofs { claim: Some(claim()), certificates: vec![certificate()] },
        membership_proofs: MembershipProofs {
            known_epoch: 2,
            proofs: vec![EpochChangeProof { validator_set, certificate: Default::default() }],
        },
    }
}

/// A batch with every kind of control command.
fn batch() -> Batch {
    let changes = [
        requested(Change::Remove(MemberId(1))),
        requested(Change::Add(contact(2))),
        ConfigChange::Requested {
            change: Change::Admit(client()),
            signature: Some(claim().signature),
        },
        requested(Change::Revoke("c".into())),
        ConfigChange::Promote { learner: MemberId(2), disk: 9 },
        requested(Change::Engine(EngineKind::Rabia)),
        ConfigChange::Upgrade(Version::V2),
        requested(Change::HoldVersion),
        requested(Change::ReleaseVersion),
    ];
    let controls =
        changes.map(|change| Control::Reconfigure { epoch: 2, change }).into_iter().chain([
            Control::Barrier,
            Control::Check { asked_at: 4 },
            Control::SetDateOffset { from: 1, to: -1 },
            Control::KeyUsed { holder: KeyHolder::Member(MemberId(1)), generation: 3 },
            Control::SetDiskSize(Some(9)),
            Control::SetOutOfSpace(true),
            Control::Endorse { epoch: 2, signature: claim().signature },
        ]);
    let commands = controls
        .map(|it| Command::Control(encode(&it).into()))
        .chain([Command::Machine("one".into())]);
    Batch::new(LogTime::from_micros(8), Vec::from_iter(commands).iter())
}

fn sealed(message: Message) -> Bytes {
    encode(&Envelope { mark: MARK, epoch: 2, message }).into()
}

fn one_of_each() -> Vec<Bytes> {
    let cut = Cut::from_iter([CutEntry { lane: LANE, height: 300, certified: false }]);
    let decisions = vec![Decision { cut: cut.clone(), payload: vec![1, 2], proof: vec![3] }];
    let page = ChainPage { lane: LANE, first: 3, batches: Vec::new(), rest: vec![[5; 32]] };
    let point = LogPoint { position: 4, is_amid_cut: true };
    let span = postcard::from_bytes(&[0, 4]).unwrap();
    let pairs = vec![(b"k".to_vec().into(), b"v".to_vec().into())];
    let excerpts = vec![Excerpt::Pairs(pairs), Excerpt::Damaged, Excerpt::TooLarge];
    let control_state = ControlState { membership: membership(), ..ControlState::default() };
    let manifest = Manifest { position: 4, control_state, ..Manifest::default() };
    let messages = [
        Message::Heartbeat(heartbeat().into()),
        Message::Lane(LaneMessage::Claim(claim())),
        Message::Lane(LaneMessage::Custody { height: 3, signature: claim().signature }),
        Message::Lane(LaneMessage::Certificate(certificate())),
        Message::Fetch(Fetch::ChainPage { lane: LANE, first: 3, through: 5, delivered: 4 }),
        Message::Lane(LaneMessage::ChainPage(page)),
        Message::Lane(LaneMessage::Batches {
            lane: LANE,
            first: 3,
            batches: vec![batch()],
            fetched: true,
        }),
        Message::Lane(LaneMessage::Stored { lane: LANE, height: 3 }),
        Message::Lane(LaneMessage::Certified { lane: LANE, height: 3 }),
        Message::Fetch(Fetch::Batches { lane: LANE, first: 3, delivered: 4 }),
        Message::Fetch(Fetch::Decisions { first: 3 }),
        Message::Decisions { first: 3, decisions, fetched: false },
        Message::Forked(4),
        Message::Rejoin(6, heartbeat().history),
        Message::Readmitted(heartbeat().credentials.admission, heartbeat().history),
        Message::ReadIndexRequest(NONCE),
        Message::ReadIndexReply(NONCE, ReadIndex(4)),
        Message::Transfer(Transfer::Offer(Offer { position: 4, floor: 3, attestation: None })),
        Message::Transfer(Transfer::Fetch(CHUNK, "answer".into())),
        Message::Transfer(Transfer::Chunk(CHUNK, "bytes".into())),
        Message::Transfer(Transfer::Gone(NONCE)),
        Message::Transfer(Transfer::Want(5)),
        Message::ExcerptRequest(ExcerptRequest {
            id: NONCE,
            since: point,
            places: vec![TablePart { table: "t".into(), span }],
            is_last_resort: true,
        }),
        Message::Excerpts(Excerpts {
            id: NONCE,
            point,
            checkpoint: NONCE,
            excerpts,
            headway: Headway::AfterGap,
        }),
        Message::ManifestOffer(ManifestOffer { manifest, floor: 3 }.into()),
        Message::Engine(engine_message(&cut)),
    ];
    messages.map(sealed).into()
}

/// If this fails, members of two releases no longer understand each other.
#[test]
fn the_messages_of_version_2_are_pinned() {
    let messages: String = one_of_each().iter().map(|bytes| format!("{bytes:x}\n")).collect();
    assert_eq!(messages, include_str!("messages-2.txt"));
}

#[test]
fn a_message_that_is_cut_short_or_names_a_stranger_is_refused() {
    for bytes in one_of_each() {
        assert!(decode(&bytes, 2, quorums(), false).is_ok());
        assert!((0..bytes.len()).all(|end| decode(&bytes[..end], 2, quorums(), false).is_err()));
    }
    let is_refused = |bytes: &&Bytes| decode(bytes, 2, QuorumConfig::new(0, 1), false).is_err();
    let name_no_member = 17;
    assert_eq!(
        one_of_each().iter().filter(is_refused).count(),
        one_of_each().len() - name_no_member
    );
}

#[test]
fn only_data_may_be_large_and_no_list_decodes_to_far_more_than_its_bytes() {
    let takes = |message| decode(&sealed(message), 2, quorums(), false).is_ok();
    let batch =
        |bytes| Batch::new(LogTime::default(), [Command::Machine(vec![0; bytes].into())].iter());
    let sent = |batches| LaneMessage::Batches { lane: LANE, first: 1, batches, fetched: false };
    let page = |batches| {
        LaneMessage::ChainPage(ChainPage { lane: LANE, first: 1, batches, rest: Vec::new() })
    };
    for wrap in [sent, page] {
        assert!(takes(Message::Lane(wrap(vec![batch(PLAIN_BYTES_MAX)]))));
        assert!(!takes(Message::Lane(wrap(vec![batch(0); BATCHES_MAX + 1]))));
    }
    assert!(!takes(Message::Lane(sent(vec![batch(BATCH_BYTES_MAX)]))));
    assert!(takes(Message::Transfer(Transfer::Chunk(CHUNK, vec![0; PLAIN_BYTES_MAX].into()))));
    let pairs = vec![(b"k".to_vec().into(), vec![0; PLAIN_BYTES_MAX].into())];
    let (point, headway) = (LogPoint::default(), Headway::Applying);
    let answer = Excerpts {
        id: NONCE,
        point,
        checkpoint: NONCE,
        excerpts: vec![Excerpt::Pairs(pairs)],
        headway,
    };
    let answer = sealed(Message::Excerpts(answer));
    assert!(decode(&answer, 2, quorums(), false).is_ok());
    assert!(decode(&answer, 2, quorums(), true).is_err());
    let decisions = vec![Decision { proof: vec![0; PLAIN_BYTES_MAX], ..Decision::default() }];
    assert!(!takes(Message::Decisions { first: 1, decisions, fetched: false }));
}

#[test]
fn a_checkpoint_of_a_later_version_is_refused_by_that_version_whatever_follows_it() {
    let later = Version::LATEST.successor();
    let control_state = ControlState {
        membership: Membership { version: later, ..membership() },
        ..ControlState::default()
    };
    let mut header = metadata_header(&Manifest { control_state, ..Manifest::default() });
    assert!(read_manifest(&mut &header[..], later).is_ok());
    header.truncate(header.len() - 20);
    let refusal = read_manifest(&mut &header[..], Version::LATEST);
    assert!(
        matches!(refusal, Err(ManifestError::UnknownVersion(it)) if it.first_release() == later.first_release())
    );
}

/// The stored fixtures are of runs without faults, which leave none of these.
#[test]
fn the_records_of_faults_are_pinned() {
    let stages =
        [FenceReason::Lost, FenceReason::Diverged(4), FenceReason::Forked(5)].map(Stage::Fenced);
    assert_eq!(encode(&stages), [3, 0, 3, 1, 4, 3, 2, 5]);
    let decision = Decision { cut: Cut::default(), payload: vec![1], proof: vec![2] };
    assert_eq!(encode(&Record::LastProven(7, 8, decision)), [5, 7, 8, 0, 1, 1, 1, 2]);
    let provenance =
        Provenance { computed_since: 3, agreed_until: 4, is_copy: true, is_copying: false };
    assert_eq!(encode(&Record::Provenance(provenance)), [12, 3, 4, 1, 0]);

    let signer = Signer::new([1; 32], SigningDomain { cluster: 7, scheme: Scheme::Simulated });
    let signed = [[5; 32], [6; 32]].map(|digest| {
        let statement = Tip { member: LANE.member, height: 3, digest }.statement(2, Topic::Claim);
        (statement, signer.sign(&statement))
    });
    let expected = [&[6, 9][..], &encode(&signed)].concat();
    let equivocation = Equivocation { culprit: MemberId(9), evidence: Evidence(signed) };
    assert_eq!(encode(&Record::Equivocation(equivocation.into())), expected);
}
