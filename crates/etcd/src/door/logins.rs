//! Passwords and tokens, neither of which reaches the log.

use super::Door;
use crate::proto::{Done, Login, LoginResponse, Named, NewUser, Session};
use crate::{Caller, Error, Op, header};

pub(super) fn token_hash(token: &[u8]) -> [u8; 16] {
    let hash = blake3::hash(token.strip_prefix(b"Bearer ").unwrap_or(token));
    *hash.as_bytes().first_chunk().expect("a hash is longer")
}

impl Door {
    pub(super) async fn set_password(
        &self,
        op: Op,
        caller: &Caller,
        user: NewUser,
    ) -> Result<Done, Error> {
        let NewUser { name, password, options } = user;
        // Hashing is slow, so it is only for those who may.
        self.revision(Op::MayAdminister, caller, &()).await?;
        let password = match password.is_empty() || options.is_some_and(|it| it.no_password) {
            true => String::new(),
            false => self.passwords.hash(password.into()).await,
        };
        self.ask(op, caller, &Login { name, password }).await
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
