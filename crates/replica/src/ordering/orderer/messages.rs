//! Passing peers' and clients' messages to the workflows.

use bytes::Bytes;
use hedgerow_consensus::{MemberIndex, MemberSet};

use super::Orderer;
use crate::error::{Fault, Forged};
use crate::interface::ClientMessage;
use crate::ordering::catch_up::{CatchUp, NeedSnapshot};
use crate::ordering::seams::{Accusation, MemberView};
use crate::ordering::transfer::Transfers;
use crate::protocol::{
    Command, Envelope, FenceReason, HistoryPoint, LaneMessage, MemberId, Message, Transfer, decode,
};

/// Clients' messages are dropped while this many bytes wait for the lane. The clients try elsewhere.
const QUEUED_BYTES_MAX: usize = 64 << 20;

impl Orderer {
    pub(crate) fn on_link_up(&mut self, peer: MemberId) {
        self.catch_up.on_new_link(peer);
        self.transfers.on_new_link(peer);
        self.send_heartbeats(self.services.peers.find(peer).into_iter().collect());
    }

    pub(crate) fn on_link_down(&mut self, peer: MemberId) {
        self.services.peers.lose(peer);
    }

    /// A peer has turned this member away as removed.
    pub(crate) fn on_dismissed(&mut self, by: MemberId) {
        self.on_accusation(Accusation::Removed, by);
    }

    pub(crate) fn on_client_message(&mut self, message: ClientMessage) {
        if self.identity.is_isolated() {
            return;
        }
        let health = self.health();
        let member = MemberView {
            has_quorum: health.has_quorum,
            is_ready: self.is_ready_in(&health),
            has_room: self.log.quorums().is_voter()
                && !self.services.is_paused()
                && self.batcher.queued_bytes() < QUEUED_BYTES_MAX,
            control_state: self.log.control_state(),
        };
        if let Some(command) = self.model.on_client_message(message, &member, &mut self.services) {
            self.services.peers.count_command();
            self.batcher.enqueue(None, Command::Machine(command), self.services.now());
        }
    }

    pub(crate) fn on_message(&mut self, sender: MemberId, bytes: Bytes) {
        if sender == self.services.me {
            return;
        }
        if self.services.penalties.is_muted(sender, self.services.now()) {
            return self.services.penalties.count_dropped();
        }
        let own_epoch = self.log.epoch.number;
        let decoded =
            decode(&bytes, own_epoch, self.log.quorums(), !self.model.believes_one_peer());
        let Envelope { mark, epoch, message } = match decoded {
            Ok(envelope) => envelope,
            Err(error) => {
                tracing::warn!(from = sender.0, %error, "dropped a message");
                return self.services.reject(sender, None);
            }
        };
        match message {
            message if self.identity.is_rejoining() => {
                self.on_message_while_rejoining(sender, message)
            }
            Message::Forked(_) if self.identity.is_isolated() => {}
            _ if self.identity.is_isolated() => {
                self.identity.prolong_fork_notice(self.services.now())
            }
            Message::Heartbeat(heartbeat) => self.on_heartbeat(sender, mark, epoch, &heartbeat),
            Message::Forked(position) => self.on_accusation(Accusation::Forked(position), sender),
            Message::Rejoin(disk, history) => self.on_rejoin(sender, epoch, disk, history),
            Message::Readmitted(..) => {}
            message => {
                // A peer's heartbeat is what would show that this member has lost its data.
                let peers = &self.services.peers;
                let Some(from) = peers.find(sender).filter(|&from| peers.has_heard(from)) else {
                    return;
                };
                if self.log.quorums().knows(from) && !self.services.marks.observe(sender, mark) {
                    return;
                }
                match message {
                    Message::Fetch(fetch) if epoch <= own_epoch => {
                        let behind =
                            self.catch_up.serve(&self.log, from, epoch, fetch, &mut self.services);
                        self.offer_snapshot(behind);
                    }
                    Message::Transfer(_)
                    | Message::ExcerptRequest(_)
                    | Message::ManifestOffer(_)
                        if !self.identity.is_founded() => {}
                    Message::ExcerptRequest(request) => {
                        let Self { log, checkpoints, services, .. } = self;
                        self.repair.on_request(sender, request, log, checkpoints, services);
                    }
                    Message::Excerpts(_) if !self.log.quorums().counts_word_of(from) => {}
                    // Only a later snapshot can be installed, so the log must move on even if no client makes it.
                    Message::Transfer(Transfer::Want(wanted)) if wanted > self.log.decided() => {
                        if self.log.quorums().is_voter() && !self.batcher.is_busy(self.log.lanes())
                        {
                            self.batcher.tick();
                        }
                    }
                    Message::Excerpts(answer) => {
                        self.repair.on_answer(sender, answer, &self.checkpoints)
                    }
                    Message::ManifestOffer(offer) => self.on_manifest_offer(*offer),
                    Message::Transfer(transfer) => {
                        let Self { log, checkpoints, model, services, .. } = self;
                        self.transfers.handle(
                            sender,
                            transfer,
                            log,
                            checkpoints,
                            &mut **model,
                            services,
                        );
                    }
                    message if epoch == own_epoch => self.on_message_of_epoch(from, message),
                    _ if epoch == own_epoch + 1 => self.early.keep(epoch, sender, bytes),
                    _ => self.services.penalties.count_dropped(),
                }
            }
        }
    }

    fn on_message_of_epoch(&mut self, from: MemberIndex, message: Message) {
        let Self { log, services, .. } = self;
        if let Message::Lane(LaneMessage::Batches { fetched: false, .. })
        | Message::ReadIndexRequest(_) = message
        {
            services.outbox.on_client_waiting_at(from, services.time.now);
        }
        match message {
            Message::Engine(message) => log.on_engine_message(from, message, services),
            Message::Lane(LaneMessage::Batches { lane, .. }) if lane == self.batcher.lane() => {}
            Message::Lane(message) => {
                let archive = &mut log.epoch.archive;
                archive.certifier.handle(&mut archive.lanes, from, message, services);
            }
            Message::Decisions { first, decisions, fetched } => {
                if let Err(Forged) = log.learn(first, decisions, services) {
                    services.reject_peer(from, None);
                }
                if fetched {
                    log.epoch.decision_retry.on_answer_from(from);
                }
            }
            Message::ReadIndexRequest(_) | Message::ReadIndexReply(..) if !log.votes_with(from) => {
            }
            Message::ReadIndexRequest(nonce) => {
                services
                    .outbox
                    .send(from, &Message::ReadIndexReply(nonce, log.epoch.engine.read_index()));
            }
            Message::ReadIndexReply(nonce, read_index) => {
                self.reads.on_read_index(from, nonce, read_index)
            }
            Message::Heartbeat(_)
            | Message::Forked(_)
            | Message::Rejoin(..)
            | Message::Readmitted(..)
            | Message::Fetch(_)
            | Message::ExcerptRequest(_)
            | Message::Excerpts(_)
            | Message::ManifestOffer(_)
            | Message::Transfer(_) => {
                unreachable!("those are handled in any epoch")
            }
        }
        self.follow_engine();
    }

    /// Acts on what the engine has left to other workflows: a fork, and peers that lack decisions.
    pub(super) fn follow_engine(&mut self) {
        if let Some(position) = self.log.take_fork() {
            self.identity.fence(FenceReason::Forked(position), &mut self.services);
        }
        while let Some(share) = self.log.take_share() {
            let behind = CatchUp::share(&self.log, share, &mut self.services);
            self.offer_snapshot(behind);
        }
    }

    fn offer_snapshot(&mut self, NeedSnapshot(to): NeedSnapshot) {
        if !to.is_empty() {
            Transfers::offer(
                to,
                0,
                &self.log,
                &mut self.checkpoints,
                &mut *self.model,
                &mut self.services,
            );
        }
    }

    /// Whether `peer` has another history than this member. If so, it acts on that.
    pub(super) fn has_forked_from(&mut self, peer: MemberId, history: HistoryPoint) -> bool {
        let has_forked = self.log.delivery.contradicts(history);
        if has_forked {
            // Where members may lie, the peer needs the word of several, who each go on.
            let to = MemberSet::from_iter(self.services.peers.find(peer));
            self.services.outbox.send(to, &Message::Forked(history.position));
            self.on_accusation(Accusation::Forked(history.position), peer);
        }
        has_forked
    }

    /// Stops, if enough peers have said that this member must.
    pub(super) fn on_accusation(&mut self, accusation: Accusation, by: MemberId) {
        if !self.model.upholds(accusation, by) {
            return;
        }
        match accusation {
            Accusation::Lost => self.identity.fence(FenceReason::Lost, &mut self.services),
            Accusation::Forked(position) => {
                self.identity.fence(FenceReason::Forked(position), &mut self.services)
            }
            Accusation::Removed => self.services.outbox.stop(Fault::Removed),
        }
    }
}
