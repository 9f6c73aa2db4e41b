//! Finding the spans of hashes in which two tables differ, one *window* at a time.
//!
//! Both ends hash every record of the window under a secret key. A span's *fingerprint* is the sum of those. The
//! sender tells fingerprints, and the receiver answers with a verdict on each: the span is equal, or is to be sent, or is
//! to be split in four and compared again. So the bytes that pass grow with the differences, and barely with the table.
//!
//! Only 32 bits of each fingerprint are told, and the fourth part's follows from the others. At the end both ends
//! compare the whole 64-bit sum of all spans that seemed equal, which shows if any did so by chance.

use std::hash::Hasher;
use std::ops::ControlFlow;

use siphasher::sip::SipHasher13;

use crate::trie::Trie;
use crate::{Damage, Error, Span};

const PART_BITS: u32 = 2;
const PARTS: usize = 1 << PART_BITS;
const VERDICTS_PER_BYTE: usize = 4;

/// A receiver that has more keys than this in a window has all of it sent.
const KEYS_MAX: usize = 512 << 10;

/// Splitting a span that is no larger than this would cost more than sending it.
const SENT_BYTES_MAX: u64 = 48;

/// The answer to a window's fingerprint from a receiver that has no key there, nor in any later window. No verdicts
/// are encoded like it.
pub(super) const NO_MORE_KEYS: &[u8] = &[u8::MAX];

/// What the receiver finds of a span.
#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Equal,
    Send,
    Split,
}

/// The sums over all records of the window up to one.
#[derive(Clone, Copy, Default)]
struct Totals {
    keys: u64,
    bytes: u64,
    sum: u64,
}

/// One end's state in the comparison of one window.
pub(super) struct Comparison {
    /// Each record's hash, and the totals up to and including it.
    records: Vec<(u64, Totals)>,
    /// Whether it has stopped reading short of the window's end.
    is_partial: bool,
    /// The spans that await a verdict, or their parts' fingerprints, with the sender's own.
    open: Vec<(Span, u32)>,
    /// The spans that are to be sent.
    pub(super) differing: Vec<Span>,
    pub(super) equal_sum: u64,
    /// The blocks that could not be read. Their keys count as missing.
    pub(super) damage: Vec<Damage>,
}

impl Comparison {
    /// Reads the sender's window.
    pub(super) fn of_sender(trie: &Trie, window: Span, salt: u64) -> Self {
        let mut comparison = Self::read(trie, window, salt, usize::MAX);
        comparison.open = vec![(window, comparison.fingerprint(window))];
        comparison
    }

    /// Reads the receiver's window, and returns its answer to the sender's `fingerprint` of that.
    pub(super) fn of_receiver(
        trie: &Trie,
        window: Span,
        salt: u64,
        fingerprint: u32,
    ) -> (Self, Vec<u8>) {
        let mut comparison = Self::read(trie, window, salt, KEYS_MAX);
        comparison.open = vec![(window, fingerprint)];
        let answer = comparison.judge();
        (comparison, answer)
    }

    fn read(trie: &Trie, window: Span, salt: u64, keys_max: usize) -> Self {
        let mut keyed = SipHasher13::new_with_key(&trie.image.shape().hash_key);
        keyed.write_u64(salt);
        let (mut records, mut damage, mut totals) = (Vec::new(), Vec::new(), Totals::default());
        let flow = trie.inspect(&window.hashes(), &mut |found| {
            match found {
                Ok(record) => {
                    let mut hasher = keyed;
                    hasher.write_u64(record.key.len() as u64);
                    hasher.write(record.key);
                    hasher.write(record.value);
                    totals.keys += 1;
                    totals.bytes += (record.key.len() + record.value.len()) as u64;
                    totals.sum = totals.sum.wrapping_add(hasher.finish());
                    records.push((record.hash, totals));
                }
                Err(found) => damage.push(found),
            }
            if records.len() + damage.len() > keys_max {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        // A damaged record goes with all that share its hash, so those must count as missing too.
        let is_partial = flow.is_break()
            || damage
                .iter()
                .any(|it| records.binary_search_by_key(&it.span.first, |record| record.0).is_ok());
        Self { records, is_partial, open: Vec::new(), differing: Vec::new(), equal_sum: 0, damage }
    }

    fn totals(&self, span: Span) -> Totals {
        let up_to =
            |end: usize| end.checked_sub(1).map_or(Totals::default(), |last| self.records[last].1);
        let before = up_to(self.records.partition_point(|&(hash, _)| hash < span.first));
        let through = up_to(self.records.partition_point(|&(hash, _)| hash <= span.last()));
        Totals {
            keys: through.keys - before.keys,
            bytes: through.bytes - before.bytes,
            sum: through.sum.wrapping_sub(before.sum),
        }
    }

    pub(super) fn fingerprint(&self, span: Span) -> u32 {
        self.totals(span).sum as u32
    }

    /// Whether every span has its verdict.
    pub(super) fn is_settled(&self) -> bool {
        self.open.is_empty()
    }

    /// The receiver's verdicts on the open spans, as its answer.
    fn judge(&mut self) -> Vec<u8> {
        let verdicts = Vec::from_iter(self.open.iter().map(|&(span, theirs)| {
            let Totals { keys, bytes, sum } = self.totals(span);
            // The sender's fingerprint of a span without keys is zero.
            let is_worth_splitting =
                keys > 1 && bytes > SENT_BYTES_MAX && theirs != 0 && can_split(span);
            match is_worth_splitting {
                _ if self.is_partial => Verdict::Send,
                _ if sum as u32 == theirs => Verdict::Equal,
                true => Verdict::Split,
                false => Verdict::Send,
            }
        }));
        self.follow(&verdicts);
        let pack = |four: &[Verdict]| four.iter().rev().fold(0, |byte, &it| byte << 2 | it as u8);
        verdicts.chunks(VERDICTS_PER_BYTE).map(pack).collect()
    }

    /// Leaves open only the spans that are to be split.
    fn follow(&mut self, verdicts: &[Verdict]) {
        for (open, verdict) in std::mem::take(&mut self.open).into_iter().zip(verdicts) {
            match verdict {
                Verdict::Equal => {
                    self.equal_sum = self.equal_sum.wrapping_add(self.totals(open.0).sum)
                }
                Verdict::Send => self.differing.push(open.0),
                Verdict::Split => self.open.push(open),
            }
        }
    }

    /// The sender takes an `answer`, and returns the fingerprints for the receiver to [refine](Self::refine) by.
    pub(super) fn on_answer(&mut self, answer: &[u8]) -> Result<Vec<u8>, Error> {
        let unpack = |(at, &(span, _)): (usize, &(Span, u32))| match answer
            .get(at / VERDICTS_PER_BYTE)?
            >> (2 * (at % VERDICTS_PER_BYTE))
            & 3
        {
            0 => Some(Verdict::Equal),
            1 => Some(Verdict::Send),
            2 if can_split(span) => Some(Verdict::Split),
            _ => None,
        };
        let verdicts: Option<Vec<_>> = self.open.iter().enumerate().map(unpack).collect();
        self.follow(&verdicts.ok_or(Error::BadTransfer("an answer cannot be decoded"))?);
        // A receiver splits only spans in which it has two keys.
        if self.open.len() > KEYS_MAX / 2 || self.differing.len() > PARTS * KEYS_MAX {
            return Err(Error::BadTransfer("an answer splits too many spans"));
        }
        let parts = self
            .open
            .iter()
            .flat_map(|&(span, _)| (0..PARTS).map(move |digit| span.part(PART_BITS, digit)));
        self.open = parts.map(|part| (part, self.fingerprint(part))).collect();
        let told = self.open.chunks(PARTS).flat_map(|parts| &parts[..PARTS - 1]);
        Ok(told.flat_map(|(_, fingerprint)| fingerprint.to_le_bytes()).collect())
    }

    /// The receiver takes the `fingerprints` of the open spans' parts, and returns its answer.
    pub(super) fn refine(&mut self, fingerprints: &[u8]) -> Result<Vec<u8>, Error> {
        let (told, rest) = fingerprints.as_chunks();
        if told.len() != self.open.len() * (PARTS - 1) || !rest.is_empty() {
            return Err(Error::BadTransfer("its fingerprints do not fit the comparison"));
        }
        for ((span, mut last), told) in
            std::mem::take(&mut self.open).into_iter().zip(told.chunks(PARTS - 1))
        {
            for (digit, fingerprint) in told.iter().copied().map(u32::from_le_bytes).enumerate() {
                self.open.push((span.part(PART_BITS, digit), fingerprint));
                last = last.wrapping_sub(fingerprint);
            }
            self.open.push((span.part(PART_BITS, PARTS - 1), last));
        }
        Ok(self.judge())
    }
}

fn can_split(span: Span) -> bool {
    span.bits + PART_BITS <= u64::BITS
}
