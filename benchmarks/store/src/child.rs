//! The runs that need a process of their own, and what they ask of Linux.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use clap::Subcommand;
use rustix::fs::{Advice, fadvise};

use crate::workload::{A_UNIFORM, A_ZIPFIAN, C_UNIFORM, C_ZIPFIAN, Data, Mix};
use crate::{Any, Name, with};

pub const CRAMPED_MIXES: [Mix; 3] = [C_UNIFORM, C_ZIPFIAN, A_ZIPFIAN];

#[derive(Subcommand)]
pub enum Task {
    #[command(hide = true)]
    Write { name: Name, directory: PathBuf },
    #[command(hide = true)]
    Cramped { name: Name, directory: PathBuf, cgroup: PathBuf, bytes: usize },
}

fn command(task: &str, name: Name, directory: &Path, (keys, seconds): (u64, u64)) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([format!("--keys={keys}"), format!("--seconds={seconds}")]);
    command.args([task, &format!("{name:?}")]).arg(directory).stdout(Stdio::piped());
    command
}

/// Has a process update the store, and kills it in the midst of that.
pub fn write_and_die(name: Name, directory: &Path, keys: u64, seconds: u64) {
    let mut child = command("write", name, directory, (keys, seconds)).spawn().unwrap();
    let is_writing = BufReader::new(child.stdout.take().unwrap()).lines().next().is_some();
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(is_writing, "the writer failed");
}

/// The rate of each of [`CRAMPED_MIXES`], in `bytes` of memory, page cache included.
pub fn run_cramped(
    name: Name,
    directory: &Path,
    size: (u64, u64),
    cgroup: &Path,
    bytes: usize,
) -> Vec<f64> {
    let mut child = command("cramped", name, directory, size);
    let output =
        child.arg(cgroup).arg(bytes.to_string()).stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{name:?} failed in {bytes} bytes: {}", output.status);
    String::from_utf8(output.stdout).unwrap().lines().map(|rate| rate.parse().unwrap()).collect()
}

/// Waits until this process's own threads have no more to do.
pub fn wait_until_quiet() {
    let busy = || rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    let (start, pause) = (Instant::now(), Duration::from_millis(100));
    while start.elapsed() < Duration::from_secs(60) {
        let before = busy();
        std::thread::sleep(pause);
        if Duration::try_from(busy() - before).unwrap() < pause / 20 {
            break;
        }
    }
}

impl Task {
    pub fn carry_out(self, data: Data, span: Duration) {
        match self {
            Self::Write { name, directory } => {
                let store = name.open(&directory, None);
                loop {
                    println!("{}", with!(&store, |store| data.run(store, A_UNIFORM, 1, 3 * span)));
                }
            }
            Self::Cramped { name, directory, cgroup, bytes } => {
                confine(&cgroup, bytes, &directory).expect("cannot use the cgroup");
                let store = name.open(&directory, Some(bytes));
                for mix in CRAMPED_MIXES {
                    with!(&store, |store| data.run(store, mix, 1, 2 * span));
                    println!("{}", with!(&store, |store| data.run(store, mix, 1, 3 * span)));
                }
            }
        }
    }
}

/// Joins the cgroup, and reads the store's files anew so that their cache counts against it.
fn confine(cgroup: &Path, bytes: usize, directory: &Path) -> io::Result<()> {
    let limits = ["memory.max", "memory.limit_in_bytes"].map(|name| cgroup.join(name));
    let limit = limits.iter().find(|path| path.exists()).ok_or(io::ErrorKind::NotFound)?;
    fs::write(limit, bytes.to_string())?;
    fs::write(cgroup.join("cgroup.procs"), std::process::id().to_string())?;
    for entry in fs::read_dir(directory)? {
        let mut file = File::open(entry?.path())?;
        file.sync_all()?;
        fadvise(&file, 0, None, Advice::DontNeed)?;
        io::copy(&mut file, &mut io::sink())?;
    }
    Ok(())
}
