//! Forgetting old versions, a little before each batch.

use std::time::Duration;

use hedgerow_machine::{LogTime, Version};

use super::history::{EventId, History, Record};
use super::unless_damaged;
use crate::{Error, Revision, migration};

/// Watchers that keep up are a round trip behind, so what is compacted stays this long for them.
const GRACE: Duration = Duration::from_secs(2);

/// The sweep goes by time and not by batches, so that it takes a small share of a core however many of those come.
/// A step passes an event, or the end of a revision.
const TIME_PER_STEP: Duration = Duration::from_micros(10);

/// One batch does the sweeping of at most this long. An idle cluster makes batches about as often while any is left.
const SWEEP_INTERVAL: Duration = Duration::from_millis(10);

/// How many steps a batch takes, `elapsed` after one that has `added` so many events. It outruns any writer.
fn sweep_steps(version: Version, elapsed: Duration, added: u32) -> u32 {
    let by_time = elapsed.min(SWEEP_INTERVAL).as_micros().div_ceil(TIME_PER_STEP.as_micros());
    let steps = added.saturating_mul(2).saturating_add(by_time as u32);
    migration::sweep_steps(version, added).unwrap_or(steps)
}

impl History {
    pub(super) fn compact(&mut self, revision: Revision, now: LogTime) -> Result<(), Error> {
        let (latest, compaction) = (self.revision(), &mut self.summary.compaction);
        if revision <= compaction.revision {
            return Err(Error::COMPACTED);
        } else if revision > latest {
            return Err(Error::FUTURE_REVISION);
        }
        compaction.revision = revision;
        compaction.rise.get_or_insert((revision, now.after(GRACE)));
        Ok(())
    }

    /// Goes on at `revision` or above, with all before that compacted at once.
    pub(super) fn jump(&mut self, revision: Revision) {
        self.commit();
        let id = self.next_id();
        self.commit();
        let revision = revision.max(id.0);
        self.store(id, &Record::Jump(revision));
        let compaction = &mut self.summary.compaction;
        (self.summary.revision, compaction.revision, compaction.rise) = (revision, revision, None);
        compaction.raise_floor(revision);
    }

    /// `elapsed` is the time since the last batch. It passes no revision from `unfinished` on, which lacks events.
    pub(super) fn sweep(
        &mut self,
        now: LogTime,
        elapsed: Duration,
        version: Version,
        unfinished: Option<Revision>,
    ) {
        let compaction = &mut self.summary.compaction;
        // Watchers wait before an unfinished revision, so their grace starts at its end.
        if let Some((_, due)) =
            compaction.rise.as_mut().filter(|rise| unfinished.is_some_and(|it| it <= rise.0))
        {
            *due = now.after(GRACE);
        }
        if let Some((floor, _)) = compaction.rise.take_if(|(_, due)| *due <= now) {
            compaction.raise_floor(floor);
            let next = compaction.revision;
            compaction.rise = (next > floor).then(|| (next, now.after(GRACE)));
        }
        let floor = compaction.floor;
        for _ in 0..sweep_steps(version, elapsed, std::mem::take(&mut compaction.added)) {
            let id = self.summary.compaction.cursor;
            if id.0 > floor || unfinished.is_some_and(|it| id.0 >= it) {
                break;
            }
            self.summary.compaction.cursor = self.pass(id, floor);
        }
    }

    /// Removes what the event made obsolete, and returns the id that may follow it.
    fn pass(&mut self, id: EventId, floor: Revision) -> EventId {
        let version = match self.record(id) {
            None => return EventId(id.0 + 1, 0),
            Some(Record::Change(version)) => version,
            Some(Record::Jump(revision)) => {
                self.events.delete(&id.address());
                return EventId(revision, 0);
            }
        };
        let previous = version.previous;
        if !version.exists() && id.0 < floor {
            if self.head(version.key) == Some(id) {
                let key = version.key.to_vec();
                self.heads.delete(&key);
                unless_damaged(self.summary.dead.remove(&mut self.order, &key));
            }
            self.forget(id);
        }
        previous.into_iter().for_each(|previous| self.forget(previous));
        EventId(id.0, id.1 + 1)
    }

    fn forget(&mut self, id: EventId) {
        if let Some(weight) = self.version(id).map(|version| version.weight()) {
            self.summary.used_bytes -= weight;
            self.events.delete(&id.address());
        }
    }
}
