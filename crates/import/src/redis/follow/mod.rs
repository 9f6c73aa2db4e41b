//! Following a Redis as its replica, until the cut-over.
//!
//! An *attempt* lasts while the source's primaries stay the same and connected. The next goes on from the positions that the
//! target has noted, and copies a primary anew only if that cannot resume its stream there.

mod follower;
mod replica;
mod spool;

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use hedgerow_redis::DATABASES;

use self::follower::{Applied, Follower, Resharded};
use self::replica::Position;
use super::content::says_absent;
use super::libraries::Libraries;
use super::link::{Link, Words};
use super::mirror::{self, Members, Mirror};
use super::server::{self, Info};
use super::topology::{Primary, Topology};
use super::{Importer, PAGE, files, lifetime};
use crate::{
    Address, Fatal, Import, Progress, QUICK_TIMEOUT, Quoted, RETRY_PAUSE, Report, TIMEOUT, Tls,
};

/// How often the primaries are asked how far they are, and whether they still are primaries.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// An idle follower notices within this that it should stop.
const IDLE_PAUSE: Duration = Duration::from_millis(10);

pub(super) fn run(
    sources: Vec<Address>,
    targets: Vec<Address>,
    import: &Import,
    report: &mut Report,
) -> anyhow::Result<()> {
    // Many clients' URLs end with the first database's number, and mean nothing by it.
    let names_other_database =
        [&sources, &targets].iter().any(|it| it[0].db.is_some_and(|db| db != 0));
    ensure!(!names_other_database, "--follow copies every database, so its URLs can name none");
    let (mut topology, mut target) =
        (Topology::new(sources, import), Link::open_any(&targets, &import.tls)?);
    server::check_target(&mut target)?;
    let mut primaries = topology.primaries()?;
    let (source, is_new) = (&mut primaries[0].link, !mirror::is_closed(&mut target)?);
    let info = Info::read(source)?;
    server::check_source(source, &info, true, report)?;
    if is_new && !import.replace {
        files::ensure_vacant(&mut target, 0..DATABASES)?;
        Libraries::read(source, &mut target, report)?.ensure_none_is_left_out(&target)?;
        // The functions come with the data, even if the source would not list them.
        report.missing.clear();
    }
    server::list_besides_keys(source, &mut target, report)?;
    report.announce_missing();
    let skew = lifetime::skew(source, &mut target)?.unwrap_or(0);
    let mirror = Mirror::begin(
        target,
        Some(Members { addresses: targets, tls: &import.tls }),
        skew,
        report,
    )?;
    let mut following =
        Following { topology, mirror, tls: &import.tls, applied: Applied::default() };
    if following.mirror.has_forgotten_doubts() {
        following.mirror.forget_all(report)?;
    }
    match following.until_stopped(primaries, report) {
        Ok(ends) => following.cut_over(ends, report),
        // Nothing has been written, so the target is left as it was.
        Err(error) if is_new && following.mirror.is_untouched() => {
            report.has_begun = following.mirror.end(report).is_err();
            Err(error)
        }
        Err(error) => Err(error),
    }
}

/// Gives the positions in a form for people.
fn describe(mirror: &Mirror<'_>) -> String {
    let offsets = mirror
        .positions()
        .into_values()
        .filter_map(|text| Some(Position::decode(&text)?.offset.to_string()));
    match &Vec::from_iter(offsets)[..] {
        [only] => format!("offset {only}"),
        offsets => format!("the offsets {}", offsets.join(", ")),
    }
}

pub(crate) fn end(targets: &[Address], tls: &Tls, report: &mut Report) -> anyhow::Result<()> {
    let mut target = Link::open_any(targets, tls)?;
    server::check_target(&mut target)?;
    if !mirror::is_closed(&mut target)? {
        report.summary.push("No import follows another server, so clients can write.".into());
        return Ok(());
    }
    let mut mirror = Mirror::begin(target, None, 0, report)?;
    if mirror.is_whole() {
        report.summary.push(format!(
            "The copy has the source's writes up to {}. Clients can write.",
            describe(&mirror)
        ));
    } else {
        report.missing.push("any number of keys, since the copy was not whole".into());
    }
    if mirror.has_forgotten_doubts() {
        report.missing.push("the latest writes to more keys than could be noted".into());
    }
    mirror.give_up_doubted(report)?;
    mirror.end(report)
}

/// A primary whose stream has been drained, and what it said of itself before.
struct End {
    primary: Primary,
    info: Info,
}

/// An import that follows.
struct Following<'a> {
    topology: Topology<'a>,
    mirror: Mirror<'a>,
    tls: &'a Tls,
    applied: Applied,
}

impl Following<'_> {
    fn until_stopped(
        &mut self,
        first: Vec<Primary>,
        report: &mut Report,
    ) -> anyhow::Result<Vec<End>> {
        let mut primaries = Ok(first);
        loop {
            let is_last = report.is_stopping();
            match primaries.and_then(|primaries| self.attempt(primaries, report)) {
                Ok(ends) => return Ok(ends),
                Err(error) if is_last => return Err(error.context("cannot drain the source")),
                Err(error) => report.bear(error)?,
            }
            std::thread::sleep(RETRY_PAUSE);
            primaries = self.topology.primaries();
        }
    }

    fn attempt(
        &mut self,
        primaries: Vec<Primary>,
        report: &mut Report,
    ) -> anyhow::Result<Vec<End>> {
        let names = Vec::from_iter(primaries.iter().map(Primary::name));
        if !self.mirror.positions().keys().all(|name| names.contains(name)) {
            self.mirror.forget_all(report)?;
        }
        self.mirror.expect_primaries(names.len());
        let start = |(at, primary)| Follower::start(primary, at == 0, &self.mirror, self.tls);
        let mut followers =
            primaries.into_iter().enumerate().map(start).collect::<Result<Vec<_>, _>>()?;
        let error = match self.follow(&mut followers, report) {
            Ok(infos) => {
                return Ok(followers
                    .into_iter()
                    .zip(infos)
                    .map(|(it, info)| End { primary: it.primary, info })
                    .collect());
            }
            Err(error) if error.is::<Fatal>() || error.is::<Resharded>() => error,
            Err(error) => followers
                .into_iter()
                .try_for_each(|it| it.drain(&mut self.mirror, report))
                .err()
                .unwrap_or(error),
        };
        if error.is::<Resharded>() {
            self.mirror.forget_all(report)?;
        }
        Err(error)
    }

    /// Returns once it has been stopped, and has applied all that the primaries had by then. Those said this.
    fn follow(
        &mut self,
        followers: &mut [Follower],
        report: &mut Report,
    ) -> anyhow::Result<Vec<Info>> {
        let (mut looked_at, mut is_in_step, mut last_words) = (None::<Instant>, false, None);
        loop {
            let before = self.applied.bytes;
            for follower in followers.iter_mut() {
                let Applied { changes, bytes } = follower.step(&mut self.mirror, report)?;
                self.applied = Applied {
                    changes: self.applied.changes + changes,
                    bytes: self.applied.bytes + bytes,
                };
            }
            if report.is_stopping() && last_words.is_none() {
                if !self.mirror.is_whole() {
                    report.ensure_not_stopped()?;
                }
                last_words = Some(followers.iter_mut().map(|it| self.look(it)?).collect::<Result<
                    Vec<_>,
                    _,
                >>(
                )?);
            } else if last_words.is_none()
                && looked_at.is_none_or(|at| at.elapsed() >= LOOK_INTERVAL)
            {
                for follower in followers.iter_mut() {
                    self.look(follower)?
                        .map_or_else(|error| report.notice(format!("Waiting: {error:#}")), drop);
                }
                looked_at = Some(Instant::now());
            }
            let lag = followers.iter().map(Follower::lag).sum::<Option<u64>>();
            if let Some(lag) = lag {
                report.show(Progress::Following {
                    changes: self.applied.changes,
                    bytes: self.applied.bytes,
                    lag,
                    unit: "bytes",
                });
            }
            if lag == Some(0) {
                if let Some(infos) = last_words {
                    return Ok(infos);
                } else if !std::mem::replace(&mut is_in_step, true) {
                    report.say_in_step(&describe(&self.mirror));
                }
            }
            if self.applied.bytes == before {
                std::thread::park_timeout(IDLE_PAUSE);
            }
        }
    }

    /// Fails if the server is no longer the one to follow. The inner error says that it cannot tell how far it is just now.
    fn look(&mut self, follower: &mut Follower) -> anyhow::Result<anyhow::Result<Info>> {
        let primary = &mut follower.primary;
        if primary.link.is_broken
            && let Ok(link) = Link::open(&primary.address, self.tls)
        {
            primary.link = link;
        }
        primary.link.set_timeout(QUICK_TIMEOUT)?;
        self.topology.confirm(primary)?;
        let (info, address) = (Info::read(&mut primary.link), primary.address.clone());
        // The stream's connection may not have shown yet that another server has taken the address.
        ensure!(
            info.iter().all(|it| follower.is_in_history(it.get("master_replid"))),
            "{address} has begun another history"
        );
        Ok(info.and_then(|info| {
            ensure!(!info.has_lost_primary(), "{address} is a replica that has lost its primary");
            follower.source_offset = Some(
                info.get("master_repl_offset")
                    .parse()
                    .context("the source does not tell its offset")?,
            );
            Ok(info)
        }))
    }

    fn cut_over(mut self, mut ends: Vec<End>, report: &mut Report) -> anyhow::Result<()> {
        self.mirror.ensure_connected(report)?;
        self.mirror.remove_doubted()?;
        for End { primary, .. } in &mut ends {
            primary.link.set_timeout(TIMEOUT)?;
            self.copy_doubted(primary, report)?;
        }
        server::list_besides_keys(&mut ends[0].primary.link, &mut self.mirror.link, report)?;
        let position = describe(&self.mirror);
        self.mirror.end(report)?;
        report.summary.push(format!("Ended at {position}. Clients can write to the cluster."));
        for End { mut primary, info } in ends {
            if Info::read(&mut primary.link).is_ok_and(|latest| latest.has_writes_since(&info)) {
                report.missing.push(format!(
                    "what was written to {} after that: its writers had not stopped",
                    primary.address
                ));
            }
        }
        Ok(())
    }

    /// Copies them by the ordinary commands, now that they no longer change.
    fn copy_doubted(&mut self, primary: &mut Primary, report: &mut Report) -> anyhow::Result<()> {
        let names =
            Words::from_iter(self.mirror.doubted().filter(|name| primary.covers(name)).cloned());
        for (db, page) in
            (0..DATABASES).flat_map(|db| names.chunks(PAGE).map(move |page| (db, page)))
        {
            match primary.link.try_select(db)? {
                None => {
                    self.mirror.link.select(db)?;
                    Importer::new(&mut primary.link, &mut self.mirror.link, report)
                        .copy_keys(page.to_vec(), db)?;
                }
                Some(why) if says_absent(&why) => {}
                Some(why) => report.missing.extend(
                    page.iter().map(|key| format!("any {} in database {db}: {why}", Quoted(key))),
                ),
            }
        }
        Ok(())
    }
}
