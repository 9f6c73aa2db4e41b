//! Passwords, which are stored as salted Argon2id hashes.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use argon2::password_hash::SaltString;
use argon2::{Argon2, PasswordHash, PasswordHasher, PasswordVerifier};
use hedgerow::Client;
use tokio::sync::Semaphore;

use crate::rules::UserId;
use crate::{Login, Order, Receipt, Verdict};

/// Takes tens of milliseconds, by design.
pub fn hash_password(password: &[u8]) -> String {
    let salt = SaltString::encode_b64(&rand::random::<[u8; 16]>()).expect("it has a usual length");
    Argon2::default()
        .hash_password(password, &salt)
        .expect("any password can be hashed")
        .to_string()
}

/// One without a hash takes as long, so that the time does not show who is a user.
fn verify(password: &[u8], hash: Option<&str>) -> bool {
    match hash.map(PasswordHash::new) {
        Some(Ok(hash)) => Argon2::default().verify_password(password, &hash).is_ok(),
        _ => hash_password(password).is_empty(),
    }
}

/// Checks logins for one port.
pub(crate) struct Doorman {
    cluster: Client,
    /// Guessing takes one core at most, and never the node's thread.
    turn: Arc<Semaphore>,
    /// A pool of clients pays for the slow hash once. This never leaves memory.
    known: Mutex<BTreeMap<String, (UserId, blake3::Hash)>>,
    key: [u8; 32],
}

impl Doorman {
    pub(crate) fn new(cluster: Client) -> Self {
        Self {
            cluster,
            turn: Arc::new(Semaphore::new(1)),
            known: Mutex::default(),
            key: rand::random(),
        }
    }

    pub(crate) async fn judge(&self, Login { user, password }: Login) -> Verdict {
        let reply = self.cluster.query(Order::Show(Some(user.clone())).encode()).await;
        let Some(receipt) = reply.ok().and_then(|reply| Receipt::decode(&reply).ok()) else {
            return Verdict::Unavailable;
        };
        if !receipt.has_users {
            return Verdict::NoUsers;
        }
        let (id, hash) =
            receipt.rules.into_first_user().map(|(id, it)| (id, it.password_hash)).unzip();
        let entry = (id.unwrap_or(0), blake3::keyed_hash(&self.key, &password));
        let known = || self.known.lock().expect("no holder of the map panics");
        let is_known = || known().get(&user) == Some(&entry);
        if !is_known() {
            let turn = self.turn.clone().acquire_owned().await;
            let check = move || (verify(&password, hash.as_deref()), turn).0;
            if !is_known() && !tokio::task::spawn_blocking(check).await.unwrap_or(false) {
                return Verdict::Denied;
            }
            known().insert(user, entry);
        }
        Verdict::Granted(entry.0)
    }
}
