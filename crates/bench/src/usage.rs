//! What a process uses, from Linux's `/proc`.

use std::time::Duration;

use anyhow::Context;

use crate::Process;

/// What one process has used so far.
pub(crate) struct Usage {
    pub(crate) resident_mib: f64,
    /// The resident memory that is not mapped files.
    pub(crate) heap_mib: f64,
    /// The most that has been resident.
    pub(crate) peak_mib: f64,
    pub(crate) processor: Duration,
    pub(crate) written_bytes: u64,
}

impl Usage {
    pub(crate) fn of(process: &Process) -> anyhow::Result<Self> {
        let home = format!("/proc/{}", process.id());
        let mut processor = Duration::ZERO;
        for thread in std::fs::read_dir(format!("{home}/task"))? {
            // A thread may end meanwhile.
            let nanos = number_after(&thread?.path().join("schedstat").display().to_string(), "");
            processor += Duration::from_nanos(nanos.unwrap_or(0));
        }
        let mib =
            |label| number_after(&format!("{home}/status"), label).map(|kib| kib as f64 / 1024.0);
        Ok(Self {
            resident_mib: mib("VmRSS:")?,
            heap_mib: mib("RssAnon:")?,
            peak_mib: mib("VmHWM:")?,
            written_bytes: number_after(&format!("{home}/io"), "\nwrite_bytes:")?,
            processor,
        })
    }
}

/// How much has passed over the loopback device, from any process.
pub(crate) fn loopback_bytes() -> anyhow::Result<u64> {
    number_after("/proc/net/dev", " lo:")
}

fn number_after(path: &str, label: &str) -> anyhow::Result<u64> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    let word = text.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
    Ok(word.with_context(|| format!("{path} has no {label}"))?.parse()?)
}
