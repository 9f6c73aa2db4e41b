//! The calls of operators about one member: its status, alarms, space, hashes and snapshots.

use bytes::Bytes;
use hedgerow::drop_in;
use hedgerow_etcd::proto::alarm_request::Action;
use hedgerow_etcd::proto::{
    Accounts, Alarm, AlarmRequest, AlarmResponse, Done, DowngradeInfo, HashResponse, RangeRequest,
    RangeResponse, RevisionRequest, SnapshotResponse, StatusResponse, alarm,
};
use hedgerow_etcd::{Code, Error, Op, header};
use hedgerow_net::is_bcrypt_hash;
use prost::Message;
use tokio::time::timeout;

use super::caller::Caller;
use super::members::leader_of;
use super::responses::Replies;
use super::{Server, TERM, VERSION};
use crate::exports::STALL_MAX;

const HASHED_KEYS_PER_PAGE: i64 = 256;

impl Server {
    pub(super) async fn status(&self, caller: &Caller) -> Result<StatusResponse, Error> {
        self.check_login(caller).await?;
        let status = self.node.status().await.ok_or(Error::STOPPED)?;
        let (sizes, revision) =
            (self.view.sizes(&status), self.view.gauges.borrow().progress.revision);
        let show =
            |it: Alarm| format!("memberID:{} alarm:{}", it.member_id, it.alarm().as_str_name());
        let no_leader = (!status.quorum).then(|| Error::NO_LEADER.to_string());
        Ok(StatusResponse {
            header: header(revision),
            version: VERSION.into(),
            storage_version: VERSION.into(),
            db_size: sizes.total_bytes as i64,
            db_size_in_use: sizes.used_bytes as i64,
            db_size_quota: sizes.quota_bytes.unwrap_or(0) as i64,
            leader: leader_of(&status).map_or(0, |it| it.number()),
            raft_index: status.delivered,
            raft_applied_index: status.applied,
            raft_term: TERM,
            errors: no_leader
                .into_iter()
                .chain(self.raised_alarms().into_iter().map(show))
                .collect(),
            is_learner: status.own().is_some_and(|it| !it.voter),
            downgrade_info: Some(DowngradeInfo::default()),
        })
    }

    /// Those that were raised by hand, and `NOSPACE` for as long as the quota or full disks refuse writes.
    pub(super) fn raised_alarms(&self) -> Vec<Alarm> {
        let gauges = self.view.gauges.borrow();
        let no_space = Alarm { member_id: self.me, alarm: alarm::Kind::Nospace.into() };
        let is_new = gauges.is_over_quota && !gauges.alarms.contains(&no_space);
        gauges.alarms.iter().copied().chain(is_new.then_some(no_space)).collect()
    }

    pub(super) async fn alarms(
        &self,
        caller: &Caller,
        request: AlarmRequest,
    ) -> Result<AlarmResponse, Error> {
        if request.action() != Action::Get {
            return self.ask(Op::SetAlarm, caller, &request).await;
        }
        let header = header(self.revision(Op::MayEnter, caller, &()).await?);
        let mut alarms = self.raised_alarms();
        alarms.retain(|it| [alarm::Kind::None, it.alarm()].contains(&request.alarm()));
        Ok(AlarmResponse { header, alarms })
    }

    /// Hurries what the member would do by itself, and waits for it. The member serves meanwhile.
    pub(super) async fn defragment(&self, caller: &Caller) -> Result<Done, Error> {
        let header = header(self.revision(Op::MayAdminister, caller, &()).await?);
        let compacted = self.view.gauges.borrow().progress.compacted;
        self.until_swept(compacted).await;
        drop_in::shrink(&self.node).await?;
        Ok(Done { header })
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

    /// The etcd keyspace alone, in etcd's own format.
    pub(super) async fn snapshot(&self, caller: &Caller, replies: &Replies) -> Result<(), Error> {
        let (mut recheck, claim) = (self.recheck(), self.view.datasets.claim(rand::random()));
        let header = header(self.revision(Op::Copy, caller, &claim.ticket).await?);
        let dataset = claim.take().ok_or(Error::STOPPED)?;
        let turn =
            self.view.exports.take_turn().map_err(|why| Error::new(Code::UNAVAILABLE, why))?;
        if self.view.gauges.borrow().is_redis_in_use {
            tracing::warn!(
                "an etcd snapshot leaves out Redis's keys and users; `hedgerow backup` saves all"
            );
        }
        for user in passwords_unfit_for_etcd(dataset.accounts()) {
            tracing::warn!(
                user,
                "etcd could not check this password in a snapshot, though Hedgerow can; set it again"
            );
        }
        let mut parts = turn.start(move |output| dataset.write(output));
        let mut next =
            async || parts.recv().await.transpose().map_err(|it| Error::new(Code::UNAVAILABLE, it));
        let mut ahead = next().await?;
        while let Some(blob) = ahead {
            ahead = next().await?;
            recheck.run(async { self.command(Op::MayCopy, caller, &[]).await.map(drop) }).await?;
            // Clients ask only whether this is zero.
            let remaining_bytes = ahead.as_ref().map_or(0, |it| it.len() as u64);
            let response = SnapshotResponse { header, remaining_bytes, blob };
            timeout(STALL_MAX, replies.send(response.encode_to_vec()))
                .await
                .unwrap_or(Err(Error::TIMED_OUT))?;
        }
        Ok(())
    }
}

/// The users whose hashes are not bcrypt's: those from version 1, and those of very long passwords.
pub fn passwords_unfit_for_etcd(accounts: &Accounts) -> impl Iterator<Item = &str> {
    let unfit =
        accounts.users.iter().filter(|it| !it.password.is_empty() && !is_bcrypt_hash(&it.password));
    unfit.map(|user| &user.name[..])
}
