//! LCS: the longest common subsequence of two strings.

use super::Call;
use super::words::{integer, keyword};
use crate::budget::{Budget, check_copy};
use crate::error::{CommandError, Outcome};
use crate::keyspace::Database;
use crate::resp::Reply;

/// Bytes that are consecutive in both strings.
struct Run {
    starts: [usize; 2],
    len: usize,
}

pub(super) fn lcs(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let refusal = |_| CommandError::new("ERR The specified keys must contain string values");
    let value = |key| db.string(key, call.now).map(Option::unwrap_or_default).map_err(refusal);
    let (a, b) = (value(call.args[0])?, value(call.args[1])?);
    let [mut wants_len, mut wants_runs, mut with_run_len] = [false; 3];
    let (mut run_len_min, mut options) = (0, call.args[2..].iter());
    while let Some(option) = options.next() {
        match &keyword(option)[..] {
            b"LEN" => wants_len = true,
            b"IDX" => wants_runs = true,
            b"WITHMATCHLEN" => with_run_len = true,
            b"MINMATCHLEN" => run_len_min = integer(options.next().ok_or(CommandError::SYNTAX)?)?,
            _ => return Err(CommandError::SYNTAX),
        }
    }
    if wants_len && wants_runs {
        let clash = "ERR If you want both the length and indexes, please just use IDX.";
        return Err(CommandError::new(clash));
    }
    pay_for_table((a.len() + 1) * (b.len() + 1), call.budget)?;
    let (a, b) = (a.whole(), b.whole());
    let mut runs = common_runs(&a, &b);
    let total = runs.iter().map(|run| run.len).sum();

    if wants_len {
        reply.count(total);
    } else if wants_runs {
        runs.retain(|run| run.len as i64 >= run_len_min);
        reply.map(2);
        reply.bulk("matches");
        reply.array(runs.len());
        runs.iter().for_each(|run| describe(run, with_run_len, reply));
        reply.bulk("len");
        reply.count(total);
    } else {
        let pieces: Vec<_> = runs.iter().rev().map(|run| &a[run.starts[0]..][..run.len]).collect();
        reply.bulk(pieces.concat());
    }
    Ok(())
}

fn describe(run: &Run, with_len: bool, reply: &mut Reply) {
    reply.array(2 + usize::from(with_len));
    for start in run.starts {
        reply.array(2);
        reply.count(start);
        reply.count(start + run.len - 1);
    }
    if with_len {
        reply.count(run.len);
    }
}

fn pay_for_table(cells: usize, budget: &Budget) -> Outcome {
    if check_copy([cells.saturating_mul(size_of::<u32>())]).is_err() {
        return Err(CommandError::new(
            "ERR Insufficient memory, transient memory for LCS exceeds proto-max-bulk-len",
        ));
    }
    budget.gather(cells, size_of::<u32>())?;
    budget.spend(cells)
}

/// The runs of one longest subsequence, last first, with ties broken as Redis breaks them.
fn common_runs(a: &[u8], b: &[u8]) -> Vec<Run> {
    let width = b.len() + 1;
    let mut longest = vec![0u32; (a.len() + 1) * width];
    for (i, j) in (1..=a.len()).flat_map(|i| (1..=b.len()).map(move |j| (i, j))) {
        let at = i * width + j;
        longest[at] = match a[i - 1] == b[j - 1] {
            true => longest[at - width - 1] + 1,
            false => longest[at - width].max(longest[at - 1]),
        };
    }

    let (mut runs, mut i, mut j) = (Vec::<Run>::new(), a.len(), b.len());
    while i > 0 && j > 0 {
        if a[i - 1] == b[j - 1] {
            let len = runs.pop_if(|run| run.starts == [i, j]).map_or(1, |run| run.len + 1);
            (i, j) = (i - 1, j - 1);
            runs.push(Run { starts: [i, j], len });
        } else if longest[(i - 1) * width + j] > longest[i * width + j - 1] {
            i -= 1;
        } else {
            j -= 1;
        }
    }
    runs
}
