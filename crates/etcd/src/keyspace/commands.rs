//! Runs each command.

use hedgerow_machine::{Context, LogTime, Response};
use prost::Message;

use super::auth::Access;
use super::{Keyspace, PAGES, restoring, transactions};
use crate::command::{Command, Op, Outcome, reply};
use crate::proto::{
    Admission, DeleteRequest, Done, LeaseRequest, LoginResponse, Member, Named, PageRequest,
    RequestOp, RevisionRequest, WatchCreate, alarm,
};
use crate::span::Span;
use crate::{Error, migration};

/// Beyond this, nearly all are of members that have gone. The others announce again as they start.
const ANNOUNCED_MAX: usize = 1024;

impl Keyspace {
    fn done(&self) -> Outcome {
        reply(&Done { header: self.header() })
    }

    /// Refuses a query while there is [`upkeep`](Self::upkeep) to do, which takes a command.
    pub(super) fn check_upkeep(&self, command: &Command, now: LogTime) -> Result<(), Error> {
        let tokens = &self.metadata.auth.tokens;
        if self.metadata.cluster.is_some_and(|known| known != command.cluster) {
            Err(Error::RESTORED)
        } else if command.op != Op::ReadWithoutUpkeep
            && command.caller.token_hash.is_some_and(|hash| tokens.is_due(&hash, now))
        {
            Err(Error::TOKEN_DUE)
        } else {
            Ok(())
        }
    }

    /// What every command does first: it completes a restore, and extends its caller's token.
    fn upkeep(&mut self, command: &Command, context: &Context) {
        let (now, version) = (context.now(), context.version());
        if self.metadata.cluster.replace(command.cluster).is_some_and(|old| old != command.cluster)
        {
            let revision = migration::restored_revision(version, now)
                .unwrap_or_else(|| restoring::first_revision(self.revision(), context.date()));
            self.history.jump(revision);
            self.metadata.urls.clear();
            self.follower = None;
            (self.alarms, self.pending.have_alarms_changed) = (Default::default(), true);
        }
        if let Some(hash) = command.caller.token_hash.filter(|_| migration::extends_tokens(version))
        {
            self.metadata.auth.tokens.extend(&hash, now);
        }
    }

    /// Answers any query. Those that can read many keys may go to a worker.
    pub(super) fn answer(
        &self,
        command: &Command,
        bytes: &[u8],
        now: LogTime,
    ) -> Result<Response, Error> {
        let rights = || self.metadata.auth.rights(&command.caller, now);
        match command.op {
            op @ (Op::Range | Op::Txn) => {
                self.read_keys(transactions::decode(op, bytes)?, &rights()?)
            }
            Op::ReadWithoutUpkeep => {
                self.read_keys(RequestOp::decode(bytes)?.request.ok_or(Error::NO_KEY)?, &rights()?)
            }
            Op::Survey => self.survey(Message::decode(bytes)?, &rights()?),
            Op::LeaseTimeToLive => self.time_to_live(Message::decode(bytes)?, &rights()?, now),
            Op::LeaseLeases => self.list_leases(&rights()?),
            Op::Page => {
                let request = PageRequest::decode(bytes)?;
                match self.deletions.first_unfinished(request.first) {
                    Some(unfinished) if unfinished == request.first => Err(Error::BEING_DELETED),
                    unfinished => {
                        self.read(PAGES, move |it| reply(&it.history.page(request, unfinished)))
                    }
                }
            }
            _ => self.answer_at_once(command, bytes, now).map(Response::Ready),
        }
    }

    fn answer_at_once(
        &self,
        Command { op, caller, .. }: &Command,
        bytes: &[u8],
        now: LogTime,
    ) -> Outcome {
        let auth = &self.metadata.auth;
        let rights = || auth.rights(caller, now);
        match op {
            // A client may ask this to learn whether it must log in.
            Op::AuthStatus
                if caller.token_hash.is_none() && (auth.is_enabled || !caller.is_stranger) =>
            {
                auth.status(self.header())
            }
            Op::AuthStatus => rights().and_then(|_| auth.status(self.header())),
            Op::UserGet | Op::UserList | Op::RoleGet | Op::RoleList => {
                auth.show((*op, bytes), &rights()?, self.header())
            }
            Op::Ping => self.done(),
            Op::MayRead => {
                let WatchCreate { key, range_end, .. } = Message::decode(bytes)?;
                let rights = rights()?;
                rights.check(Access::Read, Span(&key, &range_end))?;
                reply(&Admission { header: self.header(), is_reader: rights.is_reader() })
            }
            Op::MayWrite => {
                let span = DeleteRequest::decode(bytes)?;
                rights()?.check(Access::Write, span.span()).and_then(|()| self.done())
            }
            Op::MayEnter => rights().and_then(|_| self.done()),
            Op::MayCopy | Op::MayAdminister => rights()?.check_all().and_then(|()| self.done()),
            Op::Copy => {
                rights()?.check_all()?;
                self.hand_over_data(Message::decode(bytes)?).and_then(|()| self.done())
            }
            Op::PasswordHash => {
                let token = auth.password_hash(&Named::decode(bytes)?.name)?.into();
                reply(&LoginResponse { header: self.header(), token })
            }
            _ => Err(Error::malformed("a query cannot write")),
        }
    }

    pub(super) fn execute(
        &mut self,
        command: &Command,
        bytes: &[u8],
        context: &mut Context,
    ) -> Result<Response, Error> {
        self.upkeep(command, context);
        match command.op {
            Op::Put
            | Op::DeleteRange
            | Op::Txn
            | Op::SurveyedTxn
            | Op::Import
            | Op::Compact
            | Op::AutoCompact
            | Op::LeaseGrant
            | Op::LeaseRevoke
                if self.alarms.has(alarm::Kind::Corrupt) =>
            {
                Err(Error::CORRUPT)
            }
            Op::Put
            | Op::DeleteRange
            | Op::Txn
            | Op::SurveyedTxn
            | Op::Withdraw
            | Op::LeaseGrant
            | Op::LeaseRevoke
            | Op::LeaseKeepAlive
                if self.follower.is_some() =>
            {
                Err(Error::FOLLOWING)
            }
            Op::Put | Op::DeleteRange | Op::Txn | Op::Withdraw | Op::SurveyedTxn => {
                self.change_keys(command, bytes, context)
            }
            op if op.only_reads() => self.answer(command, bytes, context.now()),
            _ => self.execute_at_once(command, bytes, context).map(Response::Ready),
        }
    }

    fn execute_at_once(
        &mut self,
        command: &Command,
        bytes: &[u8],
        context: &mut Context,
    ) -> Outcome {
        let (Command { op, caller, .. }, now, version) =
            (command, context.now(), context.version());
        match op {
            Op::LogIn => {
                self.metadata.auth.log_in(Message::decode(bytes)?, context)?;
                self.pending.has_auth_changed = true;
            }
            Op::Announce => self.announce(Message::decode(bytes)?),
            Op::Compact => {
                let rights = self.rights(caller)?;
                if migration::guards_compaction_and_refresh(version) {
                    rights.check_all()?;
                }
                self.history.compact(RevisionRequest::decode(bytes)?.revision, now)?;
            }
            Op::AutoCompact => {
                self.history.compact(RevisionRequest::decode(bytes)?.revision, now)?
            }
            Op::SetAlarm => {
                self.rights(caller)?.check_all()?;
                return self.set_alarm(Message::decode(bytes)?);
            }
            Op::LeaseGrant => {
                if self.rights(caller)?.is_reader() && migration::limits_readers(version) {
                    self.check_room_for_readers()?;
                }
                return self.grant(Message::decode(bytes)?, context);
            }
            Op::LeaseKeepAlive => {
                let id = LeaseRequest::decode(bytes)?.id;
                if migration::guards_compaction_and_refresh(version) {
                    self.permit_lease(&self.rights(caller)?, Access::Write, id)?;
                } else if caller.is_stranger && !self.metadata.auth.is_enabled {
                    return Err(Error::NOT_LOCAL);
                }
                return self.keep_alive(id, now);
            }
            Op::LeaseRevoke => {
                let id = LeaseRequest::decode(bytes)?.id;
                self.permit_lease(&self.rights(caller)?, Access::Write, id)?;
                self.leases.get(id).ok_or(Error::NO_LEASE)?;
                self.revoke(id, version);
            }
            Op::Follow => {
                self.rights(caller)?.check_all()?;
                return self.follow(Message::decode(bytes)?);
            }
            Op::Import => {
                self.rights(caller)?.check_all()?;
                if !self.deletions.is_empty() {
                    return Err(Error::BEING_DELETED);
                }
                self.import(Message::decode(bytes)?, context)?;
            }
            _ => {
                self.rights(caller)?.check_all()?;
                self.metadata.auth.change(*op, bytes, version)?;
                self.pending.has_auth_changed = true;
            }
        }
        self.done()
    }

    fn announce(&mut self, Member { id, client_ur_ls: urls, .. }: Member) {
        if self.metadata.urls.len() >= ANNOUNCED_MAX {
            self.metadata.urls.clear();
        }
        self.metadata.urls.insert(id, urls);
        self.pending.have_urls_changed = true;
    }
}
