//! Refusals. Clients match their texts, so those are etcd's.

use std::borrow::Cow;
use std::fmt;

use hedgerow_machine::RequestError;
use serde::{Deserialize, Serialize};

/// Errors quote this much of a key.
const QUOTED_BYTES_MAX: usize = 1024;

/// A key as text, for a message.
pub(crate) fn quoted(key: &[u8]) -> String {
    format!("\"{}\"", key[..key.len().min(QUOTED_BYTES_MAX)].escape_ascii())
}

/// A gRPC status code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Code(pub u8);

#[allow(missing_docs, reason = "they are named as in gRPC")]
impl Code {
    pub const OK: Self = Self(0);
    pub const CANCELLED: Self = Self(1);
    pub const UNKNOWN: Self = Self(2);
    pub const INVALID_ARGUMENT: Self = Self(3);
    pub const DEADLINE_EXCEEDED: Self = Self(4);
    pub const NOT_FOUND: Self = Self(5);
    pub const PERMISSION_DENIED: Self = Self(7);
    pub const RESOURCE_EXHAUSTED: Self = Self(8);
    pub const FAILED_PRECONDITION: Self = Self(9);
    pub const OUT_OF_RANGE: Self = Self(11);
    pub const UNIMPLEMENTED: Self = Self(12);
    pub const INTERNAL: Self = Self(13);
    pub const UNAVAILABLE: Self = Self(14);
    pub const DATA_LOSS: Self = Self(15);
    pub const UNAUTHENTICATED: Self = Self(16);

    /// Its name in Go, and what the JSON gateway answers for it.
    pub fn name_and_http_status(self) -> (&'static str, u16) {
        match self {
            Self::OK => ("OK", 200),
            Self::CANCELLED => ("Canceled", 499),
            Self::DEADLINE_EXCEEDED => ("DeadlineExceeded", 504),
            Self::INTERNAL => ("Internal", 500),
            Self::INVALID_ARGUMENT => ("InvalidArgument", 400),
            Self::NOT_FOUND => ("NotFound", 404),
            Self::PERMISSION_DENIED => ("PermissionDenied", 403),
            Self::RESOURCE_EXHAUSTED => ("ResourceExhausted", 429),
            Self::FAILED_PRECONDITION => ("FailedPrecondition", 400),
            Self::OUT_OF_RANGE => ("OutOfRange", 400),
            Self::UNIMPLEMENTED => ("Unimplemented", 501),
            Self::UNAVAILABLE => ("Unavailable", 503),
            Self::DATA_LOSS => ("DataLoss", 500),
            Self::UNAUTHENTICATED => ("Unauthenticated", 401),
            _ => ("Unknown", 500),
        }
    }
}

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    /// Its kind.
    pub code: Code,
    /// Its text.
    pub message: Cow<'static, str>,
}

macro_rules! errors {
    ($($code:ident { $($name:ident = $text:literal,)* })*) => {
        impl Error {$($(
            #[doc = $text]
            pub const $name: Self =
                Self { code: Code::$code, message: Cow::Borrowed(concat!("etcdserver: ", $text)) };
        )*)*}
    };
}

errors! {
    INVALID_ARGUMENT {
        EMPTY_KEY = "key is not provided",
        NO_KEY = "key not found",
        VALUE_PROVIDED = "value is provided",
        LEASE_PROVIDED = "lease is provided",
        TOO_MANY_OPS = "too many operations in txn request",
        DUPLICATE_KEY = "duplicate key given in txn request",
        BAD_SORT = "invalid sort option",
        TOO_LARGE = "request is too large",
        EMPTY_USER = "user name is empty",
        EMPTY_ROLE = "role name is empty",
        NO_PERMISSION_GIVEN = "permission not given",
        LOGIN_FAILED = "authentication failed, invalid user ID or password",
        BAD_AUTH_CHANGE = "invalid auth management",
        BAD_MEMBER_URLS = "given member URLs are invalid",
    }
    OUT_OF_RANGE {
        COMPACTED = "mvcc: required revision has been compacted",
        FUTURE_REVISION = "mvcc: required revision is a future revision",
        TTL_TOO_LARGE = "too large lease TTL",
    }
    RESOURCE_EXHAUSTED {
        NO_SPACE = "mvcc: database space exceeded",
        TOO_MUCH_WORK = "the request passes over too many keys, or its response exceeds 512 MiB",
        OUT_OF_MEMORY = "the request needs more memory than this member has for it",
        NO_MEMORY_FOR_JSON = "the request has run, but this member has too little memory for its response in JSON; ask for less, or watch with fragment",
        TOO_MANY_REQUESTS = "too many requests",
        TOO_MANY_RIGHTS = "users and roles would take over 4 MiB",
        READER_LEASES = "leases take so much room that only users who may write a key get another",
        TOO_MANY_WATCHERS = "this member has too many watchers",
    }
    NOT_FOUND {
        NO_LEASE = "requested lease not found",
        NO_MEMBER = "member not found",
    }
    FAILED_PRECONDITION {
        FOLLOWING = "an import follows another cluster, so writes are refused; stop it, or run `hedgerow import --end`",
        SUPERSEDED = "the import has ended, or another has begun",
        LEASE_EXISTS = "lease already exists",
        NO_ROOT = "root user does not exist",
        ROOT_LACKS_ROLE = "root user does not have root role",
        USER_EXISTS = "user name already exists",
        NO_USER = "user name not found",
        ROLE_EXISTS = "role name already exists",
        NO_ROLE = "role name not found",
        ROLE_NOT_GRANTED = "role is not granted to the user",
        PERMISSION_NOT_GRANTED = "permission is not granted to the role",
        AUTH_DISABLED = "authentication is not enabled",
        PEER_URL_EXISTS = "Peer URLs already exists",
        NOT_LEARNER = "can only promote a learner member",
        LEARNER_NOT_READY = "can only promote a learner member which is in sync with leader",
        IS_LEARNER = "rpc not supported for learner",
        NOT_LEADER = "not leader",
        BAD_TRANSFEREE = "bad leader transferee",
    }
    UNKNOWN {
        TOO_FEW_STARTED = "re-configuration failed due to not enough started members",
    }
    DATA_LOSS {
        CORRUPT = "corrupt cluster",
    }
    PERMISSION_DENIED {
        DENIED = "permission denied",
        NOT_LOCAL = "with --require-auth, only loopback is served until `etcdctl auth enable`",
    }
    UNAUTHENTICATED {
        BAD_TOKEN = "invalid auth token",
    }
    UNAVAILABLE {
        NO_LEADER = "no leader",
        TIMED_OUT = "request timed out",
        STOPPED = "server stopped",
        UNHEALTHY = "unhealthy cluster",
        BEING_DELETED = "some of the keys are being deleted",
        NEEDS_SURVEY = "the comparisons pass over too many keys to be made at once",
        RESTORED = "the cluster has just been restored",
        TOKEN_DUE = "the token is about to be extended",
    }
}

impl Error {
    /// An error with a text of its own.
    pub fn new(code: Code, message: impl fmt::Display) -> Self {
        Self { code, message: message.to_string().into() }
    }

    /// The refusal of a request that makes no sense.
    pub fn malformed(cause: impl fmt::Display) -> Self {
        Self::new(Code::INVALID_ARGUMENT, cause)
    }

    /// The refusal of a request that would read or replace a key which no member has.
    pub(crate) fn lost(key: &[u8]) -> Self {
        let advice = "was damaged on every member; delete it to use its name again";
        Self::new(Code::DATA_LOSS, format!("etcdserver: the key {} {advice}", quoted(key)))
    }

    /// The same failure in a call of which a part may have run. `no leader` would deny that.
    pub fn after_effects(self) -> Self {
        if self == Self::NO_LEADER { Self::TIMED_OUT } else { self }
    }
}

impl From<RequestError> for Error {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::NotExecuted => Self::NO_LEADER,
            RequestError::OutcomeUnknown => Self::TIMED_OUT,
            other => Self::new(Code::UNAVAILABLE, other),
        }
    }
}

impl From<prost::DecodeError> for Error {
    fn from(cause: prost::DecodeError) -> Self {
        Self::malformed(cause)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
