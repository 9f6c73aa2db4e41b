//! Removing keys that are damaged on every member from the machine's tables.

use hedgerow_machine::{LostHashes, StateMachine, unless_damaged};

use crate::protocol::TablePart;

/// Removes all the `parts` before it tells the machine, which may then read all that is left.
pub(super) fn give_up(machine: &mut dyn StateMachine, parts: &[&TablePart]) {
    for (name, table) in machine.tables() {
        let spans = Vec::from_iter(parts.iter().filter(|it| it.table == name).map(|it| it.span));
        if !spans.is_empty() {
            unless_damaged(table.discard(&spans));
        }
    }
    let lost =
        parts.iter().map(|it| LostHashes { table: it.table.clone(), hashes: it.span.hashes() });
    let lost = Vec::from_iter(lost);
    for LostHashes { table, hashes } in &lost {
        let hashes = format!("{:016x} to {:016x}", hashes.start(), hashes.end());
        tracing::error!(table, hashes, "keys are lost, since no member has a good copy of them");
    }
    machine.on_loss(&lost);
}
