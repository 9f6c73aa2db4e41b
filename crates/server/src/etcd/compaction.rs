//! Compaction: on request, and by itself on the schedules that etcd has.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_etcd::proto::{CompactionRequest, Done, RevisionRequest};
use hedgerow_etcd::{Error, Op, Revision};
use prost::Message;
use tokio::time::{Instant, sleep};

use super::Server;
use super::caller::Caller;

/// A longer period is still compacted this often.
const INTERVAL_MAX: Duration = Duration::from_hours(1);

/// The revision is noted this many times between two compactions.
const SAMPLES_PER_INTERVAL: u32 = 10;

const INTERVAL_BY_REVISIONS: Duration = Duration::from_mins(5);
const PAUSE_MIN: Duration = Duration::from_millis(10);

/// How much history is kept at least.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    /// All that is no older than this.
    Period(Duration),
    /// This many revisions.
    Revisions(u64),
}

/// When to compact, and to where.
struct Schedule {
    retention: Retention,
    /// The revisions that the member has had, and when.
    samples: VecDeque<(Instant, Revision)>,
    compacted_at: Instant,
}

impl Schedule {
    fn interval(&self) -> Duration {
        match self.retention {
            Retention::Period(period) => period.min(INTERVAL_MAX),
            Retention::Revisions(_) => INTERVAL_BY_REVISIONS,
        }
    }

    /// Takes the latest revision, and returns the one to compact to, if that is due.
    fn observe(&mut self, now: Instant, latest: Revision) -> Option<Revision> {
        let oldest_kept = match self.retention {
            Retention::Period(period) => {
                self.samples.push_back((now, latest));
                let old = self.samples.partition_point(|&(at, _)| now - at >= period);
                self.samples.drain(..old.checked_sub(1)?);
                self.samples[0].1
            }
            Retention::Revisions(count) => latest.saturating_sub_unsigned(count),
        };
        (now - self.compacted_at >= self.interval() && oldest_kept > 0).then_some(oldest_kept)
    }
}

impl Server {
    pub(super) async fn compact(&self, caller: &Caller, request: Bytes) -> Result<Done, Error> {
        let CompactionRequest { revision, physical } = Message::decode(request)?;
        let done = self.ask(Op::Compact, caller, &RevisionRequest { revision }).await?;
        if physical {
            self.until_swept(revision).await;
        }
        Ok(done)
    }

    pub(super) async fn until_swept(&self, revision: Revision) {
        // The server holds a sender, so the channel stays open.
        _ = self.view.gauges.subscribe().wait_for(|it| it.progress.swept >= revision).await;
    }

    /// Every member with a retention does this, so none need lead, and the shortest retention counts.
    pub(super) async fn compact_automatically(&self) {
        let Some(retention) = self.terms.retention else { return };
        let mut schedule =
            Schedule { retention, samples: VecDeque::new(), compacted_at: Instant::now() };
        loop {
            let (now, progress) = (Instant::now(), self.view.gauges.borrow().progress);
            let due =
                schedule.observe(now, progress.revision).filter(|&it| it > progress.compacted);
            if let Some(revision) = due {
                match self
                    .revision(Op::AutoCompact, &Caller::default(), &RevisionRequest { revision })
                    .await
                {
                    Err(error) if error != Error::COMPACTED => {
                        tracing::info!(%error, "cannot compact just now")
                    }
                    _ => schedule.compacted_at = now,
                }
            }
            sleep(PAUSE_MIN.max(schedule.interval() / SAMPLES_PER_INTERVAL)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The minutes at which it compacts and to where, if it looks once a minute and ten revisions pass meanwhile.
    fn compactions(retention: Retention, minutes: u64) -> Vec<(u64, Revision)> {
        let start = Instant::now();
        let mut schedule = Schedule { retention, samples: VecDeque::new(), compacted_at: start };
        let step = |minute| {
            let now = start + Duration::from_mins(minute);
            let revision = schedule.observe(now, 1 + 10 * minute as Revision)?;
            schedule.compacted_at = now;
            Some((minute, revision))
        };
        (0..=minutes).filter_map(step).collect()
    }

    #[test]
    fn a_period_is_kept_whole_and_compacted_once_in_each_or_every_hour() {
        let by_period = |minutes| Retention::Period(Duration::from_mins(minutes));
        assert_eq!(compactions(by_period(30), 90), [(30, 1), (60, 301), (90, 601)]);
        assert_eq!(compactions(by_period(180), 300), [(180, 1), (240, 601), (300, 1201)]);
    }

    #[test]
    fn a_number_of_revisions_is_kept_and_compacted_every_five_minutes() {
        assert_eq!(compactions(Retention::Revisions(65), 17), [(7, 6), (12, 56), (17, 106)]);
    }
}
