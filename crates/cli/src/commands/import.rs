use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::ensure;
use bytesize::ByteSize;
use hedgerow_import::{Mode, Progress, Report};
use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::arguments::Import;
use crate::output::say;
use crate::signal::stop_requested;

/// Without a terminal, a follower prints its progress this often.
const LINE_INTERVAL: Duration = Duration::from_secs(10);
const REDRAW_INTERVAL: Duration = Duration::from_millis(100);

const STAYS_CLOSED: &str = "the cluster still refuses its clients' writes, until this import is run again or \
                            `hedgerow import --end --into URL` is";

/// Shows an import's progress in one line.
struct Display {
    bar: ProgressBar,
    has_lines: bool,
    shown_at: Instant,
    descent: Descent,
}

/// A time in which what is left to do has not risen.
struct Descent {
    doing: &'static str,
    since: Instant,
    left_then: f64,
}

impl Display {
    fn new(follows: bool) -> Self {
        let style = ProgressStyle::with_template("{wide_msg}").expect("the template is valid");
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        let (has_lines, now) = (follows && !io::stderr().is_terminal(), Instant::now());
        Self {
            bar,
            has_lines,
            shown_at: now,
            descent: Descent { doing: "", since: now, left_then: 0.0 },
        }
    }

    /// By the rate at which what is `left` has fallen since it last rose.
    fn time_left(&mut self, doing: &'static str, left: f64) -> String {
        if self.descent.doing != doing || left >= self.descent.left_then {
            self.descent = Descent { doing, since: Instant::now(), left_then: left };
        }
        let Descent { since, left_then, .. } = self.descent;
        let time =
            Duration::try_from_secs_f64(since.elapsed().as_secs_f64() * left / (left_then - left));
        time.ok()
            .filter(|_| left > 0.0)
            .map_or_else(String::new, |time| format!(", {} left", HumanDuration(time)))
    }

    fn show(&mut self, progress: Progress<'_>) {
        let line = match progress {
            Progress::Done => return self.bar.finish_and_clear(),
            Progress::Notice(notice) => return self.bar.suspend(|| say!("{notice}")),
            Progress::Walking { doing, keys, bytes, fraction } => {
                let bytes =
                    bytes.map_or_else(String::new, |bytes| format!(", {}", ByteSize(bytes)));
                let left = self.time_left(doing, 1.0 - fraction);
                format!("{doing}: {} keys{bytes}, {:.0}%{left}", HumanCount(keys), 100.0 * fraction)
            }
            Progress::Following { changes, bytes, lag, unit } => {
                let (changes, left) =
                    (HumanCount(changes), self.time_left("Following", lag as f64));
                format!(
                    "Following: {changes} changes, {}, {} {unit} behind{left}",
                    ByteSize(bytes),
                    HumanCount(lag)
                )
            }
        };
        if self.shown_at.elapsed() >= if self.has_lines { LINE_INTERVAL } else { REDRAW_INTERVAL } {
            self.shown_at = Instant::now();
            if self.has_lines { say!("{line}") } else { self.bar.set_message(line) }
        }
    }
}

/// A report whose progress is shown.
pub(super) fn new_report(follows: bool) -> Report {
    let mut display = Display::new(follows);
    Report::new(move |progress| display.show(progress))
}

/// Prints it, and fails with the `verdict` if it lists anything. Each such line starts with `prefix`.
pub(super) fn conclude(
    mut report: Report,
    prefix: &str,
    verdict: &'static str,
) -> anyhow::Result<()> {
    report.show(Progress::Done);
    report.summary.iter().for_each(|line| say!("{line}"));
    report.missing.iter().for_each(|what| say!("{prefix}: {what}"));
    ensure!(report.missing.is_empty(), verdict);
    Ok(())
}

/// Sets `stop` at the first Ctrl-C, and ends the process at the second.
fn stop_on_signal(stop: Arc<AtomicBool>) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let first = runtime.block_on(async { stop_requested() })?;
    std::thread::spawn(move || {
        runtime.block_on(async {
            first.await;
            let second = stop_requested();
            stop.store(true, Ordering::Relaxed);
            if let Ok(second) = second {
                second.await;
                eprintln!("error: it was stopped twice, and the cluster may still refuse writes; see `hedgerow import --end`");
                std::process::exit(1);
            }
        })
    });
    Ok(())
}

pub(crate) fn run(arguments: Import) -> anyhow::Result<()> {
    let Import { source, into, replace, follow, verify, end, sentinel_name, sentinel_login, tls } =
        arguments;
    let (mut report, tls) = (new_report(follow), tls.into());
    // An append-only file closes the cluster too, of which the operator must hear.
    if follow || source.as_deref().is_some_and(|it| !verify && !hedgerow_import::is_url(it)) {
        stop_on_signal(report.stop.clone())?;
    }
    let outcome = match source.filter(|_| !end) {
        Some(source) => {
            let mode = match (follow, verify) {
                (true, _) => Mode::Follow,
                (_, true) => Mode::Verify,
                _ => Mode::Copy,
            };
            let import = hedgerow_import::Import {
                source,
                into,
                mode,
                replace,
                primary_name: sentinel_name,
                sentinel_login,
                tls,
            };
            hedgerow_import::run(&import, &mut report)
        }
        None => hedgerow_import::end(&into.unwrap_or_default(), &tls, &mut report),
    };
    let outcome = match outcome {
        Err(error) if !report.has_begun => return Err(error),
        Err(error) if report.is_target_closed => Err(anyhow::anyhow!("{error:#}; {STAYS_CLOSED}")),
        Err(error) if !follow => {
            Err(error.context("the import stopped part way, and must be run again with --replace"))
        }
        outcome => outcome,
    };
    if verify && report.missing.is_empty() {
        report.summary.push("The copy equals the source.".into());
    }
    outcome.and(match verify {
        true => conclude(report, "Differs", "the copy differs from the source"),
        false => conclude(report, "Not copied", "not everything was copied"),
    })
}
