//! What operators are told of the requests that workers answer. None of it is replicated.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::memory::Identity;

/// A list of words or keys is cut to this many, and each of them to this size, as in Redis.
const WORDS_MAX: usize = 32;
const WORD_BYTES_MAX: usize = 128;

/// What a request is, in brief.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RequestSummary {
    /// Its name, which anybody who can read the member's status sees.
    pub command: String,
    /// The keys that it names, for the member's log.
    pub keys: Vec<Vec<u8>>,
    /// Whether writers of its keys wait for it.
    pub reserves_keys: bool,
    /// The user who may see its `words`.
    pub owner: Option<u32>,
    /// Its name and arguments, as its client sent them.
    pub words: Vec<Vec<u8>>,
}

impl RequestSummary {
    /// Many keys, and long ones, are cut short.
    pub fn new(command: impl Into<String>, keys: &[impl AsRef<[u8]>]) -> Self {
        Self { command: command.into(), keys: abridge(keys, "keys"), ..Self::default() }
    }

    /// Lets one user see the request's words, which are cut short like its keys.
    pub fn shown_to(self, owner: u32, words: &[impl AsRef<[u8]>]) -> Self {
        Self { owner: Some(owner), words: abridge(words, "arguments"), ..self }
    }
}

fn abridge(words: &[impl AsRef<[u8]>], noun: &str) -> Vec<Vec<u8>> {
    let shorten = |word: &[u8]| match word.split_at_checked(WORD_BYTES_MAX) {
        Some((kept, rest @ [_, ..])) => {
            [kept, format!("... ({} more bytes)", rest.len()).as_bytes()].concat()
        }
        _ => word.to_vec(),
    };
    let kept = if words.len() > WORDS_MAX { WORDS_MAX - 1 } else { words.len() };
    let rest = (kept < words.len()).then(|| format!("... ({} more {noun})", words.len() - kept));
    words[..kept]
        .iter()
        .map(|it| shorten(it.as_ref()))
        .chain(rest.map(String::into_bytes))
        .collect()
}

/// One request that has taken long, or was large.
#[derive(Clone, Debug)]
pub struct SlowRequest {
    /// The log gives later ones higher numbers.
    pub id: u64,
    /// When it began, or was left to a worker.
    pub began: SystemTime,
    /// From then until its reply.
    pub duration: Duration,
    /// Its size or that of its reply, in a log of large ones.
    pub bytes: usize,
    /// What it was.
    pub summary: RequestSummary,
    /// Who sent it.
    pub client: Identity,
}

/// A member's latest slow requests.
#[derive(Debug)]
pub struct SlowLog(Mutex<Contents>);

/// What the lock guards.
#[derive(Debug)]
struct Contents {
    requests: VecDeque<Arc<SlowRequest>>,
    next_id: u64,
    threshold: Duration,
    length: usize,
}

impl Default for SlowLog {
    fn default() -> Self {
        Self(
            Contents {
                requests: VecDeque::new(),
                next_id: 0,
                threshold: Self::THRESHOLD,
                length: Self::LENGTH,
            }
            .into(),
        )
    }
}

impl SlowLog {
    /// By default, quicker requests are not kept.
    pub const THRESHOLD: Duration = Duration::from_millis(10);
    /// How many are kept by default.
    pub const LENGTH: usize = 128;

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().expect("no holder of the lock panics")
    }

    /// Changes which requests count as slow, and how many are kept.
    pub fn set_limits(&self, threshold: Duration, length: usize) {
        let mut contents = self.contents();
        contents.threshold = threshold;
        contents.length = length;
        contents.requests.truncate(length);
    }

    /// Keeps a request, if it was slow and has a user who may see it.
    pub fn record(&self, request: SlowRequest) {
        let is_slow = request.duration >= self.contents().threshold;
        if is_slow && request.summary.owner.is_some() {
            self.keep(request);
        }
    }

    /// Keeps a request, however quick.
    pub fn keep(&self, request: SlowRequest) {
        let Contents { requests, next_id, length, .. } = &mut *self.contents();
        requests.push_front(SlowRequest { id: *next_id, ..request }.into());
        requests.truncate(*length);
        *next_id += 1;
    }

    /// That user's requests, the latest first.
    pub fn of_user(&self, user: u32) -> Vec<Arc<SlowRequest>> {
        self.contents()
            .requests
            .iter()
            .filter(|it| it.summary.owner == Some(user))
            .cloned()
            .collect()
    }

    /// Forgets that user's requests.
    pub fn reset(&self, user: u32) {
        self.contents().requests.retain(|it| it.summary.owner != Some(user));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_cut_short_only_beyond_the_limits() {
        let (fitting, long) = ("x".repeat(128), "x".repeat(130));
        assert_eq!(abridge(&[&fitting; 32], "keys"), [fitting.as_bytes(); 32]);
        let cut = abridge(&[&long; 33], "keys");
        assert_eq!(cut[30], format!("{fitting}... (2 more bytes)").as_bytes());
        assert_eq!(cut[31..], [b"... (2 more keys)"]);
    }

    #[test]
    fn the_log_keeps_the_latest_slow_requests_and_shows_each_only_to_its_user() {
        let log = SlowLog::default();
        let record = |id: u64, millis| {
            log.record(SlowRequest {
                id,
                began: SystemTime::UNIX_EPOCH,
                bytes: 0,
                duration: Duration::from_millis(millis),
                summary: RequestSummary::default().shown_to(id as u32 % 2, &["KEYS"]),
                client: Identity::default(),
            });
        };
        (0..200).for_each(|id| record(id, 10));
        record(201, 9);
        log.reset(0);
        assert!(log.of_user(0).is_empty());
        assert!(log.of_user(1).iter().map(|it| it.id).eq((73..200).rev().step_by(2)));
    }
}
