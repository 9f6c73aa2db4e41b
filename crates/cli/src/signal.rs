use tokio::signal::unix::{SignalKind, signal};

/// Catches Ctrl-C and SIGTERM from now on. The future ends at the first.
pub(crate) fn stop_requested() -> std::io::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Drops `work` at Ctrl-C, so that it cleans up after itself.
pub(crate) async fn unless_stopped<T>(
    work: impl Future<Output = Result<T, hedgerow::Error>>,
) -> anyhow::Result<T> {
    tokio::select! {
        () = stop_requested()? => anyhow::bail!("interrupted"),
        done = work => Ok(done?),
    }
}
