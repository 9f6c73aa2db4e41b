//! Admitting clients' signed requests, each once and in its session's order, and signing the replies.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use hedgerow_consensus::{Instant, LogPosition, Signer, Statement, Verifier};
use hedgerow_machine::COMMAND_BYTES_MAX;

use super::routes::{ClientRoutes, time_to_pass};
use super::slow_replies::SlowReplies;
use crate::error::Forged;
use crate::interface::{ClientConnection, ClientMessage, Priority};
use crate::ordering::seams::MemberView;
use crate::ordering::services::{Outbox, Services};
use crate::protocol::{
    ClientId, ClientKey, Hello, MemberId, MemberState, Membership, Receipt, RequestLabel,
    SessionId, Sessions, SignedRequest, SlowId, SlowKey, ToClient, ToMember, UNANSWERED_MAX,
    ValidatorSet, Voucher, packing, receipt_statement,
};
use crate::storage::ReceiptWriter;
use crate::work::{Bundle, BundleId, BundleOutcome, Entry};

/// The largest command, with a label and a signature.
const REQUEST_BYTES_MAX: usize = COMMAND_BYTES_MAX + 1024;

/// The latest outcomes are kept up to this weight, for clients that ask again. They are not replicated.
const KEPT_BYTES_MAX: usize = 32 << 20;
const OVERHEAD_BYTES: usize = 512;

/// A receipt with no more replies than this overtakes the larger ones.
const URGENT_BYTES_MAX: usize = 16 << 10;

/// Names one signed request among all.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct RequestKey {
    client: ClientId,
    session: SessionId,
    sequence: u64,
}

/// What the state machine has made of a signed request.
struct Outcome {
    id: BundleId,
    replies: Bytes,
    /// A large receipt takes long to hash and to copy, so it is not sent again until it can have arrived.
    resend_from: Instant,
}

impl Outcome {
    fn new(id: BundleId, replies: Bytes) -> Self {
        Self { id, replies, resend_from: Instant::default() }
    }

    fn weight(&self) -> usize {
        self.replies.len() + OVERHEAD_BYTES
    }

    fn send_receipt(&self, connection: ClientConnection, signer: &Signer, outbox: &mut Outbox) {
        let BundleId { label: RequestLabel { session, sequence, .. }, ref statement, position } =
            self.id;
        let signature = signer.sign(&receipt_statement(statement, position, &self.replies));
        let receipt =
            Receipt { session, sequence, position, replies: self.replies.clone(), signature };
        let is_small = self.replies.len() <= URGENT_BYTES_MAX;
        let priority = if is_small { Priority::Urgent } else { Priority::Bulk };
        outbox.send_to_client(connection, &ToClient::Receipt(receipt), priority);
    }
}

/// A member's dealings with the clients of a HotStuff cluster.
pub(super) struct SignedRequests {
    signer: Signer,
    pub(super) sessions: Sessions,
    verifiers: BTreeMap<ClientId, Verifier>,
    routes: ClientRoutes,
    pub(super) slow_replies: SlowReplies,
    kept: BTreeMap<RequestKey, Outcome>,
    oldest_first: VecDeque<RequestKey>,
    kept_bytes: usize,
}

impl SignedRequests {
    pub(super) fn new(signer: Signer) -> Self {
        Self {
            signer,
            sessions: Sessions::default(),
            verifiers: BTreeMap::new(),
            routes: ClientRoutes::default(),
            slow_replies: SlowReplies::default(),
            kept: BTreeMap::new(),
            oldest_first: VecDeque::new(),
            kept_bytes: 0,
        }
    }

    /// Answers a hello, or returns a signed request that may go into this member's lane.
    pub(super) fn on_message(
        &mut self,
        message: ClientMessage,
        member: &MemberView<'_>,
        validators: &ValidatorSet,
        services: &mut Services,
    ) -> Option<Bytes> {
        match postcard::from_bytes(&message.bytes) {
            Ok(ToMember::Hello(hello)) => {
                self.on_hello(&message, &hello, member, validators, services)
            }
            Ok(ToMember::SignedRequest(bytes)) if self.may_take(message.client, &bytes, member) => {
                return Some(bytes);
            }
            _ => services.penalties.count_dropped(),
        }
        None
    }

    /// A member answers for what is in its lane, so it checks first.
    fn may_take(&mut self, client: ClientId, bytes: &[u8], member: &MemberView<'_>) -> bool {
        let request = SignedRequest::open(bytes).filter(|request| request.label.client == client);
        let Some(request) = request else { return false };
        member.has_room
            && bytes.len() <= REQUEST_BYTES_MAX
            && !self.sessions.is_past(&request.label)
            && matches!(
                self.verify(&request, &member.control_state.membership.clients),
                Ok(Some(_))
            )
    }

    fn on_hello(
        &mut self,
        &ClientMessage { connection, client, .. }: &ClientMessage,
        hello @ &Hello { session, epoch, ref lacks, .. }: &Hello,
        member: &MemberView<'_>,
        validators: &ValidatorSet,
        services: &mut Services,
    ) {
        let (now, outbox) = (services.now(), &mut services.outbox);
        let is_admitted = validators.admits(client);
        let held_replies = match is_admitted {
            true => self.slow_replies.on_hello(client, hello, connection, now, outbox),
            false => Vec::new(),
        };
        let state = MemberState {
            has_quorum: member.has_quorum,
            is_ready: member.is_ready,
            floor: self.sessions.floor_over(client, session),
            epoch_change_proofs: member.control_state.proofs_after(epoch),
            held_replies,
        };
        outbox.send_to_client(connection, &ToClient::MemberState(state), Priority::Urgent);
        if !is_admitted {
            return;
        }
        self.routes.add(client, session, connection, now);
        for &sequence in lacks.iter().take(UNANSWERED_MAX) {
            let outcome = self.kept.get_mut(&RequestKey { client, session, sequence });
            if let Some(outcome) = outcome.filter(|it| now >= it.resend_from) {
                outcome.resend_from = now + time_to_pass(outcome.weight());
                outcome.send_receipt(connection, &self.signer, outbox);
            }
        }
    }

    /// What the request's client has signed. `None` if that is none of `clients`.
    fn verify(
        &mut self,
        request: &SignedRequest<'_>,
        clients: &[ClientKey],
    ) -> Result<Option<Statement>, Forged> {
        let id = request.label.client;
        let Some(client) = clients.iter().find(|client| ClientId::of(&client.key) == id) else {
            return Ok(None);
        };
        let domain = self.signer.domain().plain();
        let key = self.verifiers.entry(id).or_insert_with(|| Verifier::new(&client.key, domain));
        let statement = request.statement();
        key.verify(&statement, &request.signature).then_some(Some(statement)).ok_or(Forged)
    }

    /// The bundle in a signed request, if its turn has come. One that has run before costs no check.
    pub(super) fn admit(
        &mut self,
        bytes: &Bytes,
        position: LogPosition,
        membership: &Membership,
    ) -> Result<Option<Entry>, Forged> {
        let request = SignedRequest::open(bytes).ok_or(Forged)?;
        if !self.sessions.is_next(&request.label) {
            return Ok(None);
        }
        let Some(statement) = self.verify(&request, &membership.clients)? else { return Ok(None) };
        self.sessions.on_run(&request.label, position);
        let id = BundleId { label: request.label, statement, position };
        let bundle = match Voucher::from_bundle(request.requests) {
            None => Bundle { id, requests: bytes.slice_ref(request.requests), is_trusted: false },
            Some(voucher) => {
                // Its signers may have left since, so one with too few is no forgery. It only runs nothing.
                let mut requests = Vec::new();
                if self.is_signed_by_enough(&voucher, &membership.validator_set()) {
                    packing::push(&mut requests, false, &voucher.command);
                }
                Bundle { id, requests: requests.into(), is_trusted: true }
            }
        };
        Ok(Some(Entry::Bundle(bundle.into())))
    }

    /// Whether more voters than may lie have signed the voucher.
    fn is_signed_by_enough(&self, voucher: &Voucher, validators: &ValidatorSet) -> bool {
        let (statement, domain) = (voucher.statement(), self.signer.domain().plain());
        let has_signed = |id: MemberId, key| {
            let found = voucher.signatures.iter().find(|(signer, _)| *signer == id);
            found.is_some_and(|(_, signature)| {
                Verifier::new(key, domain).verify(&statement, signature)
            })
        };
        let voters = validators.voters.iter().zip(validators.keys());
        voters.filter(|&(voter, key)| has_signed(voter.id, key)).count()
            > validators.max_byzantine()
    }

    /// Sends a bundle's replies to its session, and keeps them in case that asks again. Without a connection to the
    /// session, no slow reply is built.
    pub(super) fn on_done(
        &mut self,
        BundleOutcome { id, replies, slow }: BundleOutcome,
        services: &mut Services,
    ) {
        let (now, outbox) = (services.now(), &mut services.outbox);
        let RequestLabel { client, session, sequence, .. } = id.label;
        let outcome = Outcome::new(id, replies);
        if let Some(connection) = self.routes.connection_of(client, session) {
            outcome.send_receipt(connection, &self.signer, outbox);
            let room = if slow.is_empty() { 0 } else { self.slow_replies.room_for(client) };
            for unbuilt in slow.into_iter().take(room) {
                let writer = ReceiptWriter {
                    group: outbox.group(),
                    signer: self.signer.clone(),
                    key: SlowKey { client, session, id: SlowId { sequence, index: unbuilt.index } },
                    request: outcome.id.statement,
                };
                self.slow_replies.begin(writer, unbuilt, connection, now, outbox);
            }
        }
        self.keep(outcome.id, outcome.replies);
    }

    pub(super) fn keep(&mut self, id: BundleId, replies: Bytes) {
        let RequestLabel { client, session, sequence, .. } = id.label;
        let outcome = Outcome::new(id, replies);
        self.kept_bytes += outcome.weight();
        while let Some(oldest) =
            self.oldest_first.pop_front_if(|_| self.kept_bytes > KEPT_BYTES_MAX)
        {
            self.kept_bytes -= self.kept.remove(&oldest).as_ref().map_or(0, Outcome::weight);
        }
        let key = RequestKey { client, session, sequence };
        self.oldest_first.push_back(key);
        self.kept.insert(key, outcome);
    }
}
