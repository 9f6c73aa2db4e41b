//! What a server says of itself, and what it holds beside keys and functions.

use std::collections::BTreeMap;

use anyhow::{bail, ensure};

use super::link::{Answer, Lenient, Link, words};
use crate::{Address, Quoted, Report, Tls};

/// The rules of a user whom nothing restricts. Which of them show depends on the release.
const OPEN_RULES: [&str; 8] =
    ["on", "nopass", "sanitize-payload", "skip-sanitize-payload", "~*", "&*", "alldbs", "+@all"];

/// The reply to `INFO`.
pub(super) struct Info(BTreeMap<String, String>);

impl Info {
    pub(super) fn read(link: &mut Link) -> anyhow::Result<Self> {
        let text = link.call(words!["INFO"])?.text();
        let fields = text.lines().filter_map(|line| line.split_once(':'));
        Ok(Self(fields.map(|(name, value)| (name.into(), value.into())).collect()))
    }

    /// Empty if there is no such field.
    pub(super) fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    /// How many keys each database is said to have. Some servers leave this out, or count late.
    pub(super) fn sizes(&self) -> BTreeMap<usize, u64> {
        let read = |(name, figures): (&String, &String)| {
            let keys = figures.split(',').find_map(|it| it.strip_prefix("keys="))?;
            Some((name.strip_prefix("db")?.parse().ok()?, keys.parse().ok().filter(|&it| it > 0)?))
        };
        self.0.iter().filter_map(read).collect()
    }

    pub(super) fn is_of_sentinel(&self) -> bool {
        [self.get("redis_mode"), self.get("server_mode")].contains(&"sentinel")
    }

    pub(super) fn has_lost_primary(&self) -> bool {
        self.get("role") == "slave" && self.get("master_link_status") != "up"
    }

    pub(super) fn is_in_cluster(&self) -> bool {
        self.get("cluster_enabled") == "1"
    }

    /// Whether the server has counted a write since it said `before`, in any database. Expiry is none.
    pub(super) fn has_writes_since(&self, before: &Self) -> bool {
        // A save sets it to zero.
        const WRITES: &str = "rdb_changes_since_last_save";
        ![before.get(WRITES), "0"].contains(&self.get(WRITES))
    }

    fn is_of_hedgerow(&self) -> bool {
        !self.get("hedgerow_version").is_empty()
    }
}

pub(super) fn check_target(target: &mut Link) -> anyhow::Result<()> {
    let is_hedgerow = Info::read(target)?.is_of_hedgerow();
    ensure!(is_hedgerow, "{} is not Hedgerow; name a member with --into", target.name);
    Ok(())
}

/// A sentinel or a server that is loading would pass for an empty one.
pub(super) fn check_source(
    source: &Link,
    info: &Info,
    replaces: bool,
    report: &mut Report,
) -> anyhow::Result<()> {
    let name = &source.name;
    // Copying a server onto itself would delete each key before reading it.
    ensure!(!info.is_of_hedgerow(), "{name} is Hedgerow, whose data moves with `hedgerow backup`");
    ensure!(
        !info.is_of_sentinel(),
        "{name} is a sentinel, which has no keys; import the primary that it watches, or give --follow"
    );
    ensure!(info.get("loading") != "1", "{name} is still loading its data; wait until it is done");
    if info.get("role") == "slave" {
        let primary = format!("{}:{}", info.get("master_host"), info.get("master_port"));
        ensure!(
            !info.is_in_cluster(),
            "{name} is a replica in a Cluster; import its primary, {primary}"
        );
        if info.has_lost_primary() {
            // It may never have had its primary's data, and would then empty the target.
            ensure!(
                !replaces,
                "{name} is a replica that is not in step with {primary}, so the copy could lose \
                 what it has yet to get; import the primary, or promote the replica first"
            );
            report.missing.push(format!(
                "any newer data on {primary}: {name} is its replica, and is not in step with it"
            ));
        }
    }
    Ok(())
}

/// The names in a reply to `ACL LIST` that one can log in as, or that restrict anonymous clients.
fn logins(list: &impl Lenient) -> Vec<String> {
    let login = |line: String| {
        let ["user", name, rules @ ..] = &Vec::from_iter(line.split(' '))[..] else { return None };
        let is_open = *name == "default"
            && rules.contains(&"nopass")
            && rules.iter().all(|rule| OPEN_RULES.contains(rule));
        (rules.contains(&"on") && !is_open).then(|| name.to_string())
    };
    list.items().iter().map(Lenient::text).filter_map(login).collect()
}

/// A user counts as carried over once the target has one of its name.
fn list_users(source: &mut Link, target: &mut Link, report: &mut Report) -> anyhow::Result<()> {
    let theirs = match source.inquire(words!["ACL", "LIST"])? {
        Answer::Reply(list) => logins(&list),
        // Redis 5 has one password, and hosted services often hide the command.
        Answer::UnknownCommand => Vec::from_iter(source.user.clone()),
        Answer::Refusal(why) => {
            report.missing.push(format!("any users, which the source would not show: {why}"));
            return Ok(());
        }
    };
    let ours = logins(&target.call(words!["ACL", "LIST"])?);
    for name in theirs.iter().filter(|name| !ours.contains(name)) {
        let name = Quoted(name.as_bytes());
        report.missing.push(format!("the user {name}: copy it with `hedgerow user load DIR URL`"));
    }
    Ok(())
}

/// The lines of an ACL file for all users.
pub(crate) fn users_of(addresses: &[Address], tls: &Tls) -> anyhow::Result<Vec<u8>> {
    let mut source = Link::open_any(addresses, tls)?;
    ensure!(
        !Info::read(&mut source)?.is_of_sentinel(),
        "{} is a sentinel; name its primary",
        source.name
    );
    match source.inquire(words!["ACL", "LIST"])? {
        Answer::Reply(list) => {
            Ok(Vec::from_iter(list.items().iter().map(Lenient::bytes)).join(&b'\n'))
        }
        Answer::UnknownCommand => bail!(
            "{} has no users; `hedgerow user add DIR default` sets its one password",
            source.name
        ),
        Answer::Refusal(why) => bail!("{} refused ACL LIST: {why}", source.name),
    }
}

/// Lists the users that the target lacks, and the source's search indexes.
pub(super) fn list_besides_keys(
    source: &mut Link,
    target: &mut Link,
    report: &mut Report,
) -> anyhow::Result<()> {
    list_users(source, target, report).and_then(|()| list_indexes(source, report))
}

/// The search modules keep their indexes outside of the keys.
fn list_indexes(source: &mut Link, report: &mut Report) -> anyhow::Result<()> {
    match source.inquire(words!["FT._LIST"])? {
        Answer::Reply(names) => report.missing.extend(names.items().iter().map(|name| {
            format!("the search index {}: Hedgerow has no modules", Quoted(&name.bytes()))
        })),
        Answer::UnknownCommand => {}
        Answer::Refusal(why) => {
            report
                .missing
                .push(format!("any search indexes, which the source would not show: {why}"));
        }
    }
    Ok(())
}
