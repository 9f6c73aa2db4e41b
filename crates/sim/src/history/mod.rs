//! What clients asked and were told, whether simulated or on real sockets, and its checks.

mod checks;
mod linearizability;
#[cfg(test)]
mod tests;
mod workload;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use redis_protocol::resp2::decode::decode;
use redis_protocol::resp2::types::OwnedFrame as Frame;

pub use self::workload::{Action, Workload};
use crate::Violation;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Outcome {
    /// No reply came, or one that said so.
    Unknown,
    NotExecuted,
    /// The length after an append.
    Appended(usize),
    Done,
    Got(Option<String>),
    /// A reply that does not fit its command.
    Garbled(String),
}

#[derive(Clone, Debug)]
struct Operation {
    connection: usize,
    action: Action,
    called: Duration,
    returned: Duration,
    outcome: Outcome,
}

impl Operation {
    fn succeeded(&self) -> bool {
        !matches!(self.outcome, Outcome::Unknown | Outcome::NotExecuted)
    }
}

#[derive(Debug, Default)]
struct Conversation {
    unparsed: Vec<u8>,
    /// For each reply to come, the operation that it ends, if any.
    expected: VecDeque<Option<usize>>,
}

/// A record of clients' operations. All times must come from one clock.
#[derive(Debug, Default)]
pub struct History {
    operations: Vec<Operation>,
    conversations: BTreeMap<usize, Conversation>,
    stray_reply: Option<String>,
}

impl History {
    /// Records that `actions` are about to be sent on `connection`, and returns their bytes.
    pub fn call(&mut self, connection: usize, actions: Vec<Action>, now: Duration) -> Vec<u8> {
        let conversation = self.conversations.entry(connection).or_default();
        let mut bytes = Vec::new();
        for action in actions {
            let commands = action.commands();
            conversation.expected.extend(commands[1..].iter().map(|_| None));
            conversation.expected.push_back(Some(self.operations.len()));
            bytes.extend(commands.iter().flat_map(|command| command.bytes().chain(*b"\r\n")));
            let (called, returned, outcome) = (now, Duration::MAX, Outcome::Unknown);
            self.operations.push(Operation { connection, action, called, returned, outcome });
        }
        bytes
    }

    /// Records bytes that came on `connection`, and returns whether it now awaits no more.
    pub fn receive(&mut self, connection: usize, bytes: &[u8], now: Duration) -> bool {
        let Conversation { unparsed, expected } = self.conversations.entry(connection).or_default();
        unparsed.extend_from_slice(bytes);
        while let Some((frame, length)) = decode(unparsed).expect("replies are valid RESP") {
            unparsed.drain(..length);
            match (expected.pop_front(), frame) {
                (Some(Some(index)), frame) => {
                    let operation = &mut self.operations[index];
                    (operation.outcome, operation.returned) =
                        (outcome(&operation.action, frame), now);
                }
                (Some(None), Frame::SimpleString(_)) => {}
                (_, frame) => {
                    self.stray_reply = Some(format!("{frame:?} on connection {connection}"))
                }
            }
        }
        expected.is_empty()
    }

    /// How many operations have succeeded.
    pub fn successes(&self) -> usize {
        self.operations.iter().filter(|operation| operation.succeeded()).count()
    }

    /// Whether every operation on `connection` has succeeded.
    pub fn all_succeeded_on(&self, connection: usize) -> bool {
        self.operations.iter().filter(|op| op.connection == connection).all(Operation::succeeded)
    }

    /// A read of every key. [`History::check`] needs these to succeed after all else has ended.
    pub fn final_reads(&self) -> Vec<Action> {
        let keys: BTreeSet<_> = self.operations.iter().map(|op| op.action.key()).collect();
        keys.into_iter().map(|key| Action::Get { key: key.to_owned() }).collect()
    }

    /// Checks durability, each connection's order, and linearizability.
    pub fn check(&self) -> Result<(), Violation> {
        if let Some(reply) = &self.stray_reply {
            return Err(Violation::Order(format!("no command explains {reply}")));
        }
        let mut by_key = BTreeMap::<&str, Vec<&Operation>>::new();
        for operation in &self.operations {
            if let Outcome::Garbled(reply) = &operation.outcome {
                return Err(Violation::Order(format!("{:?} got {reply}", operation.action)));
            }
            by_key.entry(operation.action.key()).or_default().push(operation);
        }
        for (key, operations) in by_key {
            if key.starts_with("expiring") {
                linearizability::check_expiring(key, &operations)?;
            } else if key == Action::QUEUE {
                checks::each_token_is_taken_once(
                    checks::final_list(key, &operations)?,
                    &operations,
                )?;
            } else {
                let list = checks::final_list(key, &operations)?;
                checks::each_write_counts_as_told(list, &operations)?;
                linearizability::check_list(key, list, &operations)?;
                checks::connections_keep_their_order(&operations)?;
            }
        }
        Ok(())
    }
}

/// The tokens within a reply, in the order of the numbers before them.
fn join_tokens(frame: &Frame) -> String {
    let (mut frames, mut parts) = (vec![frame], Vec::new());
    while let Some(frame) = frames.pop() {
        match frame {
            Frame::Array(items) => frames.extend(items),
            Frame::BulkString(part) => parts.push(String::from_utf8_lossy(part)),
            _ => {}
        }
    }
    parts.sort();
    parts.iter().filter_map(|part| Some(&part[part.find('<')?..])).collect()
}

fn outcome(action: &Action, frame: Frame) -> Outcome {
    match (action, &frame) {
        (_, Frame::Error(text)) if text.starts_with("CLUSTERDOWN ") => Outcome::NotExecuted,
        // The churn kills its own scripts, which is no failure of the cluster's.
        (Action::Churn(_), Frame::Error(text)) if text.starts_with("ERR Script killed") => {
            Outcome::Done
        }
        (_, Frame::Error(text)) if text.starts_with("ERR Script killed") => Outcome::NotExecuted,
        (_, Frame::Error(text)) if text.starts_with("OOM ") => Outcome::NotExecuted,
        (_, Frame::Error(text)) if text.starts_with("EXECABORT ") && text.contains("OOM ") => {
            Outcome::NotExecuted
        }
        (_, Frame::Error(text)) if text.starts_with("UNKNOWN ") => Outcome::Unknown,
        (Action::Append { .. }, &Frame::Integer(length)) => Outcome::Appended(length as usize),
        (Action::Append { parts, .. }, Frame::Array(replies)) if replies.len() == parts.len() => {
            outcome(action, replies[parts.len() - 1].clone())
        }
        (Action::SetExpiring { .. }, Frame::SimpleString(_)) => Outcome::Done,
        (Action::Push(_), Frame::Integer(_)) | (Action::Churn(_), _) => Outcome::Done,
        (Action::Pop(_), Frame::Null) => Outcome::Got(None),
        (Action::Pop(_) | Action::Get { .. }, Frame::Array(_)) => {
            Outcome::Got(Some(join_tokens(&frame)))
        }
        (Action::Get { .. }, Frame::Null) => Outcome::Got(None),
        (Action::Get { .. }, Frame::BulkString(value)) => {
            Outcome::Got(Some(String::from_utf8_lossy(value).into_owned()))
        }
        _ => Outcome::Garbled(format!("{frame:?}")),
    }
}
