use hedgerow::TableFindings;

use super::say;
use crate::arguments::Check;

pub(crate) fn run(Check { dir }: &Check) -> anyhow::Result<()> {
    let findings = hedgerow::check(dir)?;
    say!("checkpoint: {} decisions", findings.checkpointed);
    for TableFindings { name, keys, digest, .. } in &findings.tables {
        let digest: String = digest[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        say!("  {name}: {keys} keys, digest {digest}");
    }
    say!("log: {} more decisions", findings.recoverable - findings.checkpointed);
    for (path, offset) in &findings.repairs {
        say!("{path} is torn or damaged at byte {offset}; the next start repairs that");
    }
    say!("{} is sound", dir.display());
    Ok(())
}
