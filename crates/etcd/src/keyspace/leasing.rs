//! The calls on leases.

use bytes::Bytes;
use hedgerow_machine::{Context, LogTime, Response, Version};

use super::auth::{Access, Grants, Rights};
use super::deletions::DeletedKeys;
use super::lease_clock::{LeaseClock, Wait};
use super::reading::Budget;
use super::{Keyspace, REQUESTS};
use crate::command::{Outcome, reply};
use crate::proto::{GrantRequest, LeaseList, LeaseRequest, LeaseResponse};
use crate::span::Span;
use crate::{Error, migration};

/// In seconds, as in etcd with its default timeouts.
const TTL_MIN: i64 = 2;
pub(super) const TTL_MAX: i64 = 9_000_000_000;

/// After this many leases and keys, the other leases that are due wait for the next batch.
const EXPIRED_MAX: usize = 4096;

/// A user who may write no key gets a lease only while all leases take less than this.
const READER_LEASE_BYTES_MAX: i64 = 16 << 20;

impl Keyspace {
    /// Readers need leases for the sessions with which they observe elections. Their leases must
    /// leave at least half of the quota's free space to writers.
    pub(super) fn check_room_for_readers(&self) -> Result<(), Error> {
        let free = self.room.map_or(i64::MAX, |room| room - self.used_bytes() as i64);
        let has_room = (self.leases.used_bytes() as i64) < free.min(READER_LEASE_BYTES_MAX);
        if has_room { Ok(()) } else { Err(Error::READER_LEASES) }
    }

    /// `None` if no outage could matter: there is no lease, or version 1 counts all time.
    fn wait(&self) -> Option<Wait> {
        let (first_end, _) =
            self.leases.first().filter(|_| self.environment.version >= Version::V2)?;
        Some(Wait { since: self.metadata.clock, first_end })
    }

    /// The lease clock as a batch at `now` would leave it. It stands still while the source of an import ends leases.
    pub(super) fn lease_clock_at(&self, now: LogTime) -> LeaseClock {
        if self.follower.is_some() {
            return self.lease_clock.stopped_for(now.since(self.metadata.clock));
        }
        self.wait().map_or(self.lease_clock, |wait| self.lease_clock.reach(wait, now))
    }

    pub(super) fn lease_time(&self, now: LogTime) -> LogTime {
        self.lease_clock_at(now).read(now)
    }

    /// The log time at which the leases need a batch.
    pub(super) fn lease_deadline(&self) -> Option<LogTime> {
        self.wait()
            .filter(|_| self.follower.is_none())
            .map(|wait| self.lease_clock.next_batch(wait))
    }

    pub(super) fn permit_lease(
        &self,
        rights: &Rights<'_>,
        access: Access,
        id: i64,
    ) -> Result<(), Error> {
        if id == 0 { Ok(()) } else { self.permit_keys_of(id, &rights.to_grants(access)) }
    }

    /// It looks at one key for each permission, so a lease with very many takes no longer.
    fn permit_keys_of(&self, id: i64, grants: &Grants) -> Result<(), Error> {
        let mut unchecked = (!grants.are_all()).then(Vec::new);
        while let Some(first) = unchecked
            && let Some(key) = self.leases.keys_within(id, Span(&first, &[0])).next()
            // A damaged block can lead back to an earlier key.
            && key >= &first[..]
        {
            unchecked = grants.covering(key).ok_or(Error::DENIED)?.beyond();
        }
        Ok(())
    }

    fn lease_response(&self, id: i64, ttl: i64) -> LeaseResponse {
        LeaseResponse { header: self.header(), id, ttl, ..LeaseResponse::default() }
    }

    pub(super) fn grant(
        &mut self,
        GrantRequest { ttl, mut id }: GrantRequest,
        context: &mut Context,
    ) -> Outcome {
        if self.lacks_space() {
            return Err(Error::NO_SPACE);
        } else if ttl > TTL_MAX {
            return Err(Error::TTL_TOO_LARGE);
        } else if self.leases.get(id).is_some() {
            return Err(Error::LEASE_EXISTS);
        } else if self.deletions.has_lease(id) {
            return Err(Error::BEING_DELETED);
        }
        while id == 0 || self.leases.get(id).is_some() || self.deletions.has_lease(id) {
            id = (context.random() >> 1) as i64;
        }
        self.leases.start(id, ttl.max(TTL_MIN), self.lease_time(context.now()));
        reply(&self.lease_response(id, ttl.max(TTL_MIN)))
    }

    pub(super) fn keep_alive(&mut self, id: i64, now: LogTime) -> Outcome {
        let (ttl, now) = (self.leases.get(id).map(|lease| lease.ttl), self.lease_time(now));
        ttl.into_iter().for_each(|ttl| self.leases.start(id, ttl, now));
        reply(&self.lease_response(id, ttl.unwrap_or(0)))
    }

    /// Deletes its keys in one revision. Returns how many of them have had their events.
    pub(super) fn revoke(&mut self, id: i64, version: Version) -> usize {
        let is_large = migration::has_allowance(version)
            && self.leases.count_keys(id, Span::ALL) > self.history.meter.deletions_max();
        let mut keys = Vec::new();
        if is_large {
            self.begin_deletion([DeletedKeys::Lease(id)]);
        } else {
            keys.extend(self.leases.keys(id).map(Vec::from));
            keys.iter().for_each(|key| self.remove(key, id));
        }
        self.leases.set(id, None);
        self.history.commit();
        keys.len()
    }

    pub(super) fn expire(&mut self, now: LogTime) {
        let (mut work, now) = (0, self.lease_time(now));
        while let Some((_, id)) = self.leases.first().filter(|it| it.0 <= now && work < EXPIRED_MAX)
        {
            work += 1 + self.revoke(id, self.environment.version);
        }
    }

    pub(super) fn time_to_live(
        &self,
        request: LeaseRequest,
        rights: &Rights<'_>,
        now: LogTime,
    ) -> Result<Response, Error> {
        let LeaseRequest { id, keys: shows_keys } = request;
        let Some(lease) = self.leases.get(id) else {
            return reply(&self.lease_response(id, -1)).map(Response::Ready);
        };
        let response = self.lease_response(id, lease.seconds_left(self.lease_time(now)));
        let response = LeaseResponse { granted_ttl: lease.ttl, ..response };
        if !shows_keys {
            return reply(&response).map(Response::Ready);
        }
        self.check_lease_not_being_deleted(id)?;
        self.permit_lease(rights, Access::Read, id)?;
        self.read(REQUESTS, move |keyspace| {
            let budget = Budget::default();
            let copy = |key: &[u8]| {
                budget
                    .gather(size_of::<Bytes>() + 2 * key.len())
                    .map(|()| Bytes::copy_from_slice(key))
            };
            let keys = keyspace.leases.keys(id).take_while(|key| keyspace.affords_read(key.len()));
            reply(&LeaseResponse {
                keys: keys.map(copy).collect::<Result<_, _>>()?,
                ..response.clone()
            })
        })
    }

    /// As in etcd, it takes the right to read every key that has a lease.
    pub(super) fn list_leases(&self, rights: &Rights<'_>) -> Result<Response, Error> {
        let grants = rights.to_grants(Access::Read);
        self.read(REQUESTS, move |keyspace| {
            let budget = Budget::default();
            let show = |id| {
                keyspace.permit_keys_of(id, &grants)?;
                budget
                    .gather(2 * size_of::<LeaseRequest>())
                    .map(|()| LeaseRequest { id, keys: false })
            };
            let ids = keyspace.leases.ids().take_while(|_| keyspace.affords_read(0));
            reply(&LeaseList {
                header: keyspace.header(),
                leases: ids.map(show).collect::<Result<_, _>>()?,
            })
        })
    }

    /// Counts a read of the leases as one of the history.
    fn affords_read(&self, bytes: usize) -> bool {
        self.history.meter.count_read(bytes);
        !self.history.meter.is_spent()
    }
}
