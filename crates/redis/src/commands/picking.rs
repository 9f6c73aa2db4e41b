//! Random members, for SRANDMEMBER, HRANDFIELD and ZRANDMEMBER. A count asks for up to that many
//! different ones or, if it is negative, for that many with repeats.

use std::collections::BTreeSet;

use super::Call;
use crate::budget::{cost, memory};
use crate::error::{CommandError, Outcome};
use crate::keyspace::View;

/// For a larger share of the members, it is quicker to list them all than to draw each.
const DRAWN_SHARE_MAX: usize = 3;

impl Call<'_> {
    /// Pays for a walk through all the live members.
    pub(super) fn admit_listing(self, collection: &View<'_>) -> Outcome {
        if collection.has_expired_fields() {
            self.budget.pay_ahead(collection.len(), cost::CHANGE)?;
        }
        self.budget.admit_run(collection.len())
    }

    /// Positions below `len`.
    pub(super) fn pick(mut self, len: usize, count: i64) -> Result<Vec<usize>, CommandError> {
        let size = if len == 0 || count > 0 { len.min(count as usize) } else { -count as usize };
        self.budget.pay_ahead(size, cost::LOOKUP)?;
        self.budget.spend_on_keys(size)?;
        self.budget.gather(size, memory::INDEXED)?;
        if count < 0 {
            return Ok((0..size).map(|_| self.random.below(len)).collect());
        }
        // Floyd's sampling, and then a shuffle.
        let mut chosen = BTreeSet::new();
        for top in len - size..len {
            _ = chosen.insert(self.random.below(top + 1)) || chosen.insert(top);
        }
        let mut chosen = Vec::from_iter(chosen);
        (1..size).for_each(|at| chosen.swap(at, self.random.below(at + 1)));
        Ok(chosen)
    }

    pub(super) fn pick_members<'a>(
        mut self,
        collection: &'a View<'_>,
        count: i64,
    ) -> Result<Vec<&'a [u8]>, CommandError> {
        let size = count.unsigned_abs() as usize;
        let reads = size.saturating_mul(collection.draw_reads());
        if size <= collection.len() / DRAWN_SHARE_MAX
            && reads <= collection.len()
            && !collection.has_expired_fields()
        {
            self.budget.pay_ahead(reads, cost::LOOKUP)?;
            self.budget.spend_on_keys(size)?;
            self.budget.gather(size, memory::INDEXED)?;
            let mut seen = foldhash::HashSet::default();
            let draws = (0..4 * size).map_while(|_| collection.draw(&mut self.random));
            let drawn = Vec::from_iter(draws.filter(|&it| count < 0 || seen.insert(it)).take(size));
            // Where most members are crowded into a few hashes, the others come up again and again.
            if drawn.len() == size {
                return Ok(drawn);
            }
        }
        self.admit_listing(collection)?;
        self.budget.gather(collection.len(), memory::LISTED)?;
        let (positions, all) =
            (self.pick(collection.live_len(), count)?, Vec::from_iter(collection.live_names()));
        Ok(positions.into_iter().filter_map(|at| all.get(at).copied()).collect())
    }
}
