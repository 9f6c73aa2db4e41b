//! Runs each order.

use hedgerow::{Context, LogTime};
use prost::Message;

use super::auth::Access;
use super::history::Version;
use super::{Keyspace, transactions};
use crate::order::{Op, Order, Outcome, reply};
use crate::proto::{
    Done, ImportRequest, LeaseRequest, LoginResponse, Member, Named, RevisionRequest, WatchCreate,
};
use crate::span::Span;
use crate::{Error, Revision};

/// Clients hold revisions in doubles, and they must never overflow.
const IMPORTED_REVISION_MAX: Revision = 1 << 53;

/// Beyond this, nearly all are of members that have gone. The others announce again as they start.
const ANNOUNCED_MAX: usize = 1024;

impl Keyspace {
    fn done(&self) -> Outcome {
        reply(&Done { header: self.header() })
    }

    pub(super) fn answer(
        &self,
        Order { op, caller, .. }: &Order,
        bytes: &[u8],
        now: LogTime,
    ) -> Outcome {
        let auth = &self.register.auth;
        let rights = || auth.rights(caller, now);
        match op {
            Op::Range | Op::Txn => self.read_keys(&transactions::decode(*op, bytes)?, &rights()?),
            Op::LeaseTimeToLive => self.time_to_live(Message::decode(bytes)?, &rights()?, now),
            Op::LeaseLeases => rights().and_then(|_| self.list_leases()),
            Op::AuthStatus | Op::UserGet | Op::UserList | Op::RoleGet | Op::RoleList => {
                auth.show((*op, bytes), &rights()?, self.header())
            }
            Op::Ping => self.done(),
            Op::MayRead => {
                let WatchCreate { key, range_end, .. } = Message::decode(bytes)?;
                rights()?.check(Access::Read, Span(&key, &range_end)).and_then(|()| self.done())
            }
            Op::MayCopy if self.neighbour.has_users && !auth.is_enabled => {
                Err(Error::SNAPSHOT_UNGUARDED)
            }
            Op::MayCopy | Op::MayAdminister => rights()?.check_all().and_then(|()| self.done()),
            Op::Page => reply(&self.history.page(Message::decode(bytes)?)),
            Op::PasswordHash => {
                let token = auth.password_hash(&Named::decode(bytes)?.name)?.into();
                reply(&LoginResponse { header: self.header(), token })
            }
            _ => Err(Error::malformed("a query cannot write")),
        }
    }

    pub(super) fn obey(&mut self, order: &Order, bytes: &[u8], context: &mut Context) -> Outcome {
        let (Order { op, caller, cluster }, now) = (order, context.now());
        if self.register.cluster.replace(*cluster).is_some_and(|old| old != *cluster) {
            // No cluster makes a revision each microsecond, so this is above all of the old one's.
            self.history.jump(now.as_micros() as Revision);
            self.register.urls.clear();
        }
        match op {
            Op::Put | Op::DeleteRange | Op::Txn => {
                return self.change_keys((*op, bytes), caller, context.wants_reply());
            }
            _ if op.only_reads() => return self.answer(order, bytes, now),
            Op::LogIn => self.register.auth.log_in(Message::decode(bytes)?, now)?,
            Op::Announce => self.announce(Message::decode(bytes)?),
            Op::Compact => {
                self.rights(caller)?;
                self.history.compact(RevisionRequest::decode(bytes)?.revision, now)?;
            }
            Op::LeaseGrant => {
                self.rights(caller)?;
                return self.grant(Message::decode(bytes)?, context);
            }
            // A stream of these outlasts its token, so the id is all that it takes.
            Op::LeaseKeepAlive if self.register.auth.is_enabled || !caller.is_stranger => {
                return self.keep_alive(LeaseRequest::decode(bytes)?.id, now);
            }
            Op::LeaseKeepAlive => return Err(Error::NOT_LOCAL),
            Op::LeaseRevoke => {
                let id = LeaseRequest::decode(bytes)?.id;
                self.permit_lease(&self.rights(caller)?, Access::Write, id)?;
                self.leases.get(id).ok_or(Error::NO_LEASE)?;
                self.revoke(id);
            }
            Op::Import => {
                self.rights(caller)?.check_all()?;
                self.import(Message::decode(bytes)?)?;
            }
            _ => {
                self.rights(caller)?.check_all()?;
                self.register.auth.change(*op, bytes)?;
            }
        }
        self.done()
    }

    fn announce(&mut self, Member { id, client_ur_ls: urls, .. }: Member) {
        if self.register.urls.len() >= ANNOUNCED_MAX {
            self.register.urls.clear();
        }
        self.register.urls.insert(id, urls);
        self.update_urls();
    }

    /// The keys keep their revisions and versions. No watcher may see that, so all is compacted.
    fn import(&mut self, ImportRequest { revision, kvs }: ImportRequest) -> Result<(), Error> {
        if self.is_over_quota() {
            return Err(Error::NO_SPACE);
        }
        let is_sound = kvs.is_sorted_by(|a, b| a.key < b.key)
            && revision <= IMPORTED_REVISION_MAX
            && kvs
                .iter()
                .all(|it| !it.key.is_empty() && it.version > 0 && it.mod_revision <= revision);
        if !is_sound {
            return Err(Error::malformed("these keys are not of a range at that revision"));
        }
        for kv in &kvs {
            // A key whose lease has ended meanwhile would have gone with it.
            if kv.lease != 0 && self.leases.get(kv.lease).is_none() {
                continue;
            }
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
        self.history.jump(revision + 1);
        Ok(())
    }
}
