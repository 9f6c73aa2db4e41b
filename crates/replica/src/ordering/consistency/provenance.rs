//! Keeping across restarts how this member has come by its state.
//!
//! Two members outvote a third only if each has computed its state itself. A member that forgot whether it had taken
//! a peer's snapshot could be no witness after a restart.

use hedgerow_consensus::{LogPosition, WriteId};

use crate::ordering::services::Services;
use crate::protocol::{Provenance, Record};

/// This member's [`Provenance`], and what its log has of it.
#[derive(Default)]
pub(crate) struct ProvenanceLog {
    pub(super) current: Provenance,
    logged: Option<Logged>,
}

/// The latest record.
#[derive(Clone, Copy)]
struct Logged {
    provenance: Provenance,
    write: WriteId,
}

impl ProvenanceLog {
    /// Where the log does not rule it out, the checkpoint at `checkpointed` counts as a peer's snapshot.
    pub(crate) fn recover(logged: Option<Provenance>, checkpointed: LogPosition) -> Self {
        let current = match logged {
            Some(known) if !known.is_copying => known,
            Some(before) => Provenance {
                computed_since: before.computed_since.max(checkpointed),
                is_copy: true,
                is_copying: false,
                ..before
            },
            None => Provenance { computed_since: checkpointed, ..Provenance::default() },
        };
        Self { current, logged: None }
    }

    /// Logs any change. Returns whether the disk has the current provenance.
    pub(super) fn sync(&mut self, services: &mut Services) -> bool {
        if self.logged.is_none_or(|it| it.provenance != self.current) {
            let write = services.log(&Record::Provenance(self.current));
            self.logged = Some(Logged { provenance: self.current, write });
        }
        self.logged.is_some_and(|it| services.journal.is_synced(it.write))
    }

    pub(super) fn log_live_records(&self, services: &mut Services) {
        self.logged.inspect(|it| _ = services.log(&Record::Provenance(it.provenance)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_counts_as_a_copy_only_if_the_log_does_not_know_better() {
        let known = Provenance { computed_since: 2, agreed_until: 5, ..Provenance::default() };
        let recovered = |logged| ProvenanceLog::recover(logged, 9).current;
        assert_eq!(recovered(Some(known)), known);
        assert_eq!(recovered(None).computed_since, 9);
        assert_eq!(
            recovered(Some(Provenance { is_copying: true, ..known })),
            Provenance { computed_since: 9, is_copy: true, ..known }
        );
    }
}
