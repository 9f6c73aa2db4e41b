//! Who makes a call.

use std::sync::Arc;

use hedgerow::Requester;
use hedgerow::memory::Account;

/// Who makes a call, and on which connection. The default is the server itself.
#[derive(Clone, Default)]
pub(super) struct Caller {
    /// What the keyspace checks.
    pub(super) credentials: hedgerow_etcd::Caller,
    pub(super) requester: Option<Arc<Requester>>,
}

impl Caller {
    /// What the memory of the call counts against.
    pub(super) fn account(&self) -> Account {
        self.requester.as_ref().map(|it| it.account().clone()).unwrap_or_default()
    }
}
