//! The calls about the cluster: members, health, hashes and snapshots.

use std::time::Duration;

use bytes::Bytes;
use hedgerow::{MemberStatus, Status};
use hedgerow_etcd::proto::alarm_request::Action;
use hedgerow_etcd::proto::{
    Alarm, AlarmRequest, AlarmResponse, HashResponse, Health, Member, MemberList, RangeRequest,
    RangeResponse, RevisionRequest, SnapshotResponse, StatusResponse, alarm, health,
};
use hedgerow_etcd::{Code, Error, Op, header};
use prost::Message;
use sha2::{Digest, Sha256};
use tokio::time::sleep;

use super::caller::Caller;
use super::responses::Replies;
use super::{Server, TERM};

/// The version of etcd whose API this is. Kubernetes asks for progress only of a recent one.
pub(super) const VERSION: &str = "3.6.0";

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// A member that has had no quorum at this many polls in a row says that there is no leader.
const POLLS_WITHOUT_QUORUM: u32 = 3;

const HASHED_KEYS_PER_PAGE: i64 = 256;

const BLOB_BYTES: usize = 256 << 10;

/// `etcdctl` takes a snapshot only as whole sectors and then their SHA-256.
const SECTOR_BYTES: usize = 512;

/// From an id in hexadecimal.
pub(super) fn member_id(hex: &str) -> u64 {
    u128::from_str_radix(hex, 16).unwrap_or_default() as u64
}

impl Server {
    pub(super) async fn announce(&self, url: String) {
        let me = Member { id: self.me, client_ur_ls: vec![url], ..Default::default() };
        while self.revision(Op::Announce, &Caller::default(), &me).await.is_err() {
            sleep(POLL_INTERVAL).await;
        }
    }

    pub(super) async fn follow_quorum(&self) {
        let mut misses = 0u32;
        while let Some(status) = self.node.status().await {
            misses = if status.quorum { 0 } else { misses.saturating_add(1) };
            let has_quorum = misses < POLLS_WITHOUT_QUORUM;
            self.has_quorum.send_if_modified(|it| std::mem::replace(it, has_quorum) != has_quorum);
            sleep(POLL_INTERVAL).await;
        }
    }

    pub(super) async fn is_healthy(&self) -> bool {
        let has_quorum = *self.has_quorum.borrow();
        has_quorum && self.revision(Op::Ping, &Caller::default(), &()).await.is_ok()
    }

    pub(super) async fn health(&self) -> Health {
        let status = if self.is_healthy().await {
            health::Status::Serving
        } else {
            health::Status::NotServing
        };
        Health { status: status.into() }
    }

    pub(super) async fn watch_health(&self, replies: &Replies) -> Result<(), Error> {
        let mut has_quorum = self.has_quorum.subscribe();
        loop {
            let is_serving = *has_quorum.borrow_and_update();
            let status =
                if is_serving { health::Status::Serving } else { health::Status::NotServing };
            replies.send(Health { status: status.into() }.encode_to_vec()).await?;
            has_quorum.changed().await.map_err(|_| Error::STOPPED)?;
        }
    }

    async fn view(&self, caller: &Caller) -> Result<Status, Error> {
        self.check_login(caller).await?;
        self.node.status().await.ok_or(Error::STOPPED)
    }

    /// This member's own view, so it needs no quorum.
    pub(super) async fn members(&self, caller: &Caller) -> Result<MemberList, Error> {
        let (status, gauges) = (self.view(caller).await?, self.view.gauges.borrow().clone());
        let member = |MemberStatus { name, id, address, voter, .. }| Member {
            id: member_id(&id),
            name,
            peer_ur_ls: vec![format!("https://{address}")],
            client_ur_ls: gauges.urls.get(&member_id(&id)).cloned().unwrap_or_default(),
            is_learner: !voter,
        };
        Ok(MemberList { header: None, members: status.members.into_iter().map(member).collect() })
    }

    pub(super) async fn status(&self, caller: &Caller) -> Result<StatusResponse, Error> {
        let (status, gauges) = (self.view(caller).await?, self.view.gauges.borrow().clone());
        // Tools take a cluster without a leader for broken, and Rabia never has one.
        let leads = |it: &&MemberStatus| {
            status.leader.as_ref().map_or(it.voter && it.reachable, |name| *name == it.name)
        };
        let leader = status.members.iter().find(leads).filter(|_| status.quorum);
        let errors = [(!status.quorum, Error::NO_LEADER), (gauges.is_over_quota, Error::NO_SPACE)];
        Ok(StatusResponse {
            header: header(gauges.progress.revision),
            version: VERSION.into(),
            db_size: status.stored_bytes.max(gauges.used_bytes) as i64,
            db_size_in_use: gauges.used_bytes as i64,
            leader: leader.map_or(0, |it| member_id(&it.id)),
            raft_index: status.applied,
            raft_applied_index: status.applied,
            raft_term: TERM,
            errors: errors.iter().filter(|it| it.0).map(|it| it.1.to_string()).collect(),
            is_learner: status.members.iter().any(|it| it.name == status.name && !it.voter),
        })
    }

    pub(super) async fn alarms(
        &self,
        caller: &Caller,
        request: AlarmRequest,
    ) -> Result<AlarmResponse, Error> {
        let check = if request.action() == Action::Get { Op::MayEnter } else { Op::MayAdminister };
        let header = header(self.revision(check, caller, &()).await?);
        if request.action() == Action::Activate {
            return Err(Error::new(Code::UNIMPLEMENTED, "the alarm follows `hedgerow quota`"));
        }
        let is_raised = request.action() == Action::Get && self.view.gauges.borrow().is_over_quota;
        let alarm = Alarm { member_id: self.me, alarm: alarm::Kind::Nospace.into() };
        Ok(AlarmResponse { header, alarms: is_raised.then_some(alarm).into_iter().collect() })
    }

    /// Of the keys at one revision, as this member has them. It reads pages, so writes go on.
    pub(super) async fn hash(
        &self,
        caller: &Caller,
        RevisionRequest { revision }: RevisionRequest,
    ) -> Result<HashResponse, Error> {
        let latest = self.revision(Op::MayAdminister, caller, &()).await?;
        let (all, revision) =
            (Bytes::from_static(&[0]), if revision > 0 { revision } else { latest });
        let mut page = RangeRequest {
            key: all.clone(),
            range_end: all,
            limit: HASHED_KEYS_PER_PAGE,
            revision,
            ..Default::default()
        };
        let mut hasher = blake3::Hasher::new();
        loop {
            let RangeResponse { kvs, more, .. } = self.ask(Op::Range, caller, &page).await?;
            kvs.iter().for_each(|kv| _ = hasher.update(&kv.encode_length_delimited_to_vec()));
            let Some(last) = kvs.last().filter(|_| more) else { break };
            page.key = [&last.key[..], &[0]].concat().into();
        }
        let hash = u32::from_le_bytes(
            *hasher.finalize().as_bytes().first_chunk().expect("a hash is longer"),
        );
        let compact_revision = self.view.gauges.borrow().progress.compacted;
        Ok(HashResponse { header: header(latest), hash, compact_revision, hash_revision: revision })
    }

    /// A backup of the etcd keyspace alone, for `hedgerow restore`.
    pub(super) async fn snapshot(&self, caller: &Caller, replies: &Replies) -> Result<(), Error> {
        let mut recheck = self.recheck();
        let header = header(self.revision(Op::MayCopy, caller, &()).await?);
        if self.view.gauges.borrow().is_redis_in_use {
            tracing::warn!(
                "an etcd snapshot leaves out Redis's keys and users; `hedgerow backup` saves all"
            );
        }
        let mut send = async |blob: &[u8], remaining_bytes| {
            recheck.run(async { self.command(Op::MayCopy, caller, &[]).await.map(drop) }).await?;
            let response =
                SnapshotResponse { header, remaining_bytes, blob: Bytes::copy_from_slice(blob) };
            // A backup keeps the store from reusing space.
            let sent = tokio::time::timeout(
                Duration::from_secs(60),
                replies.send(response.encode_to_vec()),
            )
            .await;
            sent.unwrap_or(Err(Error::TIMED_OUT))
        };
        let (mut backup, mut digest, mut length) =
            (self.node.backup_of(hedgerow_database::ETCD_PART), Sha256::new(), 0);
        while let Some(part) =
            backup.next().await.map_err(|it| Error::new(Code::UNAVAILABLE, it))?
        {
            digest.update(&part);
            length += part.len();
            for blob in part.chunks(BLOB_BYTES) {
                send(blob, SECTOR_BYTES as u64).await?;
            }
        }
        let padding = vec![0; length.next_multiple_of(SECTOR_BYTES) - length];
        send(&[&padding[..], &digest.chain_update(&padding).finalize()].concat(), 0).await
    }
}
