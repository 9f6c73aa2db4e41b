use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::LogTime;

/// What a batch costs in memory beyond its commands, so that empty ones count against limits.
const OVERHEAD_BYTES: usize = 64;

/// Commands from one origin. An empty batch only advances log time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Batch {
    pub(crate) time: LogTime,
    /// Each command behind its length, as four bytes, least significant first.
    packed: Bytes,
}

fn split_command(packed: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = packed.split_first_chunk()?;
    rest.split_at_checked(u32::from_le_bytes(*length) as usize)
}

impl Batch {
    /// The space that `command` takes in a batch.
    pub(crate) fn packed_len(command: &[u8]) -> usize {
        size_of::<u32>() + command.len()
    }

    pub(crate) fn new<'a>(time: LogTime, commands: impl Iterator<Item = &'a [u8]> + Clone) -> Self {
        let mut packed = Vec::with_capacity(commands.clone().map(Self::packed_len).sum());
        for command in commands {
            packed.extend((command.len() as u32).to_le_bytes());
            packed.extend_from_slice(command);
        }
        Self { time, packed: packed.into() }
    }

    pub(crate) fn commands(&self) -> impl Iterator<Item = &[u8]> {
        std::iter::successors(split_command(&self.packed), |(_, rest)| split_command(rest))
            .map(|(command, _)| command)
    }

    pub(crate) fn weight(&self) -> usize {
        self.packed.len() + OVERHEAD_BYTES
    }
}
