//! A short form of a value, which is the same whatever server has encoded it.
//!
//! Of a consumer group it has the position, and which consumer has which entry. The rest differs even between a primary and
//! its own replicas: the times, the counts of reads and deliveries, and the consumers that have nothing.

use hedgerow_redis::rdb::{self, FileError, Part, Record};
use xxhash_rust::xxh3::Xxh3;

use super::builder::kind_of;

/// Times to live that are this near each other are the same.
const TOLERANCE_MILLIS: i64 = 2000;

/// The bytes in which a HyperLogLog caches its count.
const CACHED_COUNT: std::ops::Range<usize> = 8..16;

/// See the module.
pub(super) struct Fingerprint {
    /// The date by the clock of its server.
    now: i64,
    /// `None` for a key that is not there.
    kind: Option<&'static str>,
    parts: u64,
    /// The sum of the parts' hashes, so that their order does not count.
    sum: u128,
    expiring_fields: i64,
    /// The sum of what those have left.
    fields_millis: i128,
    /// What the key has left, if it expires.
    millis_left: Option<i64>,
    /// Why it cannot be compared, or be the same.
    pub(super) trouble: Option<String>,
}

impl Fingerprint {
    pub(super) fn new(now: i64, millis_left: Option<i64>) -> Self {
        Self {
            now,
            kind: None,
            parts: 0,
            sum: 0,
            expiring_fields: 0,
            fields_millis: 0,
            millis_left,
            trouble: None,
        }
    }

    pub(super) fn add_payload(&mut self, payload: &[u8]) {
        let read = rdb::read_payload(payload, |record| {
            if let Record::Part(part) = record {
                self.add(part);
            }
            Ok::<_, FileError>(())
        });
        self.trouble =
            self.trouble.take().or(read.err().map(|why| format!("its dump cannot be read: {why}")));
    }

    pub(super) fn add(&mut self, part: Part<'_>) {
        let mut hasher = Xxh3::new();
        let mut hash = |words: &[&[u8]]| {
            for word in words {
                hasher.update(&word.len().to_le_bytes());
                hasher.update(word);
            }
        };
        match part {
            Part::Foreign(lack) => return self.trouble = Some(lack.into()),
            Part::Field { date: Some(date), .. } if date < self.now => return,
            Part::String(value)
                if value.starts_with(b"HYLL") && value.len() >= CACHED_COUNT.end =>
            {
                hash(&[&value[..CACHED_COUNT.start], &value[CACHED_COUNT.end..]])
            }
            Part::String(value) | Part::Member(value) => hash(&[value]),
            Part::Element(element) => hash(&[&self.parts.to_le_bytes(), element]),
            // Adding zero makes the two zeros alike.
            Part::Scored { name, score } => hash(&[name, &(score + 0.0).to_le_bytes()]),
            Part::Field { name, value, date } => {
                hash(&[name, value, &[date.is_some().into()]]);
                self.expiring_fields += i64::from(date.is_some());
                self.fields_millis +=
                    date.map_or(0, |date| i128::from(date) - i128::from(self.now));
            }
            Part::Entry { id, words } => {
                hash(&[id.to_string().as_bytes()]);
                words.iter().for_each(|word| hash(&[word]));
            }
            Part::History { last_id, .. } => hash(&[last_id.to_string().as_bytes()]),
            Part::Group { name, last_id, .. } => {
                hash(&[b"group", name, last_id.to_string().as_bytes()])
            }
            Part::Consumer { .. } => return,
            Part::Pending { group, consumer, id, .. } => {
                hash(&[b"pending", group, consumer, id.to_string().as_bytes()])
            }
        }
        (self.kind, self.parts) = (Some(kind_of(part)), self.parts + 1);
        self.sum = self.sum.wrapping_add(hasher.digest128());
    }

    /// How the `copy` differs from this, if it does.
    pub(super) fn difference(&self, copy: &Self) -> Option<String> {
        let is_ending = |it: &Self| it.millis_left.is_some_and(|left| left < TOLERANCE_MILLIS);
        let show =
            |left: Option<i64>| left.map_or("never".into(), |left| format!("in {} s", left / 1000));
        let expire_alike = match (self.millis_left, copy.millis_left) {
            (Some(ours), Some(theirs)) => ours.abs_diff(theirs) <= TOLERANCE_MILLIS as u64,
            (ours, theirs) => ours == theirs,
        };
        let fields_tolerance = i128::from(TOLERANCE_MILLIS) * i128::from(self.expiring_fields);
        Some(match (self.trouble.as_ref().or(copy.trouble.as_ref()), self.kind, copy.kind) {
            (Some(trouble), ..) => trouble.clone(),
            (_, None, None) => return None,
            (_, None, _) | (_, _, None) if is_ending(self) || is_ending(copy) => return None,
            (_, _, None) => "the copy lacks it".into(),
            (_, None, _) => "only the copy has it".into(),
            (_, Some(ours), Some(theirs)) if ours != theirs => {
                format!("it is a {ours}, and in the copy a {theirs}")
            }
            _ if self.sum != copy.sum => "its value differs".into(),
            _ if !expire_alike => format!(
                "it expires {}, and in the copy {}",
                show(self.millis_left),
                show(copy.millis_left)
            ),
            _ if (self.fields_millis - copy.fields_millis).abs() > fields_tolerance => {
                "its fields expire at other times".into()
            }
            _ => return None,
        })
    }
}
