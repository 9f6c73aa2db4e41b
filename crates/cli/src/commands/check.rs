use hedgerow::TableFindings;

use crate::arguments::Check;
use crate::output::say;
use crate::settings::Settings;

pub(crate) fn run(Check { dir, config, data }: Check) -> anyhow::Result<()> {
    let options = Settings::with_data(data).or_from_file(&dir, config.as_deref())?.node_options();
    let findings = hedgerow::check(&dir, &options)?;
    say!("checkpoint: {} decisions", findings.checkpointed);
    for TableFindings { name, keys, digest, .. } in findings.tables.iter().filter(|it| it.keys > 0)
    {
        let digest: String = digest[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        say!("  {name}: {keys} keys, digest {digest}");
    }
    say!("log: {} more decisions", findings.recoverable - findings.checkpointed);
    for hedgerow::Repair { path, offset, .. } in &findings.repairs {
        let path = path.display();
        say!("{path} is torn or damaged at byte {offset}; the next start repairs that");
    }
    say!("{} is sound", dir.display());
    Ok(())
}
