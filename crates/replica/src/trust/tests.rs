use std::io::{self, Read};

use hedgerow_consensus::{Instant, MemberId, Realm, Scheme};

use super::parcel::{Label, Receipt, receipt_statement};
use super::sessions::SESSIONS_MAX;
use super::*;
use crate::agenda::{Agenda, Authority};
use crate::control::Control;
use crate::roster::tests::contact;
use crate::roster::{Amendment, Roster};
use crate::wire::encode;
use crate::*;

const REALM: Realm = Realm { cluster: 7, scheme: Scheme::Ed25519 };
const CLIENT: u64 = 100;
const ADMINISTRATOR: u64 = 101;

fn signer(holder: u64) -> Signer {
    Signer::new([holder as u8; 32], REALM)
}

fn member(id: u64) -> Contact {
    Contact { key: Some(signer(id).public_key()), ..contact(id) }
}

fn lineup() -> Lineup {
    let clients = vec![ClientKey { name: "default".into(), key: signer(CLIENT).public_key() }];
    Lineup { epoch: 1, voters: (0..4).map(member).collect(), clients, ..Lineup::default() }
}

#[derive(Default)]
struct Text(Vec<u8>);

impl StateMachine for Text {
    fn apply(&mut self, command: &[u8], _: &mut Context) -> Vec<u8> {
        self.0.extend(command);
        self.0.clone()
    }

    fn query(&self, _: &[u8], _: LogTime) -> Vec<u8> {
        self.0.clone()
    }

    fn snapshot(&self) -> Box<dyn Read + Send> {
        Box::new(io::empty())
    }

    fn restore(&mut self, _: &mut dyn Read) -> io::Result<()> {
        Ok(())
    }
}

fn label(session: u128, sequence: u64) -> Label {
    Label { client: ClientId::of(&signer(CLIENT).public_key()), session, sequence, follows: true }
}

fn parcel(label: Label, command: &str, signer: &Signer) -> Vec<u8> {
    let mut packed = Vec::new();
    packing::push(&mut packed, false, command.as_bytes());
    Parcel::seal(label, &packed, signer).0.into()
}

/// Returns what the machine holds afterwards.
fn run(parcels: &[Vec<u8>]) -> Result<String, Forged> {
    let (mut teller, mut machine, clients) =
        (Teller::new(REALM), Text::default(), lineup().clients);
    for (position, parcel) in (1..).zip(parcels) {
        let context = &mut Context::new(LogTime::default(), [0; 32]);
        teller.run((parcel, position), &clients, &mut machine, context)?;
    }
    Ok(String::from_utf8(machine.0).unwrap())
}

#[test]
fn a_parcel_runs_once_and_in_its_turn_however_often_and_early_it_comes() {
    let [a, b, c] =
        [(1, "a"), (2, "b"), (3, "c")].map(|(at, it)| parcel(label(9, at), it, &signer(CLIENT)));
    assert_eq!(run(&[&b, &a, &a, &c, &b, &a, &c].map(Vec::clone)), Ok("abc".into()));
    let d = parcel(Label { follows: false, ..label(9, 4) }, "d", &signer(CLIENT));
    assert_eq!(run(&[a, d, b, c]), Ok("ad".into()));
}

#[test]
fn a_parcel_that_is_altered_or_of_a_member_or_another_cluster_never_runs() {
    let mut altered = parcel(label(9, 1), "a", &signer(CLIENT));
    *altered.last_mut().unwrap() = b'b';
    let foreign = Signer::new([CLIENT as u8; 32], Realm { cluster: 8, ..REALM });
    let by = |signer| parcel(label(9, 1), "a", &signer);
    for forged in [altered, by(foreign), by(signer(0)), b"unsigned".into()] {
        assert_eq!(run(&[forged]), Err(Forged));
    }
    let stranger = Label { client: ClientId::of(&signer(0).public_key()), ..label(9, 1) };
    assert_eq!(run(&[parcel(stranger, "a", &signer(0))]), Ok(String::new()));
}

#[test]
fn a_session_that_is_forgotten_cannot_be_played_again() {
    let (mut sessions, first) = (Sessions::default(), label(1, 1));
    for session in 1..=SESSIONS_MAX as u64 + 1 {
        assert!(sessions.is_next(&Label { session: session.into(), ..first }));
        sessions.on_run(&Label { session: session.into(), ..first }, session);
    }
    assert!(!sessions.is_next(&first) && sessions.floor_over(first.client, 1) == Some(1));
    assert!(sessions.is_next(&Label { session: 2, sequence: 2, ..first }));
}

/// Returns the reply that the client takes from these members, keys and replies, if any.
fn believed(receipts: &[(u64, u64, &str)]) -> Option<Vec<u8>> {
    let time =
        Time { now: Instant::default(), wall: LogTime::default(), uptime: Default::default() };
    let (mut client, mut sent, mut reply) =
        (Client::new(signer(CLIENT), lineup(), time, 1), None, None);
    for from in 0..4 {
        let standing =
            Standing { has_quorum: true, is_ready: true, floor: None, handovers: vec![] };
        client.handle(
            time,
            ClientInput::Message(PeerId(from), encode(&ToClient::Standing(standing)).into()),
        );
    }
    client.handle(time, ClientInput::Command(RequestId(1), "a".into()));
    client.poll(time, |output| {
        if let ClientOutput::Send(_, bytes, _) = output
            && let Ok(ToMember::Parcel(parcel)) = postcard::from_bytes(&bytes)
        {
            sent = Parcel::open(&parcel).map(|parcel| parcel.statement());
        }
    });
    for &(from, key, reply) in receipts {
        let mut replies = Vec::new();
        packing::push(&mut replies, false, reply.as_bytes());
        let signature = signer(key).sign(&receipt_statement(&sent.unwrap(), 5, &replies));
        let receipt =
            Receipt { session: 1, sequence: 1, position: 5, replies: replies.into(), signature };
        client.handle(
            time,
            ClientInput::Message(PeerId(from), encode(&ToClient::Receipt(receipt)).into()),
        );
    }
    client.poll(time, |output| {
        if let ClientOutput::Reply(_, result) = output {
            reply = result.ok();
        }
    });
    reply
}

#[test]
fn a_client_believes_only_what_two_of_four_members_have_each_signed() {
    assert_eq!(believed(&[(0, 0, "false"), (1, 1, "true"), (2, 2, "true")]), Some(b"true".into()));
    for not_enough in [(0, 0), (1, 0), (9, 9)].map(|(from, key)| [(0, 0, "a"), (from, key, "a")]) {
        assert_eq!(believed(&not_enough), None);
    }
    assert_eq!(believed(&[(0, 0, "a"), (1, 1, "b"), (0, 0, "b")]), None);
}

struct Meeting(Agenda, Authority);

impl Meeting {
    fn new() -> Self {
        let administrator =
            hedgerow_consensus::Verifier::new(&signer(ADMINISTRATOR).public_key(), REALM);
        let agenda = Agenda { roster: Roster::from(&lineup()), ..Agenda::default() };
        Self(agenda, Authority { realm: REALM, administrator })
    }

    fn hear(&mut self, voter: u8, control: &Control) -> Result<Result<(), Refusal>, Forged> {
        let verdict = self.0.run(MemberId(voter), &control.encode(), Some(&self.1));
        self.0.end_cut(1);
        verdict
    }

    /// Returns the epoch afterwards.
    fn endorse(&mut self, voter: u8) -> u32 {
        if let Some(next) = self.0.awaits(MemberId(voter)) {
            let signature = signer(voter.into()).sign(&next.lineup().statement());
            self.hear(voter, &Control::Endorse(self.0.roster.epoch, signature)).unwrap().unwrap();
        }
        self.0.roster.epoch
    }
}

fn addition(by: u64, signed_for: u32, epoch: u32) -> Control {
    let change = Change::Add(member(4));
    let warrant = signer(by).sign(&change.statement(signed_for));
    Control::Amend(epoch, Amendment::Ordered(change, Some(warrant)))
}

#[test]
fn a_change_needs_the_administrators_signature_for_its_epoch() {
    let unsigned = Control::Amend(1, Amendment::Ordered(Change::Add(member(4)), None));
    for forged in
        [addition(0, 1, 1), addition(CLIENT, 1, 1), addition(ADMINISTRATOR, 2, 1), unsigned]
    {
        assert_eq!(Meeting::new().hear(0, &forged), Err(Forged));
    }
    assert_eq!(Meeting::new().hear(0, &addition(ADMINISTRATOR, 2, 2)), Ok(Err(Refusal::Overtaken)));
}

#[test]
fn no_single_voter_ends_an_epoch_or_promotes_and_anyone_can_follow_what_two_have() {
    let mut meeting = Meeting::new();
    assert_eq!(meeting.hear(0, &addition(ADMINISTRATOR, 1, 1)), Ok(Ok(())));
    assert_eq!([0, 0, 1].map(|voter| meeting.endorse(voter)), [1, 1, 2]);
    for (voter, disk, epoch) in [(0, 7, 2), (0, 7, 2), (1, 8, 2), (2, 8, 3)] {
        meeting
            .hear(voter, &Control::Amend(2, Amendment::Promote(PeerId(4), disk)))
            .unwrap()
            .unwrap();
        assert_eq!((meeting.endorse(2), meeting.endorse(3)).1, epoch);
    }

    let (mut lineage, mut handovers) =
        (Lineage::new(lineup(), REALM), meeting.0.handovers_after(1));
    assert_eq!(lineage.clone().follow(&handovers[1..]), Ok(false));
    assert_eq!((lineage.follow(&handovers), lineage.latest().voters.len()), (Ok(true), 5));
    handovers[0].lineup.voters[1] = member(9);
    assert_eq!(Lineage::new(lineup(), REALM).follow(&handovers), Err(Forged));
}

#[test]
fn a_peer_gets_a_bounded_share_of_answers_and_cannot_stop_a_member_alone() {
    let (mut conduct, now) = (Conduct::default(), Instant::default());
    let answers = (0..).take_while(|_| {
        (conduct.may_serve(PeerId(0), now), conduct.on_served(PeerId(0), 1 << 20)).0
    });
    assert!((200..=256).contains(&answers.count()));
    assert!(conduct.may_serve(PeerId(1), now) && conduct.may_serve(PeerId(0), Instant(1_000_000)));
    let upheld = [0, 0, 9, 1].map(|by| conduct.is_upheld(Charge::Lost, PeerId(by), &lineup()));
    assert_eq!(upheld, [false, false, false, true]);
}

/// A parcel is a stored format, and clients of one release talk to members of another.
#[test]
fn what_clients_and_members_say_is_pinned() {
    let standing =
        Standing { has_quorum: true, is_ready: false, floor: Some(3), handovers: vec![] };
    let signature = Default::default();
    let receipt = Receipt { session: 1, sequence: 2, position: 3, replies: "r".into(), signature };
    let hello = ToMember::Hello(Hello { session: 1, epoch: 2, lacks: vec![3] });
    let to_client = [ToClient::Standing(standing), ToClient::Receipt(receipt)];
    assert_eq!(
        encode(&(hello, to_client)),
        b"\0\x01\x02\x01\x03\0\x01\0\x01\x03\0\x01\x01\x02\x03\x01r\0"
    );
    let parcel = parcel(label(9, 1), "a", &signer(CLIENT));
    let receipt = receipt_statement(&Parcel::open(&parcel).unwrap().statement(), 5, b"r");
    assert_eq!(&blake3::hash(&encode(&(parcel, receipt))).to_hex()[..16], "f947d5f96d346d18");
}
