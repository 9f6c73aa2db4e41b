//! Clients' passwords, which are stored as salted Argon2id hashes. Those of etcd's users are bcrypt's, as in etcd, so that
//! they go along in a snapshot.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};

use argon2::password_hash::SaltString;
use argon2::{Argon2, Params, PasswordHash, PasswordHasher, PasswordVerifier};
use tokio::sync::Semaphore;

/// Hashes that users no longer have stay until there are this many.
const KNOWN_MAX: usize = 16_384;

/// Takes tens of milliseconds, by design.
pub fn hash_password(password: &[u8]) -> String {
    let salt = SaltString::encode_b64(&rand::random::<[u8; 16]>()).expect("it has a usual length");
    Argon2::default()
        .hash_password(password, &salt)
        .expect("any password can be hashed")
        .to_string()
}

/// The costs of bcrypt that are taken. The highest needs some seconds, for which other logins wait.
pub const BCRYPT_COSTS: RangeInclusive<u32> = 4..=16;

/// etcd's default.
const BCRYPT_COST: u32 = 10;

/// A hash can come from a snapshot, and name any amount of memory and time.
fn has_usual_costs(hash: &PasswordHash<'_>) -> bool {
    let costs = |params: &Params| [params.m_cost(), params.t_cost(), params.p_cost()];
    Params::try_from(hash).is_ok_and(|params| costs(&params) == costs(&Params::DEFAULT))
}

/// Whether `hash` is a bcrypt hash that [`Passwords::verify`] can check.
pub fn is_bcrypt_hash(hash: &str) -> bool {
    hash.parse::<bcrypt::HashParts>().is_ok_and(|it| BCRYPT_COSTS.contains(&it.get_cost()))
}

/// Checks passwords for one port.
pub struct Passwords {
    /// Guessing takes one core at most, and never the node's thread.
    turn: Arc<Semaphore>,
    /// A pool of clients pays for the slow hash once. This never leaves memory.
    known: Mutex<BTreeMap<String, blake3::Hash>>,
    key: [u8; 32],
}

impl Default for Passwords {
    fn default() -> Self {
        Self { turn: Arc::new(Semaphore::new(1)), known: Mutex::default(), key: rand::random() }
    }
}

impl Passwords {
    /// Hashes on another thread, by bcrypt. A password that is too long for that gets [`hash_password`] instead.
    pub async fn hash_as_etcd(&self, password: Vec<u8>) -> String {
        let turn = self.turn.clone().acquire_owned().await;
        let hash = move || {
            let _turn = turn;
            let hash =
                bcrypt::non_truncating_hash_with_salt(&password, BCRYPT_COST, rand::random());
            hash.map_or_else(
                |_| hash_password(&password),
                |it| it.format_for_version(bcrypt::Version::TwoA),
            )
        };
        tokio::task::spawn_blocking(hash).await.unwrap_or_default()
    }

    /// An empty `hash` takes as long, so that the time does not show who is a user.
    pub async fn verify(&self, password: Vec<u8>, hash: &str) -> bool {
        let quick = blake3::keyed_hash(&self.key, &password);
        let known = || self.known.lock().expect("no holder of the map panics");
        let is_known = || known().get(hash) == Some(&quick);
        if is_known() {
            return true;
        }
        let (turn, stored) = (self.turn.clone().acquire_owned().await, hash.to_owned());
        let check = move || {
            let _turn = turn;
            if is_bcrypt_hash(&stored) {
                return bcrypt::verify(&password, &stored).unwrap_or(false);
            }
            match PasswordHash::new(&stored).ok().filter(has_usual_costs) {
                Some(hash) => Argon2::default().verify_password(&password, &hash).is_ok(),
                None => hash_password(&password).is_empty(),
            }
        };
        let is_right = is_known() || tokio::task::spawn_blocking(check).await.unwrap_or(false);
        if is_right {
            let mut known = known();
            if known.len() >= KNOWN_MAX {
                known.clear();
            }
            known.insert(hash.into(), quick);
        }
        is_right
    }
}
