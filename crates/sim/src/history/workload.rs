//! What clients do. Every write carries a token of its own, so its effect can be counted.

use rand::RngExt;

/// A list moves on to a new key after this many appends, which keeps each key's history short.
const APPENDS_PER_KEY: u64 = 24;
const LISTS: u64 = 2;

/// One operation of a client.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// `APPEND` of each part; in a `MULTI` block if there are several.
    Append {
        /// The key.
        key: String,
        /// What to append.
        parts: Vec<String>,
    },
    /// `SET` with `PX`.
    SetExpiring {
        /// The key, which starts with `expiring`.
        key: String,
        /// The value.
        token: String,
        /// Its time to live.
        millis: u32,
    },
    /// `GET`.
    Get {
        /// The key.
        key: String,
    },
}

impl Action {
    pub(super) fn key(&self) -> &str {
        let (Self::Append { key, .. } | Self::SetExpiring { key, .. } | Self::Get { key }) = self;
        key
    }

    /// The commands, each of which gets one reply.
    pub(super) fn commands(&self) -> Vec<String> {
        match self {
            Self::Append { key, parts } => {
                let appends = parts.iter().map(|part| format!("APPEND {key} {part}"));
                match parts.len() {
                    1 => appends.collect(),
                    _ => {
                        ["MULTI".into()].into_iter().chain(appends).chain(["EXEC".into()]).collect()
                    }
                }
            }
            Self::SetExpiring { key, token, millis } => {
                vec![format!("SET {key} {token} PX {millis}")]
            }
            Self::Get { key } => vec![format!("GET {key}")],
        }
    }
}

/// Makes actions on a few keys at a time, so that clients contend.
#[derive(Debug, Default)]
pub struct Workload {
    tokens: u64,
}

impl Workload {
    /// The actions that one client pipelines next.
    pub fn burst(&mut self, rng: &mut impl RngExt) -> Vec<Action> {
        let length = if rng.random_bool(0.7) { 1 } else { rng.random_range(2..=5) };
        (0..length).map(|_| self.action(rng)).collect()
    }

    fn action(&mut self, rng: &mut impl RngExt) -> Action {
        let era = self.tokens / (APPENDS_PER_KEY * LISTS);
        let (list, expiring) =
            (format!("list:{era}:{}", rng.random_range(0..LISTS)), format!("expiring:{era}"));
        let mut token = || {
            self.tokens += 1;
            format!("<{}>", self.tokens)
        };
        match rng.random_range(0..20) {
            0..7 => Action::Append { key: list, parts: vec![token()] },
            7..9 => Action::Append { key: list, parts: vec![token(), token()] },
            9 => Action::SetExpiring {
                key: expiring,
                token: token(),
                millis: rng.random_range(1..60),
            },
            10..13 => Action::Get { key: expiring },
            _ => Action::Get { key: list },
        }
    }
}
