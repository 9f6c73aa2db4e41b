//! The seam that admits commands.

use bytes::Bytes;
use hedgerow_consensus::{Instant, LogPosition};
use hedgerow_machine::RequestError;

use crate::error::Forged;
use crate::interface::{ClientMessage, RequestId};
use crate::ordering::services::Services;
use crate::protocol::{ControlState, Membership, Sessions, SlowKey};
use crate::work::{BundleOutcome, Entry};

/// What a member may tell a client of itself.
pub(crate) struct MemberView<'a> {
    pub(crate) has_quorum: bool,
    pub(crate) is_ready: bool,
    /// Whether it has a lane, and not too much waits for that.
    pub(crate) has_room: bool,
    pub(crate) control_state: &'a ControlState,
}

/// Decides which commands enter this member's lane, and which of any lane's reach the state machine.
///
/// It runs as batches are delivered and not in execution, since whether a lane holds a forgery decides
/// whether its control commands count.
pub(crate) trait Admission {
    /// Whether the host's own commands and queries are taken, which nobody has signed.
    fn check_unsigned(&self) -> Result<(), RequestError>;

    /// Takes a client's message, and returns a command for this member's lane if that holds one.
    fn on_client_message(
        &mut self,
        message: ClientMessage,
        member: &MemberView<'_>,
        services: &mut Services,
    ) -> Option<Bytes>;

    /// What the state machine is to run for a command that is delivered at `position`, if anything.
    /// The verdict is the same on every member.
    fn admit(
        &mut self,
        command: Bytes,
        caller: Option<RequestId>,
        position: LogPosition,
        membership: &Membership,
    ) -> Result<Option<Entry>, Forged>;

    /// Takes the replies to a bundle that it has admitted.
    fn on_bundle_done(&mut self, outcome: BundleOutcome, services: &mut Services) {
        let _ = (outcome, services);
    }

    /// Likewise for one that has run again during recovery.
    fn on_bundle_replayed(&mut self, outcome: BundleOutcome) {
        let _ = outcome;
    }

    /// Takes the receipt for a reply that it has had a worker build, if there is one.
    fn on_receipt_built(&mut self, key: SlowKey, message: Option<Bytes>, services: &mut Services) {
        let _ = (key, message, services);
    }

    /// Cancels the workers whose time is up, or whose client has fallen silent. Heartbeats bring polls often enough.
    fn review_slow_replies(&mut self, now: Instant) {
        let _ = now;
    }

    /// Its replicated state, for a checkpoint.
    fn sessions(&self) -> Sessions;

    /// Takes that state back from a checkpoint.
    fn restore_sessions(&mut self, sessions: Sessions);
}
