//! What the server hands to the keyspace. Commands are logged, so this is a stored format.
//!
//! ```text
//! command:  'e' | version u8 | cluster, op and caller, in postcard | the request, in protobuf
//! reply:  0 | the response, in protobuf      or      1 | an Error, in postcard
//! ```

use bytes::Bytes;
use hedgerow_machine::Request;
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::proto::TxnRequest;

const HEADER: [u8; 2] = [b'e', 1];

/// What to do. Most are etcd's calls. New ones go at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "they are named as in etcd")]
pub enum Op {
    Range,
    Put,
    DeleteRange,
    Txn,
    Compact,
    LeaseGrant,
    LeaseRevoke,
    LeaseKeepAlive,
    LeaseTimeToLive,
    LeaseLeases,
    AuthEnable,
    AuthDisable,
    AuthStatus,
    UserAdd,
    UserGet,
    UserList,
    UserDelete,
    UserChangePassword,
    UserGrantRole,
    UserRevokeRole,
    RoleAdd,
    RoleGet,
    RoleList,
    RoleDelete,
    RoleGrantPermission,
    RoleRevokePermission,
    /// Answers with the revision alone.
    Ping,
    /// Answers with an `Admission`, if the caller may read the request's keys.
    MayRead,
    /// Answers with the revision, if the caller may do anything.
    MayAdminister,
    /// Answers with the revision, if the caller may have a snapshot.
    MayCopy,
    /// A page of events, for the hub.
    Page,
    /// A user's hash, for the server to check.
    PasswordHash,
    /// Makes a token valid, if the hash is still the user's.
    LogIn,
    /// Gives a member's client URLs.
    Announce,
    /// Takes keys as they are, and goes on above a revision.
    Import,
    /// Answers with the revision, if the caller has logged in or need not.
    MayEnter,
    /// Answers with the revision, if the caller may write the request's keys.
    MayWrite,
    /// A transaction of the server's own, which takes a candidate for a lock out of the line. It
    /// needs no rights, since the candidate may have lost them.
    Withdraw,
    /// Brings a `Survey` up to date, for a transaction that was refused with [`Error::NEEDS_SURVEY`].
    Survey,
    /// Runs the transaction of a `Survey`, which then need look only at the keys that have changed since.
    SurveyedTxn,
    /// Answers the read in a `RequestOp`, and leaves the caller's token as it is, which takes no quorum.
    ReadWithoutUpkeep,
    /// A compaction of the server's own, which needs no rights.
    AutoCompact,
    /// Raises or ends an alarm, and answers with it if that has changed anything.
    SetAlarm,
    /// Shows, begins or ends an import that follows another cluster.
    Follow,
    /// Leaves a clone of all data for the holder of a `Ticket`, if the caller may have a snapshot.
    Copy,
}

/// Stands for a token.
pub type TokenHash = [u8; 16];

/// Who asks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Caller {
    /// Whether to refuse it even while authentication is off.
    pub is_stranger: bool,
    /// The hash of its token, so that the log holds nothing to log in with.
    pub token_hash: Option<TokenHash>,
    /// The common name in its certificate.
    pub certified: Option<String>,
}

impl Caller {
    /// The bearer of a token, for driving a keyspace without a server.
    pub fn with_token_hash(hash: [u8; 16]) -> Self {
        Self { token_hash: Some(hash), ..Self::default() }
    }
}

/// All of a command but its request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Command {
    /// The id of the server's cluster. A keyspace that knows another has been restored.
    pub cluster: u64,
    /// What to do.
    pub op: Op,
    /// For whom.
    pub caller: Caller,
}

impl Command {
    /// Whether `bytes` are for this keyspace.
    pub fn is_in(bytes: &[u8]) -> bool {
        bytes.first() == Some(&HEADER[0])
    }

    /// A query if it only reads, or else a command for the log.
    pub fn with(&self, request: &[u8]) -> Request {
        let is_query = match self.op {
            Op::Txn => TxnRequest::decode(request).is_ok_and(|txn| !txn.writes()),
            op => op.only_reads(),
        };
        let bytes = self.encode(request);
        if is_query { Request::Query(bytes) } else { Request::Command(bytes) }
    }

    /// Its bytes, for the log or for a query.
    pub fn encode(&self, request: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(request.len() + 40);
        bytes.extend(HEADER);
        let mut bytes = postcard::to_extend(self, bytes).expect("a command is plain data");
        bytes.extend_from_slice(request);
        bytes
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<(Self, &[u8]), Error> {
        let command = bytes.strip_prefix(&HEADER).and_then(|it| postcard::take_from_bytes(it).ok());
        command.ok_or_else(|| Error::malformed("no server would send this request"))
    }
}

impl Op {
    pub(crate) fn only_reads(self) -> bool {
        use Op::*;
        matches!(self, Range | LeaseTimeToLive | LeaseLeases | Page | PasswordHash | Survey)
            || matches!(self, ReadWithoutUpkeep | Copy)
            || matches!(self, AuthStatus | UserGet | UserList | RoleGet | RoleList)
            || matches!(self, Ping | MayRead | MayAdminister | MayCopy | MayEnter | MayWrite)
    }
}

/// A reply, or what to make an error's reply of.
pub(crate) type Outcome = Result<Vec<u8>, Error>;

pub(crate) fn reply(response: &impl Message) -> Outcome {
    let mut bytes = Vec::with_capacity(1 + response.encoded_len());
    bytes.push(0);
    response.encode(&mut bytes).expect("a vector grows");
    Ok(bytes)
}

pub(crate) fn refusal(error: Error) -> Vec<u8> {
    postcard::to_extend(&error, vec![1]).expect("an error is plain data")
}

/// The response in a reply of the keyspace.
pub fn open_reply(reply: Vec<u8>) -> Result<Bytes, Error> {
    match reply.split_first() {
        Some((0, _)) => Ok(Bytes::from(reply).slice(1..)),
        other => Err(other
            .and_then(|(_, error)| postcard::from_bytes(error).ok())
            .unwrap_or_else(|| Error::malformed("the cluster holds no etcd keyspace"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_logged_numbers_of_operations_and_the_form_of_a_caller_are_pinned() {
        let ops = (0..).map_while(|number| postcard::from_bytes::<Op>(&[number]).ok());
        assert_eq!(
            String::from_iter(ops.map(|op| format!("{op:?} "))),
            "Range Put DeleteRange Txn Compact LeaseGrant LeaseRevoke LeaseKeepAlive \
             LeaseTimeToLive LeaseLeases AuthEnable AuthDisable AuthStatus UserAdd UserGet UserList \
             UserDelete UserChangePassword UserGrantRole UserRevokeRole RoleAdd RoleGet RoleList \
             RoleDelete RoleGrantPermission RoleRevokePermission Ping MayRead MayAdminister MayCopy \
             Page PasswordHash LogIn Announce Import MayEnter MayWrite Withdraw Survey SurveyedTxn \
             ReadWithoutUpkeep AutoCompact SetAlarm Follow Copy "
        );
        let (token_hash, certified) = (Some(*b"0123456789abcdef"), Some("me".into()));
        let caller = Caller { is_stranger: true, token_hash, certified };
        let logged = Command { cluster: 7, op: Op::Txn, caller }.encode(b"request");
        assert_eq!(logged, b"e\x01\x07\x03\x01\x010123456789abcdef\x01\x02merequest");
    }
}
