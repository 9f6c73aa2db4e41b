//! Having the keyspace run a request, in as many steps as that takes.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hedgerow::{Request, Requester};
use hedgerow_etcd::proto::{Done, Survey};
use hedgerow_etcd::{Command, Error, Op, Revision, open_reply};
use prost::Message;
use tokio::time::{Instant, timeout_at};

use super::Server;
use super::caller::Caller;

/// A transaction fails if, this many times, too much is written between its survey and itself.
const SURVEYS_MAX: u32 = 16;

/// Between the tries of a request whose keys are being deleted.
const DELETION_PAUSE: Duration = Duration::from_millis(5);

impl Server {
    /// Has the keyspace run a command, and returns its response.
    pub(super) async fn command(
        &self,
        op: Op,
        caller: &Caller,
        request: &[u8],
    ) -> Result<Bytes, Error> {
        self.command_by(None, op, caller, request).await
    }

    /// As [`command`](Self::command), but it is refused if it still waits for admission at `admit_by`.
    pub(super) async fn command_by(
        &self,
        admit_by: Option<Instant>,
        op: Op,
        caller: &Caller,
        request: &[u8],
    ) -> Result<Bytes, Error> {
        let command = Command { cluster: self.cluster, op, caller: caller.credentials.clone() };
        // A lease's refresh must not wait behind its connection's other requests.
        let requester = caller.requester.as_ref().filter(|_| op != Op::LeaseKeepAlive);
        match self.run(requester, command.with(request), admit_by).await {
            // This is rare, and would make every call's future larger.
            Err(error) => Box::pin(self.try_again(error, requester, &command, request)).await,
            reply => reply,
        }
    }

    /// Does what a command's `error` calls for, if anything, until the command has its last outcome.
    pub(super) async fn try_again(
        &self,
        error: Error,
        requester: Option<&Arc<Requester>>,
        command: &Command,
        request: &[u8],
    ) -> Result<Bytes, Error> {
        let run = async |request| self.run(requester, request, None).await;
        let with = |op, request: &[u8]| Command { op, ..command.clone() }.with(request);
        let mut outcome = Err(error);
        let (mut survey, mut surveys_left) = (None::<Bytes>, SURVEYS_MAX);
        loop {
            outcome = match outcome {
                // Only a command can complete a restore, extend a token or move a deletion on, and any command does.
                Err(error)
                    if [Error::RESTORED, Error::TOKEN_DUE, Error::BEING_DELETED]
                        .contains(&error) =>
                {
                    if error == Error::BEING_DELETED {
                        tokio::time::sleep(DELETION_PAUSE).await;
                    }
                    run(Request::Command(Command { op: Op::Ping, ..command.clone() }.encode(&[])))
                        .await?;
                    run(command.with(request)).await
                }
                Err(error) if error == Error::NEEDS_SURVEY => {
                    surveys_left = surveys_left.checked_sub(1).ok_or(Error::TOO_MANY_REQUESTS)?;
                    let blank =
                        || Survey { txn: Bytes::copy_from_slice(request), ..Survey::default() };
                    let earlier = survey.take().unwrap_or_else(|| blank().encode_to_vec().into());
                    match run(with(Op::Survey, &earlier)).await {
                        Ok(latest) => run(with(Op::SurveyedTxn, survey.insert(latest))).await,
                        refusal => refusal,
                    }
                }
                outcome => return outcome,
            };
        }
    }

    pub(super) async fn run(
        &self,
        requester: Option<&Arc<Requester>>,
        request: Request,
        admit_by: Option<Instant>,
    ) -> Result<Bytes, Error> {
        let admitted = self.node.client().submit_for(requester.cloned(), request);
        let admitted = std::pin::pin!(admitted);
        let pending = match admit_by {
            Some(at) => timeout_at(at, admitted).await.map_err(|_| Error::TOO_MANY_REQUESTS)?,
            None => admitted.await,
        };
        open_reply(pending.await?)
    }

    pub(super) async fn ask<T: Message + Default>(
        &self,
        op: Op,
        caller: &Caller,
        request: &impl Message,
    ) -> Result<T, Error> {
        Ok(T::decode(self.command(op, caller, &request.encode_to_vec()).await?)?)
    }

    /// For the commands that answer with nothing else.
    pub(super) async fn revision(
        &self,
        op: Op,
        caller: &Caller,
        request: &impl Message,
    ) -> Result<Revision, Error> {
        let Done { header } = self.ask(op, caller, request).await?;
        Ok(header.unwrap_or_default().revision)
    }
}
