//! Looking up members' names, with a resolver that may hang.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;

/// A lookup cannot be cancelled, and keeps one of the runtime's blocking threads. Without a limit, the
/// attempts to reach one peer could take them all, from logins and backups too.
const LOOKUPS_PER_NAME_MAX: usize = 8;

static TURNS_BY_NAME: Mutex<BTreeMap<String, Arc<Semaphore>>> = Mutex::new(BTreeMap::new());

/// The addresses of `HOST:PORT`.
pub(crate) async fn resolve(address: String) -> io::Result<Vec<SocketAddr>> {
    match address.parse() {
        // A number needs no thread.
        Ok(address) => Ok(vec![address]),
        Err(_) => resolve_with(address, look_up).await,
    }
}

fn look_up(address: &str) -> io::Result<Vec<SocketAddr>> {
    address.to_socket_addrs().map(Vec::from_iter)
}

async fn resolve_with(
    address: String,
    look_up: fn(&str) -> io::Result<Vec<SocketAddr>>,
) -> io::Result<Vec<SocketAddr>> {
    let turn = turns_of(&address).acquire_owned().await;
    tokio::task::spawn_blocking(move || {
        let _turn = turn;
        look_up(&address)
    })
    .await?
}

fn turns_of(address: &str) -> Arc<Semaphore> {
    let mut turns = TURNS_BY_NAME.lock().expect("no holder of the map panics");
    turns.retain(|_, turns| Arc::strong_count(turns) > 1);
    turns
        .entry(address.into())
        .or_insert_with(|| Semaphore::new(LOOKUPS_PER_NAME_MAX).into())
        .clone()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn lookups_that_hang_leave_threads_for_other_names() {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime =
            runtime.enable_all().max_blocking_threads(LOOKUPS_PER_NAME_MAX + 1).build().unwrap();
        let resolved = runtime.block_on(async {
            let hang = |_: &str| loop {
                std::thread::park();
            };
            for _ in 0..4 * LOOKUPS_PER_NAME_MAX {
                _ = tokio::time::timeout(Duration::ZERO, resolve_with("hangs:1".into(), hang))
                    .await;
            }
            tokio::time::timeout(
                Duration::from_secs(60),
                resolve_with("127.0.0.1:1".into(), look_up),
            )
            .await
        });
        runtime.shutdown_background();
        assert_eq!(resolved.unwrap().unwrap(), [SocketAddr::from(([127, 0, 0, 1], 1))]);
    }
}
