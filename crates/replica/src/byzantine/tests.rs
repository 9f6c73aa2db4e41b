use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::{
    EngineKind, Instant, LaneId, MemberIndex, Scheme, Signer, SigningDomain, Statement,
};
use hedgerow_machine::{LogTime, RequestError, Version};

use super::{ByzantineFaults, Client, LightClient};
use crate::config::ByzantineConfig;
use crate::error::Forged;
use crate::interface::{Input, Operation, Output, Reply, RequestId, Time};
use crate::ordering::control::{self, Verdict, membership_after};
use crate::ordering::seams::{Accusation, Admission, Authority};
use crate::protocol::tests::{contact, requested, time_at};
use crate::protocol::*;
use crate::work::Entry;

const DOMAIN: SigningDomain = SigningDomain { cluster: 7, scheme: Scheme::Ed25519 };
const CLIENT: u64 = 100;
const ADMINISTRATOR: u64 = 101;
const SLOW: SlowId = SlowId { sequence: 1, index: 0 };

fn signer(holder: u64) -> Signer {
    Signer::new([holder as u8; 32], DOMAIN)
}

fn member(id: u64) -> Contact {
    Contact { key: Some(signer(id).public_key()), ..contact(id) }
}

fn validators() -> ValidatorSet {
    let clients = vec![ClientKey { name: "default".into(), key: signer(CLIENT).public_key() }];
    ValidatorSet {
        epoch: 1,
        voters: (0..4).map(member).collect(),
        clients,
        ..ValidatorSet::default()
    }
}

fn model(id: u64) -> ByzantineFaults {
    let config = ByzantineConfig {
        signer: signer(id),
        rule: Default::default(),
        administrator: signer(ADMINISTRATOR).public_key(),
        validator_set: validators(),
    };
    ByzantineFaults::new(MemberId(id), &config)
}

fn label(session: u128, sequence: u64) -> RequestLabel {
    RequestLabel {
        client: ClientId::of(&signer(CLIENT).public_key()),
        session,
        sequence,
        follows: true,
    }
}

fn signed_request(label: RequestLabel, command: &str, signer: &Signer) -> Vec<u8> {
    let mut packed = Vec::new();
    packing::push(&mut packed, false, command.as_bytes());
    SignedRequest::seal(label, &packed, signer).0.into()
}

/// Returns the commands that are admitted, one after the other.
fn run(requests: &[Vec<u8>]) -> Result<String, Forged> {
    let (mut model, membership) = (model(0), Membership::from(&validators()));
    let mut commands = Vec::new();
    for (position, request) in (1..).zip(requests) {
        if let Some(Entry::Bundle(bundle)) =
            model.admit(request.clone().into(), None, position, &membership)?
        {
            assert!(!bundle.is_trusted);
            commands.extend(packing::items(&bundle.requests).flat_map(|(_, command)| command));
        }
    }
    Ok(String::from_utf8(commands).unwrap())
}

#[test]
fn a_signed_request_runs_once_and_in_its_turn_however_often_and_early_it_comes() {
    let [a, b, c] = [(1, "a"), (2, "b"), (3, "c")]
        .map(|(at, it)| signed_request(label(9, at), it, &signer(CLIENT)));
    assert_eq!(run(&[&b, &a, &a, &c, &b, &a, &c].map(Vec::clone)), Ok("abc".into()));
    let d = signed_request(RequestLabel { follows: false, ..label(9, 4) }, "d", &signer(CLIENT));
    assert_eq!(run(&[a, d, b, c]), Ok("ad".into()));
}

#[test]
fn a_signed_request_that_is_altered_or_of_a_member_or_another_cluster_never_runs() {
    let mut altered = signed_request(label(9, 1), "a", &signer(CLIENT));
    *altered.last_mut().unwrap() = b'b';
    let foreign = Signer::new([CLIENT as u8; 32], SigningDomain { cluster: 8, ..DOMAIN });
    let by = |signer| signed_request(label(9, 1), "a", &signer);
    for forged in [altered, by(foreign), by(signer(0)), b"unsigned".into()] {
        assert_eq!(run(&[forged]), Err(Forged));
    }
    let stranger = RequestLabel { client: ClientId::of(&signer(0).public_key()), ..label(9, 1) };
    assert_eq!(run(&[signed_request(stranger, "a", &signer(0))]), Ok(String::new()));
}

/// A client that has sent one command, and what its members tell it.
struct Asking {
    client: Client,
    /// What it has signed.
    request: Statement,
    millis: u64,
    outputs: Vec<Output>,
}

impl Asking {
    fn new() -> Self {
        let client = Client::new(GroupId::ROOT, signer(CLIENT), validators(), time_at(0), 1);
        let request = slow_statement([0; 32], None);
        let mut asking = Self { client, request, millis: 0, outputs: Vec::new() };
        asking
            .client
            .handle(time_at(0), Input::Request(RequestId(1), Operation::Command("a".into())));
        asking.hear_states(&[]);
        asking.request = SignedRequest::open(&asking.sent()[0]).unwrap().statement();
        asking
    }

    fn hear(&mut self, member: u64, message: &ToClient) {
        let time =
            Time { now: Instant::default() + Duration::from_millis(self.millis), ..time_at(0) };
        self.client.handle(time, Input::Message(MemberId(member), encode(message).into()));
        self.client.poll(time);
        self.outputs.extend(self.client.outputs());
    }

    /// Of these members, `holders` say that they build the slow reply.
    fn hear_states(&mut self, holders: &[u64]) {
        for member in 0..4 {
            let held_replies = Vec::from_iter(holders.contains(&member).then_some(SLOW));
            let state = MemberState {
                has_quorum: true,
                is_ready: true,
                floor: None,
                epoch_change_proofs: vec![],
                held_replies,
            };
            self.hear(member, &ToClient::MemberState(state));
        }
    }

    fn hear_receipt(&mut self, member: u64, key: u64, reply: BundleReply<'_>) {
        let mut replies = Vec::new();
        reply.push_to(&mut replies);
        let signature = signer(key).sign(&receipt_statement(&self.request, 5, &replies));
        let receipt =
            Receipt { session: 1, sequence: 1, position: 5, replies: replies.into(), signature };
        self.hear(member, &ToClient::Receipt(receipt));
    }

    fn hear_that_it_is_slow(&mut self) {
        (0..2).for_each(|member| {
            self.hear_receipt(member, member, BundleReply::Slow(Default::default()))
        });
    }

    /// The command that it vouches for is the reply itself.
    fn hear_slow_receipt(&mut self, member: u64, key: u64, reply: &'static str) {
        let (vouched_command, signature) = (Some(reply.into()), Default::default());
        let receipt =
            SlowReceipt { session: 1, id: SLOW, reply: reply.into(), vouched_command, signature };
        self.hear(member, &ToClient::SlowReceipt(receipt.signed(&self.request, &signer(key))));
    }

    /// Its signed requests so far.
    fn sent(&self) -> Vec<Bytes> {
        let request = |output: &Output| {
            let Output::Send(_, bytes, _) = output else { return None };
            let (GroupId::ROOT, ToMember::SignedRequest(request)) =
                postcard::from_bytes(bytes).ok()?
            else {
                return None;
            };
            Some(request)
        };
        self.outputs.iter().filter_map(request).collect()
    }

    fn answer(&self) -> Option<Result<Vec<u8>, RequestError>> {
        self.outputs.iter().find_map(|output| match output {
            Output::Reply(_, Ok(Reply::Machine(reply))) => Some(Ok(reply.clone())),
            Output::Reply(_, Err(error)) => Some(Err(*error)),
            _ => None,
        })
    }
}

/// Returns the reply that the client takes from these members, keys and replies, if any. It is the same whether they
/// come in a bundle's receipts, or in slow ones before or after those.
fn believed(receipts: &[(u64, u64, &'static str)]) -> Option<Vec<u8>> {
    let [mut quick, mut early, mut late] = [(); 3].map(|()| Asking::new());
    late.hear_that_it_is_slow();
    for &(member, key, reply) in receipts {
        quick.hear_receipt(member, key, BundleReply::Ready(reply.as_bytes()));
        early.hear_slow_receipt(member, key, reply);
        late.hear_slow_receipt(member, key, reply);
    }
    early.hear_that_it_is_slow();
    assert_eq!([early.answer(), late.answer()], [quick.answer(), quick.answer()]);
    quick.answer().map(Result::unwrap)
}

#[test]
fn a_slow_reply_is_waited_for_only_while_enough_members_may_yet_agree_on_it() {
    let mut asking = Asking::new();
    asking.hear_that_it_is_slow();
    asking.hear_slow_receipt(0, 0, "a");
    let mut answer_after_a_minute = |holders: &[u64]| {
        for _ in 0..120 {
            asking.millis += 500;
            asking.hear_states(holders);
        }
        asking.answer()
    };
    assert_eq!(answer_after_a_minute(&[3]), None);
    assert_eq!(answer_after_a_minute(&[0]), Some(Err(RequestError::OutcomeUnknown)));
}

#[test]
fn a_voucher_runs_as_trusted_only_with_the_signatures_of_two_of_four_voters() {
    let mut asking = Asking::new();
    asking.hear_that_it_is_slow();
    [1, 2].into_iter().for_each(|member| asking.hear_slow_receipt(member, member, "result"));
    let sent = asking.sent().pop().unwrap();
    let trusted = |alter: fn(&mut Voucher)| {
        let mut voucher =
            Voucher::from_bundle(SignedRequest::open(&sent).unwrap().requests).unwrap();
        alter(&mut voucher);
        let (request, _) = SignedRequest::seal(label(9, 1), &voucher.to_bundle(), &signer(CLIENT));
        let admitted = model(0).admit(request, None, 1, &Membership::from(&validators()));
        let Ok(Some(Entry::Bundle(bundle))) = admitted else { panic!() };
        let commands = packing::items(&bundle.requests).filter(|_| bundle.is_trusted);
        Vec::from_iter(commands.flat_map(|(_, command)| command.to_vec()))
    };
    assert_eq!(trusted(|_| {}), b"result");
    assert_eq!(trusted(|it| it.command = "another".into()), b"");
    assert_eq!(trusted(|it| it.signatures[1] = it.signatures[0].clone()), b"");
    assert_eq!(
        trusted(|it| it.signatures[1] = (MemberId(CLIENT), signer(CLIENT).sign(&it.statement()))),
        b""
    );
}

#[test]
fn a_client_believes_only_what_two_of_four_members_have_each_signed() {
    assert_eq!(believed(&[(0, 0, "false"), (1, 1, "true"), (2, 2, "true")]), Some(b"true".into()));
    for not_enough in [(0, 0), (1, 0), (9, 9)].map(|(from, key)| [(0, 0, "a"), (from, key, "a")]) {
        assert_eq!(believed(&not_enough), None);
    }
    assert_eq!(believed(&[(0, 0, "a"), (1, 1, "b"), (0, 0, "b")]), None);
}

/// The control state of four voters, each of whose commands ends a cut.
struct Council(ControlState);

impl Council {
    fn new() -> Self {
        Self(ControlState {
            membership: Membership::from(&validators()),
            ..ControlState::default()
        })
    }

    fn hear(&mut self, voter: u8, control: &Control) -> Result<Verdict, Forged> {
        let verdict = run_control(&mut self.0, voter, control);
        self.0.end_cut(1);
        verdict
    }

    /// Returns the epoch afterwards.
    fn endorse(&mut self, voter: u8) -> u32 {
        if let Some(endorsement) =
            model(voter.into()).endorsement(&self.0, MemberIndex(voter), Instant(0))
        {
            self.hear(voter, &endorsement).unwrap().unwrap();
        }
        self.0.membership.epoch
    }

    /// Takes a motion, and then every signature that is due.
    fn carry(&mut self, voter: u8, control: &Control) {
        self.hear(voter, control).unwrap().unwrap();
        self.endorse(2);
        self.endorse(3);
    }
}

fn addition(by: u64, signed_for: u32, epoch: u32) -> Control {
    let change = Change::Add(member(4));
    let signature = Some(signer(by).sign(&change.statement(signed_for)));
    Control::Reconfigure { epoch, change: ConfigChange::Requested { change, signature } }
}

#[test]
fn a_change_needs_the_administrators_signature_for_its_epoch() {
    let unsigned = Control::Reconfigure { epoch: 1, change: requested(Change::Add(member(4))) };
    for forged in
        [addition(0, 1, 1), addition(CLIENT, 1, 1), addition(ADMINISTRATOR, 2, 1), unsigned]
    {
        assert_eq!(Council::new().hear(0, &forged), Err(Forged));
    }
    assert_eq!(Council::new().hear(0, &addition(ADMINISTRATOR, 2, 2)), Ok(Err(Refusal::Overtaken)));
}

#[test]
fn no_single_voter_ends_an_epoch_or_promotes_and_anyone_can_follow_what_two_have() {
    let mut council = Council::new();
    assert_eq!(council.hear(0, &addition(ADMINISTRATOR, 1, 1)), Ok(Ok(())));
    assert_eq!([0, 0, 1].map(|voter| council.endorse(voter)), [1, 1, 2]);
    for (voter, disk, epoch) in [(0, 7, 2), (0, 7, 2), (1, 8, 2), (2, 8, 3)] {
        let change = ConfigChange::Promote { learner: MemberId(4), disk };
        council.carry(voter, &Control::Reconfigure { epoch: 2, change });
        assert_eq!(council.0.membership.epoch, epoch);
    }

    let mut light_client = LightClient::new(validators(), DOMAIN);
    let mut proofs = council.0.proofs_after(1);
    assert_eq!(light_client.clone().follow(&proofs[1..]), Ok(false));
    assert_eq!((light_client.follow(&proofs), light_client.latest().voters.len()), (Ok(true), 5));
    proofs[0].validator_set.voters[1] = member(9);
    assert_eq!(LightClient::new(validators(), DOMAIN).follow(&proofs), Err(Forged));
}

/// A Byzantine member can show the next validator set to one whose honest peers are still in the epoch before.
#[test]
fn a_snapshot_that_the_epoch_before_has_attested_is_still_believed() {
    let mut council = Council::new();
    council.carry(0, &addition(ADMINISTRATOR, 1, 1));
    let mut light_client = LightClient::new(validators(), DOMAIN);
    assert_eq!(light_client.follow(&council.0.proofs_after(1)), Ok(true));

    let digest = StateDigest { epoch: 1, position: 7, bytes: 0, digest: [5; 32] };
    let signatures = [0, 1].map(|voter| signer(voter).sign(&digest.statement()));
    let shares = (0..).map(MemberIndex).zip(&signatures);
    let certificate = validators().keyring(DOMAIN).join(&digest.statement(), shares).unwrap();
    assert_eq!(light_client.attested_position(&Attestation { digest, certificate }), Some(7));
}

fn batch_of(voter: u8, position: u64) -> BatchId {
    BatchId { position, lane: LaneId { member: MemberIndex(voter), incarnation: 1 }, height: 1 }
}

fn run_control(state: &mut ControlState, voter: u8, control: &Control) -> Result<Verdict, Forged> {
    control::run(
        state,
        batch_of(voter, 100),
        LogTime::from_micros(60_000_000),
        &encode(control),
        &model(0),
    )
}

#[test]
fn a_loss_takes_a_recent_motion_of_every_voter_and_a_liar_can_neither_widen_it_nor_move_it_back() {
    let part = |table: &str, first: u64, bits: u32| TablePart {
        table: table.into(),
        span: postcard::from_bytes(&encode(&(first, bits))).unwrap(),
    };
    let motion = |seconds: u64, damaged: &[TablePart], stuck_at: Option<u64>| {
        Control::DeclareLost(LossMotion {
            earlier_losses: 0,
            excused: Vec::new(),
            made_at: LogTime::from_micros(seconds * 1_000_000),
            damaged: damaged.into(),
            stuck_at: stuck_at.map(|position| ApplyPoint::before(batch_of(0, position))),
        })
    };
    let (record, bucket, all) =
        ([part("a", 7, 64)], [part("a", 0, 16)], [part("a", 0, 0), part("b", 0, 0)]);
    let mut state = Council::new().0;
    let mut losses_after = |voter, control| {
        run_control(&mut state, voter, &control).unwrap().unwrap();
        state.losses.count
    };
    assert_eq!(losses_after(0, motion(50, &record, Some(8))), 0);
    assert_eq!(losses_after(1, motion(60, &bucket, Some(9))), 0);
    assert_eq!(losses_after(2, motion(60, &bucket, Some(9))), 0);
    assert_eq!(losses_after(3, motion(60, &all, Some(1))), 0, "the first is too old");
    assert_eq!(losses_after(0, motion(60, &record, Some(8))), 1);
    assert!((0..4).all(|voter| losses_after(voter, motion(60, &all, None)) == 1));
    let loss = state.losses.recent[0].clone();
    assert_eq!((&loss.parts[..], loss.takes_effect.batch.position), (&record[..], 9));
    assert!(run_control(&mut state, 3, &motion(60, &[part("a", 7, 16)], None)).is_err());
    let Control::DeclareLost(motion) = motion(60, &all, None) else { unreachable!() };
    let excused = vec![state.membership.voters[0].contact.id];
    let alone = Control::DeclareLost(LossMotion { earlier_losses: 1, excused, ..motion });
    assert!(run_control(&mut state, 3, &alone).is_err());
}

/// Otherwise each check would bring on the next, without end.
#[test]
fn a_motion_that_comes_too_late_for_one_check_does_not_count_towards_the_next() {
    let mut state = ControlState { checked_at: 9, ..Council::new().0 };
    let mut motions_after = |asked_at| {
        run_control(&mut state, 3, &Control::Check { asked_at }).unwrap().unwrap();
        state.check_motions.len()
    };
    assert_eq!([8, 9].map(&mut motions_after), [0, 1]);
}

#[test]
fn no_single_voter_moves_the_date_or_raises_the_version() {
    let mut council = Council::new();
    let next = Version::LATEST.successor();
    let upgrade = Control::Reconfigure { epoch: 1, change: ConfigChange::Upgrade(next) };
    let step = |to| Control::SetDateOffset { from: 0, to };
    for _ in 0..2 {
        council.carry(0, &step(9000));
        council.carry(0, &upgrade);
    }
    council.carry(1, &step(-5));
    assert_eq!((council.0.membership.version, council.0.date_offset), (Version::LATEST, 0));
    council.carry(2, &step(-7));
    council.carry(1, &upgrade);
    assert_eq!((council.0.membership.version, council.0.date_offset), (next, -5));
}

#[test]
fn no_change_leaves_hotstuff_or_goes_below_four_voters_but_one_that_version_1_has_logged() {
    let four = Membership::from(&validators());
    let after = |current, change| membership_after(current, &requested(change), &model(0));
    for leaving in [Change::Engine(EngineKind::Racs), Change::Add(contact(4))] {
        assert_eq!(after(&four, leaving), Err(Refusal::OtherFaultModel));
    }
    assert_eq!(after(&four, Change::Remove(MemberId(3))), Err(Refusal::TooFewVoters));
    let old = Membership { version: Version::V1, ..four.clone() };
    assert_eq!(after(&old, Change::Remove(MemberId(3))).unwrap().unwrap().voters.len(), 3);
}

#[test]
fn no_single_voter_and_no_stranger_can_stop_a_member() {
    let mut model = model(3);
    let upheld = [0, 0, 9, 1].map(|by| model.upholds(Accusation::Lost, MemberId(by)));
    assert_eq!(upheld, [false, false, false, true]);
}

/// A signed request is a stored format, and clients of one release talk to members of another.
#[test]
fn what_clients_and_members_say_is_pinned() {
    let state = MemberState {
        has_quorum: true,
        is_ready: false,
        floor: Some(3),
        epoch_change_proofs: vec![],
        held_replies: vec![],
    };
    let signature = Default::default();
    let receipt = Receipt { session: 1, sequence: 2, position: 3, replies: "r".into(), signature };
    let hello = ToMember::Hello(Hello {
        session: 1,
        epoch: 2,
        lacks: vec![3],
        first_unanswered: 4,
        awaits: vec![SlowId { sequence: 5, index: 6 }],
    });
    let to_client = [ToClient::MemberState(state), ToClient::Receipt(receipt)];
    assert_eq!(
        encode(&(hello, to_client)),
        b"\0\x01\x02\x01\x03\x04\x01\x05\x06\0\x01\0\x01\x03\0\0\x01\x01\x02\x03\x01r\0"
    );
    let signed_request = signed_request(label(9, 1), "a", &signer(CLIENT));
    let receipt =
        receipt_statement(&SignedRequest::open(&signed_request).unwrap().statement(), 5, b"r");
    assert_eq!(
        &blake3::hash(&encode(&(signed_request, receipt))).to_hex()[..16],
        "f947d5f96d346d18"
    );
}
