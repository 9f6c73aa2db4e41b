//! Passwords and tokens, neither of which reaches the log.

use base64::prelude::{BASE64_STANDARD, Engine};
use hedgerow_etcd::proto::{Done, Login, LoginResponse, Named, NewPassword, NewUser, Session};
use hedgerow_etcd::{EXTENSION_INTERVAL, Error, Op, TokenHash, header};
use hedgerow_net::{BCRYPT_COSTS, is_bcrypt_hash};

use super::Server;
use super::caller::Caller;

pub(super) fn token_hash(token: &[u8]) -> TokenHash {
    let hash = blake3::hash(token.strip_prefix(b"Bearer ").unwrap_or(token));
    *hash.as_bytes().first_chunk().expect("a hash is longer")
}

/// Any other hash is refused, since nobody could log in with it.
fn decode_bcrypt_hash(base64: &str) -> Result<String, Error> {
    let hash = BASE64_STANDARD.decode(base64).ok().and_then(|it| String::from_utf8(it).ok());
    hash.filter(|hash| is_bcrypt_hash(hash)).ok_or_else(|| {
        let (min, max) = BCRYPT_COSTS.into_inner();
        Error::malformed(format!(
            "etcdserver: hashedPassword must be a bcrypt hash of cost {min} to {max}, in base64"
        ))
    })
}

impl Server {
    pub(super) async fn add_user(&self, caller: &Caller, user: NewUser) -> Result<Done, Error> {
        let NewUser { name, password, hashed_password, options } = user;
        let new = match options.is_some_and(|it| it.no_password) {
            true => NewPassword { name, ..NewPassword::default() },
            false => NewPassword { name, password, hashed_password },
        };
        self.set_password(Op::UserAdd, caller, new).await
    }

    /// As in etcd, a plain password counts before a hashed one.
    pub(super) async fn set_password(
        &self,
        op: Op,
        caller: &Caller,
        NewPassword { name, password, hashed_password }: NewPassword,
    ) -> Result<Done, Error> {
        // Hashing is slow, so it is only for those who may.
        self.revision(Op::MayAdminister, caller, &()).await?;
        let hash = if !password.is_empty() {
            self.passwords.hash_as_etcd(password.into()).await
        } else if !hashed_password.is_empty() {
            decode_bcrypt_hash(&hashed_password)
                .inspect_err(|error| tracing::warn!(user = name, "refused a password: {error}"))?
        } else {
            String::new()
        };
        self.ask(op, caller, &Login { name, password: hash }).await
    }

    /// Extends the caller's token for as long as this is polled. A call cannot be given another.
    pub(super) async fn keep_token(&self, caller: &Caller) -> std::convert::Infallible {
        if caller.credentials.token_hash.is_none() {
            return std::future::pending().await;
        }
        loop {
            tokio::time::sleep(EXTENSION_INTERVAL).await;
            // If this fails, there are many more tries before the token ends.
            _ = Box::pin(self.command(Op::Ping, caller, &[])).await;
        }
    }

    pub(super) async fn authenticate(
        &self,
        Login { name, password }: Login,
    ) -> Result<LoginResponse, Error> {
        let anybody = &Caller::default();
        let LoginResponse { token: password_hash, .. } =
            self.ask(Op::PasswordHash, anybody, &Named { name: name.clone() }).await?;
        if !self.passwords.verify(password.into(), &password_hash).await {
            return Err(Error::LOGIN_FAILED);
        }
        let token = hex::encode(rand::random::<[u8; 16]>());
        let session = Session {
            name,
            password_hash,
            token_hash: token_hash(token.as_bytes()).to_vec().into(),
        };
        Ok(LoginResponse {
            header: header(self.revision(Op::LogIn, anybody, &session).await?),
            token,
        })
    }
}
