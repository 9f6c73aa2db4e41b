//! The member's side of the administrator's connections.

use std::time::{Duration, Instant};

use hedgerow_net::{AdminConnection, NetError};
use hedgerow_replica::{
    Attestation, GroupId, KeyHolder, Operation, Refusal, Reply, SavedCheckpoint,
};
use hedgerow_store::{Checkpoint, Export};
use tokio::sync::oneshot;

use super::backup_file::BackupHeader;
use super::protocol::{Answer, Failure, Question, encode, receive};
use crate::host::{Call, WeakCalls};

/// A backup keeps the store from reusing space, so one that nobody reads is ended.
const SILENCE_MAX: Duration = Duration::from_secs(60);

/// Chunks grow while the next is asked for within this time, and shrink when not, so that no link is
/// too slow for one.
const CHUNK_TIME: Duration = Duration::from_secs(10);
const CHUNK_BYTES_MIN: usize = 64 << 10;
const CHUNK_BYTES_MAX: usize = 4 << 20;

/// Answers the questions of one connection of the administrator's.
pub(crate) struct Service {
    calls: WeakCalls,
    /// The generation of the administrator's key.
    generation: u64,
    hash_key: [u8; 16],
    backup: Option<Box<(Export, Checkpoint)>>,
    attestation: Option<Attestation>,
    chunk_bytes: usize,
    chunk_asked_at: Instant,
}

fn stopped() -> Failure {
    Failure::Unknown("the member has stopped".into())
}

impl Service {
    pub(crate) fn new(calls: WeakCalls, hash_key: [u8; 16]) -> Self {
        Self {
            calls,
            generation: 0,
            hash_key,
            backup: None,
            attestation: None,
            chunk_bytes: CHUNK_BYTES_MIN,
            chunk_asked_at: Instant::now(),
        }
    }

    pub(crate) async fn run(
        mut self,
        mut connection: Box<AdminConnection>,
    ) -> Result<(), NetError> {
        self.generation = connection.generation();
        loop {
            let question = receive(&mut connection, SILENCE_MAX).await?;
            connection.send(&encode(&self.answer(question).await)).await?;
        }
    }

    pub(super) async fn call<T>(
        &self,
        make: impl FnOnce(oneshot::Sender<T>) -> Call,
    ) -> Result<T, Failure> {
        self.calls.ask(make).await.ok_or_else(stopped)
    }

    async fn request(&self, operation: Operation) -> Result<Reply, Failure> {
        Ok(self.calls.request(operation).await.ok_or_else(stopped)??)
    }

    pub(super) async fn submit(&self, operation: Operation) -> Answer {
        match self.request(operation).await? {
            Reply::Machine(reply) => Ok(reply.into()),
            Reply::Refused(refusal) => Err(refusal.into()),
            Reply::Done(_) | Reply::Checkpoint(_) => Ok(Default::default()),
        }
    }

    pub(super) async fn answer(&mut self, question: Question) -> Answer {
        match question {
            Question::Status => {
                let status = self.call(Call::Status).await?;
                Ok(serde_json::to_vec(&status).expect("a status is plain data").into())
            }
            Question::Change(change, warrant) => {
                tracing::info!(?change, "the administrator asks for a change");
                let is_trial = warrant.is_none();
                match self.request(Operation::Change(change, warrant)).await? {
                    Reply::Refused(Refusal::Unsigned) if is_trial => Ok(Default::default()),
                    Reply::Refused(refusal) => Err(refusal.into()),
                    _ => Ok(Default::default()),
                }
            }
            Question::Command(command) => self.submit(Operation::Command(command.into())).await,
            Question::Query(query) => self.submit(Operation::Query(query.into())).await,
            Question::Backup { needs_quorum } => self.begin_backup(needs_quorum).await,
            Question::Attestation => Ok(encode(&self.attestation).into()),
            Question::EpochChangeProofs(after_epoch) => Ok(encode(
                &self.call(|respond| Call::EpochChangeProofs { after_epoch, respond }).await?,
            )
            .into()),
            Question::Chunk => self.next_chunk().await,
            Question::Found => {
                tracing::info!("the administrator lets the cluster be founded");
                self.calls
                    .send(Call::Found(GroupId::ROOT))
                    .map(|()| Default::default())
                    .ok_or_else(stopped)
            }
            Question::Skip(position) => {
                tracing::warn!(position, "the administrator asks to skip a command");
                self.submit(Operation::Skip(position)).await
            }
            Question::Introduce(introduction) => self.welcome(introduction).await,
            Question::RevokeOldKeys => {
                tracing::info!("the administrator revokes its old keys");
                self.submit(Operation::KeyUsed {
                    holder: KeyHolder::Administrator,
                    generation: self.generation,
                })
                .await
            }
        }
    }

    async fn begin_backup(&mut self, needs_quorum: bool) -> Answer {
        if needs_quorum {
            self.submit(Operation::Barrier).await?;
        }
        let Reply::Checkpoint(saved) =
            self.request(Operation::Checkpoint { wants_attestation: needs_quorum }).await?
        else {
            unreachable!("a request for a checkpoint is answered with one")
        };
        let SavedCheckpoint { checkpoint, position, attestation } = *saved;
        self.attestation = attestation;
        let header = BackupHeader { hash_key: self.hash_key, position, bytes: checkpoint.bytes() };
        self.backup = Some((Export::new(checkpoint.clone()), checkpoint).into());
        Ok(encode(&header).into())
    }

    async fn next_chunk(&mut self) -> Answer {
        let mut backup =
            self.backup.take().ok_or(Failure::Final("no backup is under way".into()))?;
        let is_quick =
            std::mem::replace(&mut self.chunk_asked_at, Instant::now()).elapsed() < CHUNK_TIME;
        let bytes = if is_quick { self.chunk_bytes * 2 } else { self.chunk_bytes / 2 };
        let bytes = bytes.clamp(CHUNK_BYTES_MIN, CHUNK_BYTES_MAX);
        self.chunk_bytes = bytes;
        let read = move || {
            let ((export, checkpoint), mut chunk) = (&mut *backup, Vec::new());
            while chunk.is_empty() && !export.is_done() {
                chunk = export.next_chunk(checkpoint, &[], bytes)?;
            }
            Ok::<_, hedgerow_store::Error>((backup, chunk))
        };
        let read = tokio::task::spawn_blocking(read).await.map_err(|_| stopped())?;
        let (backup, chunk) = read.map_err(|damage| Failure::Final(damage.to_string()))?;
        self.backup = Some(backup);
        Ok(chunk.into())
    }
}
