use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::LogTime;

/// What a batch costs in memory beyond its commands, so that empty ones count against limits.
const OVERHEAD_BYTES: usize = 64;

const IS_CONTROL: u32 = 1 << 31;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Command<B> {
    Machine(B),
    /// An encoded [`Control`](crate::control::Control).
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
    /// Each command behind its length, as four bytes, least significant first. The top bit
    /// marks a control command.
    packed: Bytes,
}

fn split_command(packed: &[u8]) -> Option<(Command<&[u8]>, &[u8])> {
    let (header, rest) = packed.split_first_chunk()?;
    let header = u32::from_le_bytes(*header);
    let (bytes, rest) = rest.split_at_checked((header & !IS_CONTROL) as usize)?;
    let kind = if header & IS_CONTROL == 0 { Command::Machine } else { Command::Control };
    Some((kind(bytes), rest))
}

impl Batch {
    /// The space that `command` takes in a batch.
    pub(crate) fn packed_len(command: &Command<Bytes>) -> usize {
        size_of::<u32>() + command.bytes().len()
    }

    pub(crate) fn new<'a>(
        time: LogTime,
        commands: impl Iterator<Item = &'a Command<Bytes>> + Clone,
    ) -> Self {
        let mut packed = Vec::with_capacity(commands.clone().map(Self::packed_len).sum());
        for command in commands {
            let flag = if matches!(command, Command::Control(_)) { IS_CONTROL } else { 0 };
            packed.extend((command.bytes().len() as u32 | flag).to_le_bytes());
            packed.extend_from_slice(command.bytes());
        }
        Self { time, packed: packed.into() }
    }

    pub(crate) fn commands(&self) -> impl Iterator<Item = Command<&[u8]>> {
        std::iter::successors(split_command(&self.packed), |(_, rest)| split_command(rest))
            .map(|(command, _)| command)
    }

    /// The commands, to go into other batches.
    pub(crate) fn unpack(&self) -> impl Iterator<Item = Command<Bytes>> {
        self.commands().map(|command| command.map(|bytes| self.packed.slice_ref(bytes)))
    }

    pub(crate) fn weight(&self) -> usize {
        self.packed.len() + OVERHEAD_BYTES
    }
}
