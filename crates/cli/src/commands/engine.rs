use hedgerow::Administrator;

use super::say;
use crate::arguments::EngineCommand;

pub(crate) async fn run(EngineCommand::Set { dir, engine }: EngineCommand) -> anyhow::Result<()> {
    Administrator::open(&dir)?.set_engine(engine).await?;
    say!("The cluster runs {engine}.");
    Ok(())
}
