//! What the administrator asks of a member, encoded with postcard. Each question gets one answer.

use std::time::Duration;

use hedgerow_net::{AdminConnection, NetError};
use hedgerow_replica::{Change, Refusal, Warrant};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::introduction::Introduction;
use crate::RequestError;

const REASON_CHARS_MAX: usize = 2000;

/// One request of the administrator.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Question {
    /// Answered with JSON.
    Status,
    /// Under HotStuff, one without a signature is only tried.
    Change(Change, Option<Warrant>),
    Command(Vec<u8>),
    Query(Vec<u8>),
    /// Answered with a [`BackupHeader`](super::backup_file::BackupHeader).
    Backup {
        needs_quorum: bool,
    },
    /// The backup's next chunk, or none at its end.
    Chunk,
    /// Under HotStuff: those that lead on from this epoch.
    EpochChangeProofs(u32),
    /// The signatures on the backup that is under way.
    Attestation,
    /// The founders may start the cluster.
    Found,
    /// The administrator's keys that are older than this connection's are to be refused.
    RevokeOldKeys,
    /// The member is to promise never to apply the command at this position on which it has halted.
    Skip(u64),
    /// A member without settings asks for them. Answered with a [`Welcome`](super::introduction::Welcome).
    Introduce(Introduction),
}

/// Why a question got no answer.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub(super) enum Failure {
    /// Nothing has happened, and asking again may help.
    #[error("{0}")]
    Passing(String),
    #[error("{0}")]
    Final(String),
    /// It may have taken effect.
    #[error("{0}")]
    Unknown(String),
}

pub(super) type Answer = Result<bytes::Bytes, Failure>;

impl From<RequestError> for Failure {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::NotExecuted => Self::Passing(error.to_string()),
            RequestError::OutcomeUnknown => Self::Unknown(error.to_string()),
            _ => Self::Final(error.to_string()),
        }
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Overtaken | Refusal::NoQuorum { .. } => Self::Passing(refusal.to_string()),
            _ => Self::Final(refusal.to_string()),
        }
    }
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("it is plain data")
}

pub(super) async fn receive<T: DeserializeOwned>(
    connection: &mut AdminConnection,
    within: Duration,
) -> Result<T, NetError> {
    Ok(postcard::from_bytes(&connection.receive(within).await?).map_err(std::io::Error::other)?)
}

pub(super) async fn ask(
    connection: &mut AdminConnection,
    question: &Question,
    within: Duration,
) -> Answer {
    let exchange = async {
        connection.send(&encode(question)).await?;
        receive(connection, within).await
    };
    let mut answer =
        exchange.await.unwrap_or_else(|error| Err(Failure::Unknown(error.to_string())));
    // It goes to a terminal, and its member may lie.
    if let Err(Failure::Passing(why) | Failure::Final(why) | Failure::Unknown(why)) = &mut answer {
        *why = why.chars().filter(|it| !it.is_control()).take(REASON_CHARS_MAX).collect();
    }
    answer
}

#[cfg(test)]
mod tests {
    use hedgerow_replica::{Contact, MemberId};

    use super::*;

    #[test]
    fn the_questions_and_answers_of_this_protocol_version_are_pinned() {
        let contact = Contact { id: MemberId(9), name: "a".into(), address: "b".into(), key: None };
        let questions = [
            Question::Status,
            Question::Change(Change::Replace(MemberId(8), contact), None),
            Question::Command(vec![7]),
            Question::Query(vec![7]),
            Question::Backup { needs_quorum: true },
            Question::Chunk,
            Question::EpochChangeProofs(3),
            Question::Attestation,
            Question::Found,
            Question::RevokeOldKeys,
            Question::Skip(4),
        ];
        assert_eq!(
            encode(&questions),
            b"\0\x01\x02\x08\x09\x01a\x01b\0\0\x02\x01\x07\x03\x01\x07\x04\x01\x05\x06\x03\x07\x08\x09\x0a\x04"
        );
        assert_eq!(encode(&Answer::Ok("a".into())), b"\0\x01a");
        let failures = [Failure::Passing, Failure::Final, Failure::Unknown];
        let answers = failures.map(|failure| Answer::Err(failure("b".into())));
        assert_eq!(encode(&answers), b"\x01\0\x01b\x01\x01\x01b\x01\x02\x01b");
    }
}
