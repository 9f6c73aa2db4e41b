//! Taking keys, leases and users as they were in another cluster, once or by following it.

use hedgerow_machine::Context;

use super::Keyspace;
use super::history::{CREATION_OF_LOST, Version};
use super::leasing::TTL_MAX;
use crate::command::{Outcome, reply};
use crate::proto::follow_request::Action;
use crate::proto::{
    FollowRequest, FollowResponse, Follower, ImportRequest, ImportedLease, KeyValue,
};
use crate::{Error, Revision, migration};

/// Clients hold revisions in doubles, and they must never overflow.
const IMPORTED_REVISION_MAX: Revision = 1 << 53;

impl Keyspace {
    /// A run that begins goes on from where the one before had come.
    pub(super) fn follow(&mut self, request: FollowRequest) -> Outcome {
        let (earlier, run) = (self.follower, request.run);
        self.follower = match request.action() {
            Action::Show => earlier,
            Action::Begin => Some(Follower { run, sequence: 0, ..earlier.unwrap_or_default() }),
            Action::End if run != 0 && earlier.is_some_and(|it| it.run != run) => {
                return Err(Error::SUPERSEDED);
            }
            Action::End => None,
        };
        reply(&FollowResponse { header: self.header(), follower: earlier })
    }

    fn check_follower(&self, next: Option<Follower>) -> Result<(), Error> {
        match (self.follower, next) {
            (None, None) => Ok(()),
            (Some(_), None) => Err(Error::FOLLOWING),
            (Some(last), Some(next)) if last.run == next.run && last.sequence < next.sequence => {
                Ok(())
            }
            (_, Some(_)) => Err(Error::SUPERSEDED),
        }
    }

    /// The keys keep their revisions and versions. No watcher may see that, so all is compacted.
    pub(super) fn import(
        &mut self,
        request: ImportRequest,
        context: &Context,
    ) -> Result<(), Error> {
        let ImportRequest { revision, mut kvs, leases, deleted, follower, accounts } = request;
        let is_current = migration::imports_leases(context.version());
        if self.lacks_space() && !(is_current && kvs.is_empty() && !deleted.is_empty()) {
            return Err(Error::NO_SPACE);
        }
        let is_sound = kvs.is_sorted_by(|a, b| a.key < b.key)
            && revision <= IMPORTED_REVISION_MAX
            && kvs.iter().all(|it| {
                !it.key.is_empty()
                    && it.version > 0
                    && it.create_revision != CREATION_OF_LOST
                    && it.mod_revision <= revision
            });
        if !is_sound {
            return Err(Error::malformed("these keys are not of a range at that revision"));
        }
        let has_its_lease = |kv: &KeyValue| kv.lease == 0 || self.leases.get(kv.lease).is_some();
        if is_current {
            self.check_follower(follower)?;
            let is_sound = |it: &ImportedLease| {
                it.id != 0 && it.ttl <= TTL_MAX && (0..=it.ttl).contains(&it.seconds_left)
            };
            if !kvs.iter().all(has_its_lease) {
                return Err(Error::NO_LEASE);
            } else if !leases.iter().all(is_sound) {
                return Err(Error::malformed(
                    "a lease needs an id, and no more time left than its TTL",
                ));
            }
            if let Some(accounts) = accounts {
                self.metadata.auth.import(accounts)?;
                self.pending.has_auth_changed = true;
            }
            self.follower = follower;
            for key in &deleted {
                let lease = self.history.latest(key).map(|old| old.lease);
                lease.into_iter().for_each(|lease| self.remove(key, lease));
            }
            kvs.iter().for_each(|kv| self.import_key(kv));
            self.history.commit();
            leases.iter().for_each(|lease| self.import_lease(lease, context));
        } else {
            kvs.retain(has_its_lease);
            kvs.iter().for_each(|kv| self.import_key(kv));
        }
        self.history.jump(revision + 1);
        Ok(())
    }

    fn import_key(&mut self, kv: &KeyValue) {
        let (id, old) = (self.history.next_id(), self.history.latest(&kv.key));
        let existed = old.is_some();
        self.leases.move_key(&kv.key, old.map_or(0, |old| old.lease), kv.lease);
        let new = Version {
            key: &kv.key,
            value: &kv.value,
            number: kv.version,
            created: kv.create_revision,
            modified: kv.mod_revision,
            lease: kv.lease,
            previous: None,
        };
        self.history.write(id, new, existed);
    }

    fn import_lease(
        &mut self,
        &ImportedLease { id, ttl, seconds_left }: &ImportedLease,
        context: &Context,
    ) {
        if seconds_left == 0 {
            self.revoke(id, context.version());
        } else {
            self.leases.start(id, seconds_left, self.lease_time(context.now()));
            self.leases.set_ttl(id, ttl);
        }
    }
}
