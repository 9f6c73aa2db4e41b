//! Taking parcels from clients, and giving them receipts.

use bytes::Bytes;
use hedgerow_consensus::Engine;

use super::Replica;
use crate::batch::Command;
use crate::trust::{Desk, Hello, Parcel, Standing, ToClient, ToMember};
use crate::wire::encode;
use crate::{COMMAND_BYTES_MAX, ClientId, LineId, Output, Priority, RequestId, StateMachine};

/// The largest command, with a parcel's label and signature.
const PARCEL_BYTES_MAX: usize = COMMAND_BYTES_MAX + 1024;

/// Parcels are dropped while this many bytes of them wait for the lane. Their clients try elsewhere.
const QUEUED_BYTES_MAX: usize = 64 << 20;

impl<E: Engine, M: StateMachine> Replica<E, M> {
    pub(super) fn on_client(&mut self, line: LineId, client: ClientId, bytes: &[u8]) {
        match postcard::from_bytes(bytes) {
            _ if self.guard.is_none() || self.is_isolated() => {}
            Ok(ToMember::Hello(hello)) => self.on_hello(line, client, &hello),
            Ok(ToMember::Parcel(parcel)) if self.takes(client, &parcel) => {
                self.peers.count_command();
                self.origin.enqueue(RequestId::OWN, Command::Machine(parcel), self.time.now);
            }
            _ => self.conduct.dropped += 1,
        }
    }

    /// A member answers for what is in its lane, so it checks first.
    fn takes(&mut self, client: ClientId, bytes: &Bytes) -> bool {
        let has_room =
            self.origin.queued_bytes() < QUEUED_BYTES_MAX && bytes.len() <= PARCEL_BYTES_MAX;
        let parcel = Parcel::open(bytes).filter(|it| it.label.client == client);
        has_room && self.epoch.seat.is_voter() && parcel.is_some_and(|it| self.applier.is_due(&it))
    }

    fn on_hello(
        &mut self,
        line: LineId,
        client: ClientId,
        Hello { session, epoch, lacks }: &Hello,
    ) {
        let (has_quorum, is_ready) = (self.weather().has_quorum, self.is_ready());
        let (Some(guard), Some(teller)) = (&mut self.guard, self.applier.teller()) else { return };
        let (floor, agenda) = (teller.sessions.floor_over(client, *session), self.applier.agenda());
        let standing =
            Standing { has_quorum, is_ready, floor, handovers: agenda.handovers_after(*epoch) };
        self.outputs.push(Output::Tell(
            line,
            encode(&ToClient::Standing(standing)).into(),
            Priority::Urgent,
        ));
        if guard.lineage.latest().admits(client) {
            guard.desk.listen(client, *session, line, self.time.now);
            let lacks = lacks.iter().take(Desk::RECEIPTS_PER_HELLO_MAX);
            let outcomes =
                lacks.filter_map(|&sequence| teller.outcome((client, *session, sequence)));
            self.outputs.extend(
                outcomes.map(|it| Output::Tell(line, it.receipt(&guard.signer), Priority::Bulk)),
            );
        }
    }

    pub(super) fn send_receipts(&mut self, carry_out: &mut impl FnMut(Output<M>)) {
        let Some(guard) = &self.guard else { return };
        for outcome in self.post.outcomes.drain(..) {
            if let Some(line) = guard.desk.line_of(outcome.label.client, outcome.label.session) {
                carry_out(Output::Tell(line, outcome.receipt(&guard.signer), Priority::Bulk));
            }
        }
    }
}
