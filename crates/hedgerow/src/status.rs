use std::collections::BTreeMap;
use std::time::Duration;

use hedgerow_consensus::{Evidence, MemberIndex, Topic};
use hedgerow_machine::memory::{ClientMemory, MemoryBudget};
use hedgerow_net::Timings;
use hedgerow_replica::{Contact, Equivocation, MemberId, PeerStatus, StoreHealth};
use serde::{Deserialize, Serialize};

use crate::cluster::{Hex, NodeDirectory, is_unstarted};

/// A disk or a link is slow if it takes this long, and four times as long as the quickest.
const SLOW_US: u64 = 100_000;

/// A wall clock is named as wrong if it is this far from the cluster's date.
const SKEW_MAX_US: u64 = 1_000_000;

/// The data is named as a trouble once it takes this share of its quota.
const QUOTA_PERCENT_MAX: u64 = 80;

const LISTED_CLIENTS: usize = 5;

/// One member's view of its cluster.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Status {
    /// This member's name.
    pub name: String,
    /// Its id, as in [`MemberStatus::id`].
    pub id: String,
    /// Where its peers dial it.
    pub address: String,
    /// What tells its cluster from any other, and from one restored from its backup.
    pub cluster: String,
    /// The engine's name.
    pub engine: String,
    /// Rises with each change of the members or the engine. It is 0 until this member has any state.
    pub epoch: u32,
    /// The cluster version, which decides what each command does.
    pub cluster_version: u32,
    /// Whether `hedgerow upgrade --hold` keeps that from rising.
    pub version_held: bool,
    /// The release that this member runs, such as `0.2.0`.
    pub release: String,
    /// Whether this member has met all the founders, and waits for `hedgerow found`.
    pub awaits_founding: bool,
    /// Whether this member has lost its data, and waits for a quorum of the others to take it back.
    pub rejoining: bool,
    /// The member that is preferred as proposer. Rabia has none, nor has RACS in a fallback.
    pub leader: Option<String>,
    /// How many new leaders this member has seen since it started, with its first.
    pub leader_changes: u64,
    /// The members in the order in which they propose: the leader, and then those that hedge.
    pub schedule: Vec<String>,
    /// How many decisions this member has seen since it started, or since the epoch did.
    pub decisions: u64,
    /// How many of those took one round trip, or under Rabia one binary round.
    pub fast_decisions: u64,
    /// Rabia: how many of them forfeited their slot.
    pub forfeited: u64,
    /// Rabia: how many binary rounds they took in all.
    pub rounds: u64,
    /// RACS: how often this member has left a leader for the fallback.
    pub fallbacks: u64,
    /// How many decisions this member has applied. Members at rest at one number have the same
    /// state.
    pub applied: u64,
    /// How many it has taken from the log, with those that it has yet to apply.
    pub delivered: u64,
    /// How many of them its last checkpoint holds. A restart replays the others from its log.
    pub checkpointed: u64,
    /// Whether it is saving a checkpoint, or installing a peer's.
    pub checkpointing: bool,
    /// The size of that checkpoint's tables.
    pub stored_bytes: u64,
    /// The size of the file that holds them.
    pub store_file_bytes: u64,
    /// How often it has read its whole store for damage, since it started.
    pub scrubs: u64,
    /// How often it has replaced damaged blocks or a wrong state by its peers', since it started.
    pub repairs: u64,
    /// Whether commands that could add data are refused, since the data is over its quota or the disks are full.
    pub refuses_writes: bool,
    /// How many it had applied when its state was last found to equal a quorum's.
    pub audited: Option<u64>,
    /// Whether this member exchanges messages with a quorum.
    pub quorum: bool,
    /// How many voters make one.
    pub quorum_size: usize,
    /// How many voters may lie without harm. It is 0 except under HotStuff.
    pub liars_borne: usize,
    /// How many messages it has dropped since it started, as forged, malformed or of another epoch.
    pub dropped_messages: u64,
    /// The members that it has seen sign two conflicting messages.
    pub conflicts: Vec<Conflict>,
    /// Whether it also votes, has caught up, has disk space and is not stopping.
    pub ready: bool,
    /// Where it has stopped applying, since the state machine has panicked.
    pub halt: Option<Halt>,
    /// What is wrong, in words: each member that is gone or lags, and each slow link or disk, and each
    /// clock that is off.
    pub troubles: Vec<String>,
    /// The commands that this member has answered since it started.
    pub writes: Timings,
    /// The queries that it has answered.
    pub reads: Timings,
    /// How many commands wait for their answers.
    pub pending_writes: u64,
    /// The writes of its log, each with its sync.
    pub log_syncs: Timings,
    /// The checkpoints that it has saved.
    pub checkpoints: Timings,
    /// The oldest 16 requests that are on this member's workers, or wait for one.
    pub large_commands: Vec<LargeCommand>,
    /// This member's memory budget, and who uses it.
    pub memory: MemoryStatus,
    /// The voters, and then the learners.
    pub members: Vec<MemberStatus>,
}

/// The place at which a member has stopped applying.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Halt {
    /// The position of the decision, which [`Administrator::skip`](crate::Administrator::skip) takes.
    pub position: u64,
    /// What tells the command from the others of that decision. `None` if the panic was in no command.
    pub command: Option<String>,
    /// Whether the command may have been applied and answered: by this member before its last start, or by one that
    /// has been removed since.
    pub may_have_applied: bool,
}

/// A member's memory budget.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MemoryStatus {
    /// Its size.
    pub budget_bytes: u64,
    /// The part that clients may hold.
    pub client_bytes_max: u64,
    /// How much they do hold.
    pub client_bytes: u64,
    /// How many of them have been cut off for that, since the member started.
    pub clients_cut_off: u64,
    /// The five that hold most, if that is more than a little.
    pub largest_clients: Vec<LargeClient>,
}

/// A connection that holds much memory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct LargeClient {
    /// Where it has connected from.
    pub address: String,
    /// Its own bytes, and all those that it shares with others.
    pub bytes: u64,
}

impl MemoryStatus {
    pub(crate) fn new(budget: &MemoryBudget) -> Self {
        let show =
            |it: ClientMemory| LargeClient { address: it.identity.address, bytes: it.bytes as u64 };
        Self {
            budget_bytes: budget.total_bytes() as u64,
            client_bytes_max: budget.client_bytes_max() as u64,
            client_bytes: budget.client_bytes() as u64,
            clients_cut_off: budget.cut_off_count(),
            largest_clients: budget.largest_clients(LISTED_CLIENTS).into_iter().map(show).collect(),
        }
    }
}

/// A request whose reply is [slow](crate::SlowReply).
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct LargeCommand {
    /// Its name.
    pub command: String,
    /// How long ago it was left to a worker, in microseconds.
    pub running_us: u64,
    /// Whether writers of its keys wait for it.
    pub reserves_keys: bool,
}

/// One member, as another sees it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MemberStatus {
    /// Its name.
    pub name: String,
    /// What tells it from any earlier member of that name.
    pub id: String,
    /// Where its peers dial it.
    pub address: String,
    /// The highest cluster version that its release supports, if it has been heard from.
    pub supported_version: Option<u32>,
    /// Whether it has a vote. In a new cluster nobody does until all the members have met.
    pub voter: bool,
    /// Whether it gets none until it is promoted through etcd's API.
    pub learner: bool,
    /// Whether messages pass both ways. If not, what follows is as it last was.
    pub reachable: bool,
    /// How many decisions it has applied.
    pub applied: u64,
    /// Whether it is more than a second behind.
    pub lagging: bool,
    /// Whether its disk is full.
    pub disk_full: bool,
    /// Whether it nevertheless goes on, in the space that it had set aside for that.
    pub on_reserve: bool,
    /// Whether its store has damage that it has yet to repair.
    pub damaged: bool,
    /// Whether it applies nothing until it has done so.
    pub repairing: bool,
    /// The recent round trip to it, in microseconds.
    pub round_trip_us: u64,
    /// Its recent time to sync its log, in microseconds.
    pub sync_us: u64,
    /// How far its wall clock is ahead of the cluster's date, in microseconds.
    pub clock_skew_us: i64,
    /// Its own round trips to the members that it reaches, in microseconds.
    pub links: BTreeMap<String, u64>,
    /// What has passed between the two.
    pub traffic: Traffic,
}

/// The messages between a member and one peer, since the member started.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Traffic {
    /// The size of those that it has sent.
    pub sent_bytes: u64,
    /// The size of those that it has received.
    pub received_bytes: u64,
    /// How many it has dropped, since the peer was not connected or did not read.
    pub unsent_messages: u64,
}

impl MemberStatus {
    /// Its [`id`](Self::id) as a number.
    pub fn number(&self) -> u64 {
        u64::from_str_radix(&self.id, 16).unwrap_or_default()
    }

    /// Whether it was added through etcd's API, and has yet to start and give its name.
    pub fn is_unstarted(&self) -> bool {
        is_unstarted(&self.name, MemberId(self.number()))
    }

    pub(crate) fn contact(&self) -> Contact {
        let (name, address) = (self.name.clone(), self.address.clone());
        Contact { id: MemberId(self.number()), name, address, key: None }
    }
}

/// Proof that a member of a HotStuff cluster has lied.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Conflict {
    /// Its name.
    pub member: String,
    /// What it did, in words.
    pub summary: String,
    /// Both statements with their signatures, encoded with postcard, in hexadecimal.
    pub proof: String,
}

impl Conflict {
    pub(crate) fn new(member: &str, evidence: &Evidence) -> Self {
        let [(statement, _), _] = &evidence.0;
        let (epoch, (first, second)) = (statement.epoch, statement.slot);
        let what = match statement.topic {
            Topic::Claim => format!("claims for batch {second} of its lane"),
            Topic::Vote => format!("votes in view {first}.{second}"),
            _ => format!("proposals in view {first}.{second}"),
        };
        Self {
            member: member.into(),
            summary: format!("{member} signed two conflicting {what}, in epoch {epoch}"),
            proof: hex::encode(postcard::to_stdvec(evidence).expect("it is plain data")),
        }
    }
}

impl Status {
    /// This member's own entry among the members.
    pub fn own(&self) -> Option<&MemberStatus> {
        self.members.iter().find(|member| member.name == self.name)
    }

    /// A few words for people, such as "ready" or "no quorum".
    pub fn state(&self) -> &'static str {
        let own = self.own();
        match self.members.iter().any(|member| member.voter) {
            _ if self.ready => "ready",
            _ if self.halt.is_some() => "halted by a panic",
            _ if self.rejoining => "has lost its data, and waits to rejoin",
            _ if self.awaits_founding => "waiting for `hedgerow found`, or for its volume",
            _ if own.is_some_and(|own| own.repairing) => "repairing its store",
            _ if own.is_some_and(|own| own.disk_full && !own.on_reserve) => "disk full",
            true if self.quorum || self.epoch == 0 => "catching up",
            true => "no quorum",
            false => "waiting to meet the others",
        }
    }

    pub(crate) fn new(node_directory: &NodeDirectory, seen: hedgerow_replica::Status) -> Self {
        let link = |&(id, time): &(_, Duration)| {
            let peer = seen.members.iter().find(|peer| peer.contact.id == id)?;
            Some((peer.contact.name.clone(), time.as_micros() as u64))
        };
        let member = |peer: &PeerStatus| MemberStatus {
            name: peer.contact.name.clone(),
            id: Hex::from(peer.contact.id).to_string(),
            address: node_directory.settings.route_to(peer.contact.clone()).address,
            supported_version: peer.supported.map(u32::from),
            voter: peer.is_voter,
            learner: peer.is_held,
            reachable: peer.reachable,
            applied: peer.applied,
            lagging: peer.is_lagging,
            disk_full: peer.is_disk_full || peer.is_on_reserve,
            on_reserve: peer.is_on_reserve && !peer.is_disk_full,
            damaged: peer.store != StoreHealth::Sound,
            repairing: peer.store == StoreHealth::Paused,
            round_trip_us: peer.round_trip.as_micros() as u64,
            sync_us: peer.sync_time.as_micros() as u64,
            clock_skew_us: peer.clock_skew_micros,
            links: peer.round_trips.iter().filter_map(link).collect(),
            traffic: Traffic::default(),
        };
        let members = Vec::from_iter(seen.members.iter().map(member));
        let name = |member: MemberIndex| members[member.index()].name.clone();
        let dispute = format!(
            "{}'s state differs from a peer's, and no quorum shows whose is right",
            node_directory.me.name
        );
        let conflict = |Equivocation { culprit, evidence }: &Equivocation| {
            let culprit = seen.members.iter().find(|peer| peer.contact.id == *culprit)?;
            Some(Conflict::new(&culprit.contact.name, evidence))
        };
        let conflicts = Vec::from_iter(seen.equivocations.iter().filter_map(conflict));
        let discredited = seen.members.iter().filter(|peer| peer.is_discredited);
        let lies = discredited.map(|peer| format!("{} has passed on a forgery", peer.contact.name));
        let lies = Vec::from_iter(conflicts.iter().map(|it| it.summary.clone()).chain(lies));
        let halt = seen.halt.as_ref().map(|it| Halt {
            position: it.position(),
            command: it.command(),
            may_have_applied: seen.may_have_applied,
        });
        let halted = halt.as_ref().map(|Halt { position, .. }| {
            format!("{} has stopped applying at position {position}", node_directory.me.name)
        });
        let rejoining = seen.is_rejoining.then(|| {
            format!(
                "{} has lost its data, and waits for a quorum of the others to take it back; if they have none for \
                 good, run `hedgerow rebuild`",
                node_directory.me.name
            )
        });
        let lacks_witnesses = seen.max_byzantine > 0
            && !seen.ready
            && members.iter().any(|member| member.reachable && member.damaged);
        let unrepaired = lacks_witnesses.then(|| {
            format!(
                "a repair takes the word of {} sound members; if too few are left, run `hedgerow rebuild`",
                seen.max_byzantine + 1
            )
        });
        let quota_percent = seen
            .data_size
            .filter(|it| !it.can_evict)
            .and_then(|it| Some(it.used_bytes.saturating_mul(100) / it.quota_bytes?.max(1)));
        let is_over_quota = seen
            .data_size
            .is_some_and(|it| it.quota_bytes.is_some_and(|quota| it.used_bytes > quota));
        let space_trouble = match quota_percent {
            _ if seen.is_out_of_space => Some("the disks are full, so no data can be added until some is deleted or they have room".into()),
            _ if is_over_quota => Some("the data is over its quota, so none can be added until some is deleted or `hedgerow quota` is raised".into()),
            percent => percent.filter(|&it| it >= QUOTA_PERCENT_MAX).map(|it| format!("the data takes {it}% of its quota")),
        };
        let loss = seen.data_size.filter(|it| it.lost_keys > 0).map(|_| {
            String::from("keys were damaged on every member, and commands on them fail until they are deleted; see `hedgerow lost`")
        });
        Self {
            halt,
            store_file_bytes: seen.file_bytes,
            scrubs: seen.scrubs,
            repairs: seen.repairs,
            refuses_writes: seen.is_out_of_space || is_over_quota,
            quorum_size: seen.needed,
            liars_borne: seen.max_byzantine,
            dropped_messages: seen.dropped,
            conflicts,
            name: node_directory.me.name.clone(),
            id: Hex::from(node_directory.me.id).to_string(),
            address: node_directory.me.address.clone(),
            cluster: node_directory.settings.cluster.to_string(),
            engine: seen.engine_kind.to_string(),
            epoch: seen.epoch,
            cluster_version: seen.version.into(),
            version_held: seen.is_version_held,
            release: env!("CARGO_PKG_VERSION").into(),
            awaits_founding: seen.awaits_founding,
            rejoining: seen.is_rejoining,
            leader: seen.leader.map(name),
            schedule: seen.engine.schedule.into_iter().map(name).collect(),
            decisions: seen.engine.decisions,
            fast_decisions: seen.engine.fast_decisions,
            forfeited: seen.engine.forfeited,
            rounds: seen.engine.rounds,
            fallbacks: seen.engine.fallbacks,
            applied: seen.applied,
            checkpointed: seen.checkpointed,
            checkpointing: seen.is_checkpointing,
            stored_bytes: seen.stored_bytes,
            audited: seen.checked,
            quorum: seen.has_quorum,
            ready: seen.ready,
            troubles: troubles(&members)
                .into_iter()
                .chain(seen.is_disputed.then_some(dispute))
                .chain(space_trouble)
                .chain(loss)
                .chain(halted)
                .chain(rejoining)
                .chain(unrepaired)
                .chain(lies)
                .collect(),
            leader_changes: seen.leader_changes,
            delivered: seen.delivered,
            members,
            ..Self::default()
        }
    }
}

fn troubles(members: &[MemberStatus]) -> Vec<String> {
    let reachable = || members.iter().filter(|member| member.reachable);
    let furthest = reachable().map(|member| member.applied).max().unwrap_or(0);
    let slow =
        |quickest: Option<u64>| quickest.unwrap_or(0).saturating_mul(4).saturating_add(SLOW_US);
    let slow_sync = slow(reachable().map(|member| member.sync_us).min());
    let slow_link = slow(reachable().flat_map(|it| it.links.values().copied()).min());
    let mut troubles = Vec::new();
    for (at, member @ MemberStatus { name, .. }) in members.iter().enumerate() {
        if !member.reachable {
            troubles.push(format!("{name} is unreachable"));
            continue;
        }
        if member.disk_full {
            troubles.push(format!("{name}'s disk is full"));
        } else if member.sync_us > slow_sync {
            troubles.push(format!("{name}'s disk takes {} ms to sync", member.sync_us / 1000));
        }
        if member.repairing {
            troubles.push(format!(
                "{name} applies nothing until it has repaired its store from a peer's"
            ));
        } else if member.damaged {
            troubles.push(format!(
                "{name}'s store has damaged blocks, which it fetches from its peers"
            ));
        }
        if member.clock_skew_us.unsigned_abs() >= SKEW_MAX_US {
            let side = if member.clock_skew_us > 0 { "ahead" } else { "behind" };
            let seconds = (member.clock_skew_us as f64 / 1e6).abs();
            troubles.push(format!("{name}'s clock is {seconds:.0} s {side}"));
        }
        if member.lagging && member.applied < furthest {
            troubles.push(format!("{name} lags by {} decisions", furthest - member.applied));
        }
        for other in members[at + 1..].iter().filter(|other| other.reachable) {
            let link = format!("the link between {name} and {}", other.name);
            match member.links.get(&other.name).max(other.links.get(name)) {
                None => troubles.push(format!("{link} is down")),
                Some(&us) if us > slow_link => {
                    troubles.push(format!("{link} takes {} ms", us / 1000))
                }
                Some(_) => {}
            }
        }
    }
    troubles
}

#[cfg(test)]
mod tests {
    use super::*;

    fn troubles_after(harm: impl FnOnce(&mut [MemberStatus; 3])) -> Vec<String> {
        let mut members = ["a", "b", "c"].map(|name| MemberStatus {
            name: name.into(),
            reachable: true,
            applied: 900,
            sync_us: 300,
            links: ["a", "b", "c"].map(|other| (other.into(), 200)).into(),
            ..MemberStatus::default()
        });
        harm(&mut members);
        troubles(&members)
    }

    #[test]
    fn each_trouble_is_named() {
        assert_eq!(
            troubles_after(|[_, b, _]| b.sync_us = 4_000_000),
            ["b's disk takes 4000 ms to sync"]
        );
        assert_eq!(
            troubles_after(|[a, ..]| (a.disk_full, a.sync_us) = (true, 4_000_000)),
            ["a's disk is full"]
        );
        assert_eq!(
            troubles_after(|[.., c]| (c.lagging, c.applied) = (true, 100)),
            ["c lags by 800 decisions"]
        );
        assert_eq!(
            troubles_after(|[.., c]| (c.reachable, c.disk_full) = (false, true)),
            ["c is unreachable"]
        );
        assert_eq!(
            troubles_after(|[a, b, _]| (a.clock_skew_us, b.clock_skew_us) = (900_000, -59_990_000)),
            ["b's clock is 60 s behind"]
        );
        let slow = troubles_after(|[.., c]| _ = c.links.insert("a".into(), 500_000));
        assert_eq!(slow, ["the link between a and c takes 500 ms"]);
        let cut = troubles_after(|[_, b, c]| _ = (b.links.remove("c"), c.links.remove("b")));
        assert_eq!(cut, ["the link between b and c is down"]);
    }

    /// Scripts read it, and so do the commands of other releases.
    #[test]
    fn no_field_of_the_first_release_is_lost_and_none_is_needed() {
        let pinned: serde_json::Value =
            serde_json::from_str(include_str!("status-1.json")).unwrap();
        let status: Status = serde_json::from_value(pinned.clone()).unwrap();
        let mut written = serde_json::to_value(status).unwrap();
        for (pointer, object) in [("/members/0", &pinned["members"][0]), ("", &pinned)] {
            let fields = written.pointer_mut(pointer).unwrap().as_object_mut().unwrap();
            fields.retain(|name, _| object.get(name).is_some());
        }
        assert_eq!(written, pinned);
        assert!(serde_json::from_str::<Status>(r#"{"members": [{}], "later": 1}"#).is_ok());
    }

    #[test]
    fn a_disk_is_slow_only_beside_the_others() {
        assert_eq!(
            troubles_after(|all| all.iter_mut().for_each(|it| it.sync_us = 300_000)),
            [""; 0]
        );
    }
}
