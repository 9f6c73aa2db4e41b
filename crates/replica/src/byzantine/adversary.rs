//! Byzantine members for the simulator. Each is an honest replica whose messages are rewritten from outside, so
//! the replica itself has no switch for them.

use std::collections::VecDeque;

use bytes::Bytes;
use hedgerow_consensus::{Digest, OneOf, Signer, Statement, Topic};
use hedgerow_machine::LogTime;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::protocol::{
    Batch, ClockReport, ClockSource, Command, Envelope, GroupId, Heartbeat, LaneClaim, LaneMessage,
    MarksByPeer, MemberId, Message, Receipt, SessionId, SignedRequest, SlowReceipt, Stamp,
    ToClient, ToMember, Transfer, encode_for, packing, receipt_statement,
};

const DAY_MICROS: i64 = 86_400_000_000;
const REMEMBERED_MAX: usize = 256;

/// A multiple of CRC-32C's polynomial, so that the bytes that it alters keep their checksum.
const UNSEEN_BY_CHECKSUM: [u8; 5] = [0xf1, 0x76, 0xec, 0x05, 0x01];

/// Bytes of a key or a value, which can be altered and leave a copy well formed.
type Needle = [u8; UNSEEN_BY_CHECKSUM.len()];

/// Changes each digit of a reply's last line, which keeps it well formed.
fn falsified(reply: &[u8]) -> Vec<u8> {
    let mut reply = reply.to_vec();
    let body = reply.len().saturating_sub(2);
    let start = reply[..body].iter().rposition(|&byte| byte == b'\n').unwrap_or(0);
    let digits = reply[start..].iter_mut().take_while(|byte| **byte != b'$');
    digits.filter(|byte| byte.is_ascii_digit()).for_each(|digit| *digit = b'7');
    reply
}

/// One way to lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lie {
    /// Signs two blocks, votes or claims for one slot, and sends its peers different batches.
    Equivocate,
    /// Keeps all but its heartbeats from some peers, and changes which.
    Withhold,
    /// Leaves out its clients' signed requests, and as leader the first member's lane.
    Censor,
    /// Shows the certificates of its lane to all but the first member.
    Frame,
    /// Signs replies that it has made up.
    ForgeReplies,
    /// Stamps its blocks and heartbeats a day ahead or behind.
    ForgeTime,
    /// Alters the decisions, batches and copies that it serves.
    ForgeHistory,
    /// Claims to be far ahead, and that its peers have lost their data or have another history.
    Slander,
    /// Sends damaged copies of its messages, and old ones again.
    Garble,
}

impl Lie {
    /// Every way.
    pub const ALL: &[Self] = &[
        Self::Equivocate,
        Self::Withhold,
        Self::Censor,
        Self::Frame,
        Self::ForgeReplies,
        Self::ForgeTime,
        Self::ForgeHistory,
        Self::Slander,
        Self::Garble,
    ];
}

/// Stands between one replica and its peers and clients.
pub struct Adversary {
    lies: Vec<Lie>,
    signer: Signer,
    rng: ChaCha8Rng,
    /// One bit for each peer that it lies to.
    dupes: u64,
    is_early: bool,
    /// Its replica's latest stamp. Its peers may echo those of a twin.
    stamp: Option<Stamp>,
    /// What each peer has seen of its log. It passes for that boot, so that both twins are heard.
    marks: MarksByPeer,
    sent: VecDeque<Bytes>,
    /// The signed requests that it has seen, so that it can sign for them.
    signed_requests: VecDeque<(u128, Statement)>,
    needles: &'static [Needle],
}

impl Adversary {
    /// With no `lies` it only keeps its replica from noticing a twin. In a copy that it forges, it
    /// alters the first of the `needles` that it finds.
    pub fn new(lies: &[Lie], needles: &'static [Needle], signer: Signer, seed: u64) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let (dupes, is_early) = rng.random();
        Self {
            lies: lies.into(),
            signer,
            rng,
            dupes,
            is_early,
            stamp: None,
            marks: MarksByPeer::new(),
            sent: VecDeque::new(),
            signed_requests: VecDeque::new(),
            needles,
        }
    }

    fn tells(&self, lie: Lie) -> bool {
        self.lies.contains(&lie)
    }

    /// How far it shifts the times that it forges, in microseconds.
    fn time_shift(&self) -> i64 {
        if self.is_early { -DAY_MICROS } else { DAY_MICROS }
    }

    fn remember_request(&mut self, bytes: &[u8]) {
        self.signed_requests
            .extend(SignedRequest::open(bytes).map(|it| (it.label.session, it.statement())));
        while self.signed_requests.len() > REMEMBERED_MAX {
            self.signed_requests.pop_front();
        }
    }

    /// What its replica gets of a peer's message.
    pub fn hear(&mut self, from: MemberId, bytes: &[u8]) -> Option<Bytes> {
        let (group, mut envelope): (GroupId, Envelope) = postcard::from_bytes(bytes).ok()?;
        let censors = self.tells(Lie::Censor);
        match &mut envelope.message {
            Message::Heartbeat(heartbeat) => {
                heartbeat.lanes.iter_mut().for_each(|report| report.held = 0);
                self.marks.extend(heartbeat.marks.seen.take().map(|mark| (from, mark)));
                if let Some((echo, own)) = heartbeat.pulse.echo.as_mut().zip(self.stamp)
                    && (echo.stamp.incarnation != own.incarnation || echo.stamp > own)
                {
                    echo.stamp = own;
                }
                heartbeat.lane_proofs.certificates.retain(|it| !censors || it.tip.member.0 > 0);
            }
            Message::Lane(LaneMessage::Certificate(it)) if censors && it.tip.member.0 == 0 => {
                return None;
            }
            Message::Lane(LaneMessage::Batches { batches, .. })
                if self.tells(Lie::ForgeReplies) =>
            {
                for command in batches.iter().flat_map(Batch::commands) {
                    let (Command::Machine(bytes) | Command::Control(bytes)) = command;
                    self.remember_request(bytes);
                }
            }
            _ => {}
        }
        Some(encode_for(group, &envelope))
    }

    /// Whether its replica gets a client's message.
    pub fn hears_client(&mut self, bytes: &[u8]) -> bool {
        let Ok((GroupId(_), ToMember::SignedRequest(signed_request))) = postcard::from_bytes(bytes)
        else {
            return true;
        };
        self.remember_request(&signed_request);
        !self.tells(Lie::Censor)
    }

    /// What a client gets of its replica's message.
    pub fn tell_client(&mut self, bytes: Bytes) -> Vec<Bytes> {
        let Ok((group, message)) = postcard::from_bytes(&bytes) else { return vec![bytes] };
        let forged = match message {
            ToClient::Receipt(receipt) if self.tells(Lie::ForgeReplies) => {
                self.forge_receipt(receipt).map(ToClient::Receipt)
            }
            ToClient::SlowReceipt(receipt) if self.tells(Lie::ForgeReplies) => {
                self.forge_slow_receipt(receipt).map(ToClient::SlowReceipt)
            }
            ToClient::MemberState(mut state) if self.tells(Lie::Slander) => {
                state.floor = Some(u128::MAX);
                state
                    .epoch_change_proofs
                    .iter_mut()
                    .for_each(|it| it.validator_set.voters.truncate(1));
                Some(ToClient::MemberState(state))
            }
            _ => None,
        };
        // Twice, in case that should count as two members.
        let told = forged.map_or(vec![bytes], |it| vec![encode_for(group, &it); 2]);
        self.garble(told)
    }

    /// What a client has signed, if this member has seen it.
    fn signed_request(&self, session: SessionId, sequence: u64) -> Option<&Statement> {
        let is_it =
            |(its_session, it): &&(_, Statement)| (*its_session, it.slot.1) == (session, sequence);
        self.signed_requests.iter().rfind(is_it).map(|(_, statement)| statement)
    }

    fn forge_receipt(&self, receipt: Receipt) -> Option<Receipt> {
        let signed_request = self.signed_request(receipt.session, receipt.sequence)?;
        let mut replies = Vec::new();
        for (flag, reply) in packing::items(&receipt.replies) {
            packing::push(&mut replies, flag, &falsified(reply));
        }
        let signature =
            self.signer.sign(&receipt_statement(signed_request, receipt.position, &replies));
        Some(Receipt { replies: replies.into(), signature, ..receipt })
    }

    fn forge_slow_receipt(&self, receipt: SlowReceipt) -> Option<SlowReceipt> {
        let signed_request = self.signed_request(receipt.session, receipt.id.sequence)?;
        let forged = SlowReceipt { reply: falsified(&receipt.reply).into(), ..receipt };
        Some(forged.signed(signed_request, &self.signer))
    }

    /// What a peer gets of its replica's message.
    pub fn tell(&mut self, to: MemberId, bytes: Bytes) -> Vec<Bytes> {
        if self.rng.random_bool(0.002) {
            self.dupes = self.rng.random();
        }
        let Ok((group, mut envelope)) = postcard::from_bytes::<(GroupId, Envelope)>(&bytes) else {
            return vec![bytes];
        };
        let shown = self.marks.get(&to).copied();
        envelope.mark = shown.unwrap_or(envelope.mark);
        let bytes = encode_for(group, &envelope);
        let (is_dupe, epoch) = (self.dupes >> (to.0 % 64) & 1 == 1, envelope.epoch);
        let equivocates = is_dupe && self.tells(Lie::Equivocate);
        match &mut envelope.message {
            Message::Heartbeat(heartbeat) => self.forge_heartbeat(heartbeat),
            Message::Lane(LaneMessage::Certificate(_)) if to.0 == 0 && self.tells(Lie::Frame) => {
                return Vec::new();
            }
            _ if is_dupe && self.tells(Lie::Withhold) => return Vec::new(),
            Message::Engine(OneOf::HotStuff(message)) if equivocates => {
                *message = message.contradicted(epoch, &self.signer).unwrap_or(message.clone());
            }
            Message::Engine(OneOf::HotStuff(message)) if self.tells(Lie::ForgeTime) => {
                let forged = message.restamped(self.time_shift(), epoch, &self.signer);
                *message = forged.unwrap_or(message.clone());
            }
            Message::Lane(LaneMessage::Batches { batches, .. }) if equivocates => alter(batches),
            Message::Lane(LaneMessage::Claim(LaneClaim { tip, signature })) if equivocates => {
                tip.digest = Digest::default();
                *signature = self.signer.sign(&tip.statement(epoch, Topic::Claim));
            }
            // It is heard no more for a while, and its copies would never be asked for.
            Message::Decisions { .. } if self.rng.random() => {}
            message if self.tells(Lie::ForgeHistory) => forge_history(message, self.needles),
            _ => {}
        }
        let forged = encode_for(group, &envelope);
        let shows_both = equivocates && forged != bytes && self.rng.random_bool(0.1);
        self.garble([forged].into_iter().chain(shows_both.then_some(bytes)).collect())
    }

    fn forge_heartbeat(&mut self, heartbeat: &mut Heartbeat) {
        self.stamp = Some(heartbeat.pulse.stamp);
        if self.tells(Lie::ForgeTime) {
            let ClockReport { wall, steady, .. } = heartbeat.pulse.clock;
            let [wall, steady] = [wall, steady].map(|time| time.shifted(self.time_shift()));
            heartbeat.pulse.clock = ClockReport { wall, steady, source: ClockSource::Quorum };
        }
        if !self.tells(Lie::Slander) || self.rng.random_bool(0.3) {
            return;
        }
        (heartbeat.history.digest, heartbeat.history.landmark) = self.rng.random();
        heartbeat.marks.seen.iter_mut().for_each(|mark| mark.frame = u64::MAX);
        let Heartbeat { progress, lanes, check, stats, credentials, pulse, .. } = heartbeat;
        (progress.decided, progress.applied, progress.recoverable) = [u64::MAX; 3].into();
        check.is_running = true;
        stats.commands = u32::MAX;
        check.latest.iter_mut().for_each(|found| found.digest = Digest::default());
        lanes.iter_mut().for_each(|it| (it.stored, it.certified) = (u64::MAX, u64::MAX));
        if self.rng.random() {
            lanes.iter_mut().for_each(|report| report.held = u64::MAX);
            pulse.echo.iter_mut().for_each(|echo| echo.stamp.incarnation = u32::MAX);
            let voters =
                credentials.membership.iter_mut().flat_map(|membership| &mut membership.voters);
            voters.for_each(|voter| voter.disk = Some(0));
        }
    }

    fn garble(&mut self, mut told: Vec<Bytes>) -> Vec<Bytes> {
        let Some(first) = told.first().cloned().filter(|_| self.tells(Lie::Garble)) else {
            return told;
        };
        if self.rng.random_bool(0.1) {
            let (mut damaged, at) = (first.to_vec(), self.rng.random_range(0..first.len()));
            match self.rng.random() {
                true => damaged[at] = self.rng.random(),
                // The largest number that there is, or close to it.
                false => _ = damaged.splice(at..=at, [0xff; 9].into_iter().chain([1])),
            }
            told.insert(0, damaged.into());
        }
        self.sent.push_back(first);
        let old = self.rng.random_range(0..4 * REMEMBERED_MAX);
        told.extend(self.sent.get(old).cloned());
        self.sent.drain(..self.sent.len().saturating_sub(REMEMBERED_MAX));
        told
    }
}

fn alter(batches: &mut [Batch]) {
    batches.iter_mut().for_each(|batch| *batch = Batch::new(LogTime::default(), [].iter()));
}

fn forge_history(message: &mut Message, needles: &[Needle]) {
    match message {
        Message::Decisions { decisions, .. } => decisions[0].cut = Default::default(),
        Message::Lane(LaneMessage::ChainPage(page)) => alter(&mut page.batches),
        Message::Transfer(Transfer::Chunk(_, chunk)) => {
            let mut bytes = chunk.to_vec();
            if let Some(at) = bytes.array_windows().position(|it| needles.contains(it)) {
                bytes[at..].iter_mut().zip(UNSEEN_BY_CHECKSUM).for_each(|(byte, it)| *byte ^= it);
            }
            *chunk = bytes.into();
        }
        _ => {}
    }
}
