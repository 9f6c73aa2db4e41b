//! The seam that certifies lanes.

use hedgerow_consensus::{
    Alarm, Cut, Decision, Height, Incarnation, Instant, LaneCertificate, LaneId, LogPosition,
    MemberIndex, Tip,
};
use hedgerow_machine::LogTime;

use crate::ordering::lanes::Lanes;
use crate::ordering::peers::ClusterHealth;
use crate::ordering::services::Services;
use crate::protocol::{Batch, Fetch, Heartbeat, LaneMessage, LaneProofs};

/// A batch in the log whose predecessor is neither there nor in the checkpoint.
#[derive(Debug)]
pub(crate) struct Gap;

/// What the engine may propose.
pub(crate) struct Proposable {
    pub(crate) cut: Cut,
    /// A certificate for each entry of the cut, if peers need one to believe it.
    pub(crate) certificates: Vec<LaneCertificate>,
}

/// Spreads the batches of one epoch's lanes, and establishes that a quorum has them. Every batch
/// enters the [`Lanes`] through it.
pub(crate) trait Certifier: Send {
    /// The lane that this member writes in the boot `incarnation`.
    fn own_lane(&self, incarnation: Incarnation) -> LaneId;

    /// Whether this member may seal another batch in its lane.
    fn has_window(&self, lanes: &Lanes, own: LaneId) -> bool;

    /// Takes the next batch of this member's lane, and sends it when it may.
    fn on_sealed(&mut self, lanes: &mut Lanes, own: LaneId, batch: Batch, services: &mut Services);

    /// Takes a batch from the log.
    fn recover(
        &mut self,
        lanes: &mut Lanes,
        lane: LaneId,
        height: Height,
        batch: Batch,
    ) -> Result<(), Gap>;

    /// Acts on what the last sync has covered.
    fn on_synced(&mut self, lanes: &mut Lanes, services: &mut Services);

    /// Takes a peer's message, which is not about this member's own batches.
    fn handle(
        &mut self,
        lanes: &mut Lanes,
        from: MemberIndex,
        message: LaneMessage,
        services: &mut Services,
    );

    /// Takes what a heartbeat of this epoch says about lanes.
    fn on_heartbeat(
        &mut self,
        lanes: &mut Lanes,
        from: MemberIndex,
        heartbeat: &Heartbeat,
        services: &mut Services,
    );

    /// What this member's heartbeats repeat.
    fn proofs(&self, lanes: &Lanes) -> LaneProofs;

    /// Sends the acknowledgements and certificates that are due. Only a voter is polled.
    fn poll(
        &mut self,
        lanes: &mut Lanes,
        own: LaneId,
        leader: Option<MemberIndex>,
        health: &ClusterHealth,
        alarm: &mut Alarm,
        services: &mut Services,
    );

    /// Every lane that has something to order.
    fn proposable(&mut self, lanes: &mut Lanes, health: &ClusterHealth, now: Instant)
    -> Proposable;

    /// Takes a decision that is new to this member.
    fn on_decided(&mut self, lanes: &mut Lanes, decision: &Decision);

    /// Whether a peer can believe a page of decisions that ends with this one.
    fn may_end_page(&self, decision: &Decision) -> bool;

    /// How far this member's batches of `lane` are known to be the certified ones.
    fn deliverable(&self, lanes: &Lanes, lane: LaneId) -> Height;

    /// The log time of a batch that `decision` has ordered.
    fn time_of(&self, batch: &Batch, decision: &Decision) -> LogTime;

    /// Asks for the batches that are missing, having `delivered` that position.
    fn fetch(
        &mut self,
        lanes: &mut Lanes,
        delivered: LogPosition,
        health: &ClusterHealth,
        alarm: &mut Alarm,
        services: &mut Services,
    );

    /// The answer to a peer's fetch of batches, if this member has them.
    fn serve(&self, lanes: &Lanes, fetch: Fetch) -> Option<LaneMessage>;

    /// What a checkpoint must remember of the lanes, besides how far they are delivered.
    fn delivered_tips(&self, lanes: &Lanes) -> Vec<Tip>;

    /// Goes on from a checkpoint.
    fn skip_to(&mut self, lanes: &mut Lanes, delivered: &Cut, tips: &[Tip]);

    /// Forgets the batches of a cut that was delivered and that no peer needs.
    fn trim(&mut self, lanes: &mut Lanes, cut: &Cut);
}
