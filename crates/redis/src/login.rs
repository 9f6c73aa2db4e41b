use hedgerow::Client;
use hedgerow_net::Passwords;

use crate::{Login, Order, Receipt, Verdict};

/// Checks logins for one port.
pub(crate) struct Doorman {
    cluster: Client,
    passwords: Passwords,
}

impl Doorman {
    pub(crate) fn new(cluster: Client) -> Self {
        Self { cluster, passwords: Passwords::default() }
    }

    pub(crate) async fn judge(&self, Login { user, password }: Login) -> Verdict {
        let reply = self.cluster.query(Order::Show(Some(user)).encode()).await;
        let Some(receipt) = reply.ok().and_then(|reply| Receipt::decode(&reply).ok()) else {
            return Verdict::Unavailable;
        };
        if !receipt.has_users {
            return Verdict::NoUsers;
        }
        let user = receipt.rules.into_first_user();
        let (id, hash) = user.map(|(id, it)| (id, it.password_hash)).unwrap_or_default();
        match self.passwords.verify(password, &hash).await {
            true => Verdict::Granted(id),
            false => Verdict::Denied,
        }
    }
}
