//! Both ends of the exchange by which a member that has lost its data is taken back.

use hedgerow_consensus::MemberSet;

use super::Orderer;
use crate::ordering::seams::Accusation;
use crate::protocol::{
    Admission, DiskId, EpochNumber, Heartbeat, HistoryPoint, MemberId, Message, Stage,
};

impl Orderer {
    pub(super) fn on_message_while_rejoining(&mut self, sender: MemberId, message: Message) {
        match message {
            Message::Heartbeat(heartbeat) => self.ask_to_rejoin(sender, &heartbeat),
            Message::Readmitted(admission, history) if !self.has_forked_from(sender, history) => {
                self.rejoining.on_readmitted(admission, &mut self.services.outbox)
            }
            Message::Forked(position) => self.on_accusation(Accusation::Forked(position), sender),
            _ => {}
        }
    }

    /// A peer that cannot reach this member sends its membership with every heartbeat.
    fn ask_to_rejoin(
        &mut self,
        peer: MemberId,
        Heartbeat { credentials, history, .. }: &Heartbeat,
    ) {
        let Some(membership) = &credentials.membership else { return };
        if credentials.stage == Stage::Founded && !self.has_forked_from(peer, *history) {
            self.contacts.hear(Some(membership), &self.log, &mut *self.model, &mut self.services);
            let to = MemberSet::from_iter(self.services.peers.find(peer));
            let request = self.rejoining.request(self.log.delivery.history_point());
            self.services.outbox.send_in(membership.epoch, to, &request);
        }
    }

    pub(super) fn on_rejoin(
        &mut self,
        sender: MemberId,
        epoch: EpochNumber,
        disk: DiskId,
        history: HistoryPoint,
    ) {
        if !self.model.readmits() || self.has_forked_from(sender, history) {
            return;
        }
        let Self { log, model, services, .. } = self;
        let membership = log.membership();
        if membership.readmitted.get(&sender) == Some(&disk) {
            let admission =
                Admission { number: membership.admissions, disk, since: membership.since };
            let to = MemberSet::from_iter(services.peers.find(sender));
            services.outbox.send(to, &Message::Readmitted(admission, log.delivery.history_point()));
        } else if epoch == log.epoch.number && !self.repair.headway().needs_snapshot() {
            // If all voters need a snapshot, the sender's files may hold the last current state, and must stay.
            let motion = self.reconfiguration.readmit(sender, disk, log, &**model, services);
            self.propose(motion);
        }
    }
}
