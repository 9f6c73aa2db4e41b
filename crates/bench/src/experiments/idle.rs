use std::time::Duration;

use anyhow::Context;

use super::Lab;
use crate::Outcome;
use crate::report::Table;

const SETTLE: Duration = Duration::from_secs(1);
const WATCH: Duration = Duration::from_secs(10);

/// What each member of an idle cluster uses over ten seconds, after a thousand writes. It reads
/// Linux's `/proc`.
pub fn idle(lab: &Lab) -> anyhow::Result<Outcome> {
    let cluster = lab.start(3)?;
    let mut client = cluster.client(0)?;
    (0..1000).try_for_each(|number| client.set(&format!("key:{number}"), "value"))?;
    std::thread::sleep(SETTLE);
    let ids = [0, 1, 2].map(|member| cluster.process(member).id());
    let sample = || ids.iter().map(|&id| Usage::of(id)).collect::<anyhow::Result<Vec<_>>>();
    let before = sample()?;
    std::thread::sleep(WATCH);

    let mut table = Table::new(["Idle member", "Resident", "Share of a core", "Written to disk"]);
    for (member, (before, after)) in before.iter().zip(sample()?).enumerate() {
        let busy = (after.processor - before.processor).div_duration_f64(WATCH);
        table.push([
            member.to_string(),
            format!("{:.1} MiB", after.resident_kib as f64 / 1024.0),
            format!("{:.2}%", busy * 100.0),
            format!("{} bytes", after.written_bytes - before.written_bytes),
        ]);
    }
    Ok(Outcome::real("At rest", table))
}

pub(super) fn number_after(path: String, label: &str) -> anyhow::Result<u64> {
    let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
    let word = text.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
    Ok(word.with_context(|| format!("{path} has no {label}"))?.parse()?)
}

struct Usage {
    resident_kib: u64,
    processor: Duration,
    written_bytes: u64,
}

impl Usage {
    fn of(process: u32) -> anyhow::Result<Self> {
        let mut processor = Duration::ZERO;
        for thread in std::fs::read_dir(format!("/proc/{process}/task"))? {
            let statistics = thread?.path().join("schedstat").display().to_string();
            processor += Duration::from_nanos(number_after(statistics, "")?);
        }
        Ok(Self {
            resident_kib: number_after(format!("/proc/{process}/status"), "VmRSS:")?,
            written_bytes: number_after(format!("/proc/{process}/io"), "\nwrite_bytes:")?,
            processor,
        })
    }
}
