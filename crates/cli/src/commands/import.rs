use anyhow::ensure;

use crate::arguments::Import;
use crate::import::{self, etcd, redis};
use crate::output::progress_bar;
use crate::output::say;

pub(crate) async fn run(arguments: Import) -> anyhow::Result<()> {
    let progress = progress_bar("Importing");
    if import::is_of_etcd(&arguments) {
        let etcd::Report { keys, leases, revision, users } =
            etcd::run(&arguments, progress).await?;
        say!("Copied {keys} keys and {leases} leases, as of revision {revision}.");
        if users > 0 {
            say!(
                "etcd does not give out its {users} users' passwords. Add them and their roles with etcdctl."
            );
        }
        return Ok(());
    }
    let redis::Report { copied, libraries, left } = redis::run(&arguments, progress)?;
    let kinds = String::from_iter(copied.iter().map(|(kind, keys)| format!("\n  {kind}: {keys}")));
    say!("Keys copied: {}{kinds}", copied.values().sum::<u64>());
    say!("Libraries of functions copied: {libraries}");
    left.iter().for_each(|what| say!("Not copied: {what}"));
    ensure!(left.is_empty(), "not everything was copied");
    Ok(())
}
