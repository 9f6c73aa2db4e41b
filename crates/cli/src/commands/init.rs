use anyhow::Context;
use hedgerow::{Engine, Member, Protocol, PublicKey};

use crate::arguments::Init;
use crate::output::say;

pub(crate) fn run(init: &Init) -> anyhow::Result<()> {
    let (members, protocol) = plan(init)?;
    hedgerow::init(&init.dir, &members, protocol)?;
    explain_start(init);
    Ok(())
}

pub(super) fn plan(init: &Init) -> anyhow::Result<(Vec<Member>, Protocol)> {
    let mut members = init.members.clone();
    for key in &init.keys {
        let (name, file) =
            key.split_once('=').with_context(|| format!("--key {key:?} must be NAME=FILE"))?;
        let member = members.iter_mut().find(|member| member.name() == name.trim());
        let member = member.with_context(|| format!("--key names {name:?}, which is no member"))?;
        *member = member.clone().with_key(PublicKey::read(file)?);
    }
    let protocol = init.commit_rule.into_iter().fold(init.engine.into(), Protocol::commit_rule);
    Ok((members, init.certificates.into_iter().fold(protocol, Protocol::certificates)))
}

pub(super) fn explain_start(Init { dir, members, engine, keys, .. }: &Init) {
    say!(
        "Wrote a new cluster to {}. Copy each member's directory to its machine, and run:",
        dir.display()
    );
    let is_signed = *engine == Engine::HotStuff;
    for (member, port) in members.iter().zip(6379..) {
        let port_flag = if is_signed { String::new() } else { format!(" --redis {port}") };
        say!("  hedgerow serve {}{port_flag}", dir.join(member.name()).display());
    }
    if !keys.is_empty() {
        say!("A member that has made its own key first puts it there, as member.key.");
    }
    if is_signed {
        say!("Beside the application, run:");
        say!("  hedgerow proxy {} --redis 6379", dir.join("default.client").display());
    }
    say!("The cluster starts once all of its members have met.");
    say!("If their directories are read-only, then run once: hedgerow found {}", dir.display());
}

pub(crate) async fn found(dir: &std::path::Path) -> anyhow::Result<()> {
    match hedgerow::Administrator::open(dir)?.found().await? {
        true => say!("Founded the cluster. It never needs this again."),
        false => say!("The cluster is founded already."),
    }
    Ok(())
}
