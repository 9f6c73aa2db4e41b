use hedgerow::Administrator;

use crate::arguments::EngineCommand;
use crate::output::say;

pub(crate) async fn run(EngineCommand::Set { dir, engine }: EngineCommand) -> anyhow::Result<()> {
    Administrator::open(&dir)?.set_engine(engine).await?;
    say!("The cluster runs {engine}.");
    Ok(())
}
