use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hedgerow_consensus::MemberId;
use hedgerow_replica::PeerStatus;
use serde::{Deserialize, Serialize};

use crate::cluster::{self, Settings};
use crate::{Error, Member};

pub(crate) const STATUS_CALL: &[u8] = b"status";

const SLOW_SYNC_US: u64 = 100_000;

const SURVEY_TIMEOUT: Duration = Duration::from_secs(2);

/// One member's view of its cluster.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// This member's name.
    pub name: String,
    /// The engine's name.
    pub engine: String,
    /// The member that is preferred as proposer. It has no other privilege.
    pub leader: Option<String>,
    /// The members in the order in which they propose: the leader, and then those that hedge.
    pub schedule: Vec<String>,
    /// How many decisions this member has seen since it started.
    pub decisions: u64,
    /// How many of those took one round trip.
    pub fast_decisions: u64,
    /// How many decisions this member has applied. Members at rest at one number have the same
    /// state.
    pub applied: u64,
    /// How many of them its last checkpoint holds. A restart replays the others from its log.
    pub checkpointed: u64,
    /// Whether it is saving a checkpoint, or installing a peer's.
    pub checkpointing: bool,
    /// Whether this member exchanges messages with a quorum.
    pub quorum: bool,
    /// Whether it also has caught up.
    pub ready: bool,
    /// Every member, this one included.
    pub members: Vec<MemberStatus>,
}

/// One member, as another sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemberStatus {
    /// Its name.
    pub name: String,
    /// Where its peers dial it.
    pub address: String,
    /// Whether it has a vote. In a new cluster nobody does until all the members have met.
    pub voter: bool,
    /// Whether messages pass both ways.
    pub reachable: bool,
    /// The recent round trip to it, in microseconds.
    pub round_trip_us: u64,
    /// Its recent time to sync its log, in microseconds.
    pub sync_us: u64,
}

impl Status {
    /// The members whose disks take far longer to sync than is usual in this cluster.
    pub fn slow_disks(&self) -> impl Iterator<Item = &MemberStatus> {
        let reachable = || self.members.iter().filter(|member| member.reachable);
        let quickest = reachable().map(|member| member.sync_us).min().unwrap_or(0);
        reachable().filter(move |member| member.sync_us > SLOW_SYNC_US + 4 * quickest)
    }

    pub(crate) fn new(settings: &Settings, seen: hedgerow_replica::Status) -> Self {
        let member = |(member, peer): (&Member, &PeerStatus)| MemberStatus {
            name: member.name().to_owned(),
            address: member.address().to_owned(),
            voter: seen.founded,
            reachable: peer.reachable,
            round_trip_us: peer.round_trip.as_micros() as u64,
            sync_us: peer.sync_time.as_micros() as u64,
        };
        let name = |member: MemberId| settings.members[member.index()].name().to_owned();
        Self {
            name: settings.name.clone().unwrap_or_default(),
            engine: settings.engine.to_string(),
            leader: seen.leader.map(name),
            schedule: seen.engine.schedule.into_iter().map(name).collect(),
            decisions: seen.engine.decisions,
            fast_decisions: seen.engine.fast_decisions,
            applied: seen.applied,
            checkpointed: seen.checkpointed,
            checkpointing: seen.is_checkpointing,
            quorum: seen.has_quorum,
            ready: seen.ready,
            members: settings.members.iter().zip(&seen.members).map(member).collect(),
        }
    }
}

/// Asks every member of the cluster in `directory` for its status, with the administrator's key.
/// Takes two seconds at most.
pub async fn survey(
    directory: impl AsRef<Path>,
) -> Result<Vec<(Member, Result<Status, Error>)>, Error> {
    let (settings, endpoint) = cluster::load_administrator(directory.as_ref())?;
    let endpoint = Arc::new(endpoint);
    let call = |index| {
        let endpoint = endpoint.clone();
        tokio::spawn(async move {
            let answer = hedgerow_net::ask(&endpoint, index, STATUS_CALL.into(), SURVEY_TIMEOUT);
            let answer = answer.await.map_err(|cause| Error::Network(cause.to_string()))?;
            serde_json::from_slice(&answer).map_err(|cause| Error::Network(cause.to_string()))
        })
    };
    let calls: Vec<_> = (0..settings.members.len()).map(call).collect();
    let mut answers = Vec::new();
    for (member, call) in settings.members.into_iter().zip(calls) {
        answers.push((member, call.await.unwrap_or(Err(Error::Panicked))));
    }
    Ok(answers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_slow_only_beside_the_others() {
        let slow_among = |sync_times: [u64; 3]| {
            let member = |sync_us: u64| {
                serde_json::json!({
                    "name": sync_us.to_string(), "address": "", "voter": true, "reachable": true,
                    "round_trip_us": 0, "sync_us": sync_us,
                })
            };
            let status = serde_json::json!({
                "name": "", "engine": "", "schedule": [], "decisions": 0, "fast_decisions": 0,
                "applied": 0, "checkpointed": 0, "checkpointing": false, "quorum": true,
                "ready": true, "members": sync_times.map(member),
            });
            let status: Status = serde_json::from_value(status).unwrap();
            Vec::from_iter(status.slow_disks().map(|member| member.name.clone()))
        };
        assert_eq!(slow_among([300, 4_000_000, 9_000]), ["4000000"]);
        assert_eq!(slow_among([200_000, 300_000, 400_000]), [""; 0]);
    }
}
