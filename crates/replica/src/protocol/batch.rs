use bytes::Bytes;
use hedgerow_consensus::Digest;
use hedgerow_machine::LogTime;
use serde::{Deserialize, Serialize};

use super::packing;

/// What a batch costs in memory beyond its commands, so that empty ones count against limits.
const OVERHEAD_BYTES: usize = 64;

/// One entry of a batch.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Command<B> {
    /// Bytes for the state machine.
    Machine(B),
    /// An encoded [`Control`](super::Control).
    Control(B),
}

impl<B> Command<B> {
    pub(crate) fn map<'a, T>(&'a self, convert: impl FnOnce(&'a B) -> T) -> Command<T> {
        match self {
            Self::Machine(bytes) => Command::Machine(convert(bytes)),
            Self::Control(bytes) => Command::Control(convert(bytes)),
        }
    }

    fn bytes(&self) -> &B {
        let (Self::Machine(bytes) | Self::Control(bytes)) = self;
        bytes
    }
}

/// Commands from one origin. An empty batch only advances log time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Batch {
    pub(crate) time: LogTime,
    /// The commands, [packed](packing), with the flag on each control command.
    packed: Bytes,
}

impl Batch {
    /// The space that `command` takes in a batch.
    pub(crate) fn packed_len(command: &Command<Bytes>) -> usize {
        packing::HEADER_BYTES + command.bytes().len()
    }

    pub(crate) fn new<'a>(
        time: LogTime,
        commands: impl Iterator<Item = &'a Command<Bytes>> + Clone,
    ) -> Self {
        let mut packed = Vec::with_capacity(commands.clone().map(Self::packed_len).sum());
        for command in commands {
            packing::push(&mut packed, matches!(command, Command::Control(_)), command.bytes());
        }
        Self { time, packed: packed.into() }
    }

    pub(crate) fn commands(&self) -> impl Iterator<Item = Command<&[u8]>> {
        packing::items(&self.packed).map(|(is_control, bytes)| match is_control {
            true => Command::Control(bytes),
            false => Command::Machine(bytes),
        })
    }

    /// The commands, each sharing the memory of the batch.
    pub(crate) fn unpack(&self) -> impl Iterator<Item = Command<Bytes>> {
        self.commands().map(|command| command.map(|bytes| self.packed.slice_ref(bytes)))
    }

    pub(crate) fn digest(&self) -> Digest {
        let time = self.time.as_micros().to_le_bytes();
        blake3::Hasher::new().update(&time).update(&self.packed).finalize().into()
    }

    /// What the batch counts as against limits on memory.
    pub(crate) fn weight(&self) -> usize {
        self.packed.len() + OVERHEAD_BYTES
    }
}
