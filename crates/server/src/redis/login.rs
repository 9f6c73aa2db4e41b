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
        let user = overview.users.into_iter().find(|user| user.is_enabled);
        let passwords = user.as_ref().map(|user| &user.passwords);
        // A wrong password always takes the time of a salted hash, so that it does not show who is a user.
        let is_right = passwords.is_some_and(|it| it.match_unsalted(&password))
            || self
                .passwords
                .verify(password, passwords.and_then(|it| it.salted.as_deref()).unwrap_or_default())
                .await;
        user.filter(|_| is_right).map_or(Verdict::Denied, Verdict::Granted)
    }
}
