use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::process::Signal;

use super::Lab;
use crate::load::{Endpoint, Load};
use crate::report::Table;
use crate::statistics::{median, millis};
use crate::usage::Usage;
use crate::{Cluster, Frame, Outcome, Process, RedisClient, free_ports, wait_until};

const MILLION: u64 = 1_000_000;
const FLOOD_SECONDS: u32 = 20;
const POLL: Duration = Duration::from_millis(20);

/// Gives a Valkey that many keys or members.
type Fill = fn(&Valkey, u64) -> anyhow::Result<()>;

/// A lone server, which loads the file in `home` if there is one.
struct Valkey {
    port: u16,
    _process: Process,
}

impl Valkey {
    fn start(home: &Path) -> anyhow::Result<Self> {
        let (port, mut server) = (free_ports(1)?[0], Command::new("valkey-server"));
        server
            .args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", "", "--dir"])
            .arg(home);
        let valkey = Self { port, _process: Process::spawn(&mut server, &home.join("log"))? };
        wait_until("Valkey has loaded its file", || {
            matches!(valkey.call(&["DBSIZE"]), Ok(Frame::Integer(_))).then_some(())
        })?;
        Ok(valkey)
    }

    fn call(&self, words: &[&str]) -> std::io::Result<Frame> {
        RedisClient::connect(self.port)?.call(words)
    }

    fn fill_with_keys(&self, keys: u64) -> anyhow::Result<()> {
        Load::fill(Endpoint::Redis(self.port), keys)
    }

    fn fill_with_one_set(&self, members: u64) -> anyhow::Result<()> {
        let script =
            "for i = ARGV[1], ARGV[1] + 999999 do redis.call('sadd', 'set', 'member:' .. i) end";
        let mut firsts = (0..members).step_by(MILLION as usize);
        Ok(firsts.try_for_each(|first| {
            self.call(&["EVAL", script, "0", &first.to_string()]).map(drop)
        })?)
    }
}

fn importer(
    lab: &Lab,
    cluster: &Cluster,
    arguments: &[&str],
    log: &Path,
) -> anyhow::Result<Process> {
    let into = format!("--into=redis://127.0.0.1:{}", cluster.redis_ports[0]);
    Process::spawn(Command::new(&lab.binary).args(["import", &into]).args(arguments), log)
}

/// What one import of a file has taken.
struct Taken {
    seconds: f64,
    peak_mib: f64,
}

fn import_file(lab: &Lab, members: usize, home: &Path) -> anyhow::Result<Taken> {
    let (cluster, log, start) = (lab.start(members)?, home.join("import.log"), Instant::now());
    let mut process =
        importer(lab, &cluster, &[&home.join("dump.rdb").display().to_string()], &log)?;
    let mut peak_mib = 0.0;
    // A process that has ended has no memory to show.
    while let Ok(usage) = Usage::of(&process) {
        peak_mib = usage.peak_mib;
        std::thread::sleep(POLL);
    }
    ensure!(
        process.exit_status()?.success(),
        "the import has failed: {}",
        std::fs::read_to_string(log)?
    );
    Ok(Taken { seconds: start.elapsed().as_secs_f64(), peak_mib })
}

/// Importing an RDB file into a cluster, beside one Valkey that loads it.
pub fn files(lab: &Lab) -> anyhow::Result<Outcome> {
    let mut table = Table::new([
        "RDB file",
        "Valkey's start",
        "Into three members",
        "Into one",
        "Importer's memory",
    ]);
    let rows: [(&str, u64, Fill); 3] = [
        ("1M keys", MILLION, Valkey::fill_with_keys),
        ("10M keys", 10 * MILLION, Valkey::fill_with_keys),
        ("One set of 10M members", 10 * MILLION, Valkey::fill_with_one_set),
    ];
    for (name, count, fill) in rows {
        lab.note(name);
        let home = tempfile::tempdir()?;
        let source = Valkey::start(home.path())?;
        fill(&source, count)?;
        source.call(&["SAVE"])?;
        drop(source);
        let (mut three, mut one, mut theirs) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..lab.rounds {
            let start = Instant::now();
            let loaded = Valkey::start(home.path())?;
            theirs.push(start.elapsed().as_secs_f64());
            drop(loaded);
            three.push(import_file(lab, 3, home.path())?);
            one.push(import_file(lab, 1, home.path())?);
        }
        let (peak_mib, theirs) =
            (three.iter().map(|it| it.peak_mib).fold(0.0, f64::max), median(theirs));
        let show = |taken: Vec<Taken>| {
            let seconds = median(taken.iter().map(|it| it.seconds));
            format!("{seconds:.1} s, {:.2} times", seconds / theirs)
        };
        table.push([
            name.into(),
            format!("{theirs:.1} s"),
            show(three),
            show(one),
            format!("{peak_mib:.0} MiB"),
        ]);
    }
    Ok(Outcome::real("Importing files", table))
}

/// How long a write takes from a source under full load to its copy, and how long the cut-over pauses writes.
pub fn following(lab: &Lab) -> anyhow::Result<Outcome> {
    let mut table = Table::new([
        "Unpipelined",
        "Members",
        "Source's writes a second",
        "Median lag",
        "Longest lag",
        "Cut-over",
    ]);
    let zadd = "ZADD set __rand_int__ __rand_int__";
    for (command, members) in [
        ("SET key:__rand_int__ 12345678", 3),
        ("LPUSH list:__rand_int__ 12345678", 3),
        (zadd, 3),
        (zadd, 1),
    ] {
        lab.note(command);
        let (home, cluster) = (tempfile::tempdir()?, lab.start(members)?);
        let (source, log) = (Valkey::start(home.path())?, home.path().join("import.log"));
        let follower = importer(
            lab,
            &cluster,
            &[&format!("redis://127.0.0.1:{}", source.port), "--follow"],
            &log,
        )?;
        wait_until("the follower is in step", || {
            std::fs::read_to_string(&log).ok()?.contains("In step").then_some(())
        })?;

        let mut flood = Command::new("valkey-benchmark");
        flood
            .args(["-p", &source.port.to_string(), "-c", "50", "-r", "1000000", "-l", "-q"])
            .args(command.split(' '));
        let (before, start) = (commands_processed(&source)?, Instant::now());
        let flood = Process::spawn(&mut flood, &home.path().join("flood.log"))?;
        let (mut copy, mut lags) = (cluster.client(members - 1)?, Vec::new());
        while start.elapsed().as_secs() < FLOOD_SECONDS.into() {
            let (mark, sent) = (source.call(&["INCR", "mark"])?, Instant::now());
            wait_until("the mark has come", || has_mark(&mut copy, &mark).then_some(()))?;
            lags.push(millis(sent.elapsed()));
            std::thread::sleep(5 * POLL);
        }
        let rate = (commands_processed(&source)? - before) as f64 / start.elapsed().as_secs_f64();

        drop(flood);
        let stopped = Instant::now();
        follower.signal(Signal::INT)?;
        wait_until("the copy takes writes", || copy.set("open", "yes").ok())?;
        let (pause, longest) =
            (millis(stopped.elapsed()), lags.iter().copied().fold(0.0, f64::max));
        let name = command.split(' ').next().unwrap_or(command);
        table.push([
            name.into(),
            members.to_string(),
            format!("{:.0}k", rate / 1e3),
            format!("{:.0} ms", median(lags)),
            format!("{longest:.0} ms"),
            format!("{pause:.0} ms"),
        ]);
    }
    Ok(Outcome::real("Following Valkey", table))
}

fn has_mark(copy: &mut RedisClient, mark: &Frame) -> bool {
    let Frame::Integer(mark) = mark else { return false };
    copy.call(&["GET", "mark"])
        .is_ok_and(|reply| reply == Frame::BulkString(mark.to_string().into()))
}

fn commands_processed(source: &Valkey) -> anyhow::Result<u64> {
    let Frame::BulkString(info) = source.call(&["INFO", "stats"])? else {
        anyhow::bail!("Valkey has refused INFO")
    };
    let info = String::from_utf8(info)?;
    Ok(info
        .lines()
        .find_map(|line| line.strip_prefix("total_commands_processed:"))
        .context("INFO has no count")?
        .parse()?)
}
