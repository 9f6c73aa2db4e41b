use hedgerow::Client;
use hedgerow_database::{AdminCommand, Overview};
use hedgerow_net::Passwords;
use hedgerow_redis::{Login, Verdict};

/// Checks logins for one port.
pub(crate) struct Authenticator {
    cluster: Client,
    passwords: Passwords,
}

impl Authenticator {
    pub(crate) fn new(cluster: Client) -> Self {
        Self { cluster, passwords: Passwords::default() }
    }

    pub(crate) async fn judge(&self, Login { user, password }: Login) -> Verdict {
        let reply = self.cluster.query(AdminCommand::Show(Some(user)).encode()).await;
        let Some(overview) = reply.ok().and_then(|reply| Overview::decode(&reply).ok()) else {
            return Verdict::Unavailable;
        };
        if !overview.has_users {
            return Verdict::NoUsers;
        }
        let user = overview.users.into_iter().next();
        let is_read_only = user.as_ref().is_some_and(|(_, it)| it.is_read_only);
        let (id, hash) = user.map(|(id, it)| (id, it.password_hash)).unwrap_or_default();
        match self.passwords.verify(password, &hash).await {
            true => Verdict::Granted { id, is_read_only },
            false => Verdict::Denied,
        }
    }
}
