//! Times the requests that workers answer, for the status, the log and `SLOWLOG`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hedgerow_machine::memory::Identity;
use hedgerow_machine::{Cancellation, RequestSummary, SlowHandle, SlowLog, SlowRequest};

use crate::LargeCommand;

/// A request that has taken this long gets a line in the member's log.
const LOGGED_AFTER: Duration = Duration::from_millis(100);

/// The status lists only the oldest, which the others mostly wait for.
const LISTED_MAX: usize = 16;

/// A request that is on a worker, or waits for one.
struct Running {
    since: Instant,
    summary: Arc<RequestSummary>,
    client: Identity,
}

/// One host's requests that have been left to workers.
#[derive(Default)]
pub(super) struct SlowRequests {
    /// By their numbers, which rise.
    running: BTreeMap<u64, Running>,
    /// Those of them that HotStuff clients have sent, with what tells of their ends.
    remote: BTreeMap<u64, Cancellation>,
    begun: u64,
    pub(super) log: Arc<SlowLog>,
}

impl SlowRequests {
    /// Returns the number with which to [`end`](Self::end) it.
    pub(super) fn begin(&mut self, summary: Arc<RequestSummary>, client: Identity) -> u64 {
        self.begun += 1;
        self.running.insert(self.begun, Running { since: Instant::now(), summary, client });
        self.begun
    }

    /// Times a HotStuff client's request, until its handle is cancelled. Only its proxy can tell who may see its words.
    pub(super) fn begin_remote(&mut self, handle: SlowHandle, client: Identity) {
        let mut summary = Arc::unwrap_or_clone(handle.summary);
        (summary.owner, summary.words) = Default::default();
        let number = self.begin(summary.into(), client);
        self.remote.insert(number, handle.cancellation);
    }

    /// Ends those of them that are over.
    pub(super) fn end_remote(&mut self) {
        let over = self.remote.extract_if(.., |_, it| it.is_cancelled());
        Vec::from_iter(over).into_iter().for_each(|(number, _)| self.end(number));
    }

    pub(super) fn end(&mut self, number: u64) {
        let Running { since, summary, client } =
            self.running.remove(&number).expect("a request is answered once");
        let duration = since.elapsed();
        if duration >= LOGGED_AFTER {
            let quoted = summary.keys.iter().map(|key| format!("\"{}\"", key.escape_ascii()));
            tracing::warn!(
                command = summary.command,
                millis = duration.as_millis() as u64,
                client = client.address,
                client_name = client.name,
                keys = %Vec::from_iter(quoted).join(" "),
                "a slow command has ended"
            );
        }
        let (began, summary) = (SystemTime::now() - duration, Arc::unwrap_or_clone(summary));
        self.log.record(SlowRequest { id: 0, began, duration, bytes: 0, summary, client });
    }

    /// Those that are running, the oldest first.
    pub(super) fn list(&self) -> Vec<LargeCommand> {
        let show = |it: &Running| LargeCommand {
            command: it.summary.command.clone(),
            running_us: it.since.elapsed().as_micros() as u64,
            reserves_keys: it.summary.reserves_keys,
        };
        self.running.values().take(LISTED_MAX).map(show).collect()
    }
}
