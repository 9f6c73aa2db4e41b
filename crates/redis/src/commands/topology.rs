//! Commands about slots and replicas. Their replies need no state, so sessions and scripts both give them.

use crc_fast::CrcAlgorithm::Crc16Xmodem;

use super::integer;
use crate::error::{CommandError, Outcome};
use crate::resp::Reply;

const SLOTS: u64 = 16_384;

/// What a server that is in no Cluster answers.
pub(crate) fn cluster(name: &str, args: &[&[u8]], reply: &mut Reply) -> Outcome {
    match name {
        "cluster|keyslot" => {
            reply.count((crc_fast::checksum(Crc16Xmodem, hash_tag(args[0])) % SLOTS) as usize)
        }
        "readonly" | "readwrite" => reply.ok(),
        _ => return Err(CommandError::new("ERR This instance has cluster support disabled")),
    }
    Ok(())
}

/// The part of a key that decides its slot.
fn hash_tag(key: &[u8]) -> &[u8] {
    let tag = || {
        let rest = &key[memchr::memchr(b'{', key)? + 1..];
        Some(&rest[..memchr::memchr(b'}', rest)?]).filter(|tag| !tag.is_empty())
    };
    tag().unwrap_or(key)
}

/// WAIT and WAITAOF. Every write that has been answered is already as safe as it can be, so each
/// count is the one that was asked for.
pub(crate) fn wait(args: &[&[u8]], reply: &mut Reply) -> Outcome {
    let (counts, timeout) = args.split_at(args.len() - 1);
    let counts = counts.iter().map(|it| integer(it)).collect::<Result<Vec<_>, _>>()?;
    match integer(timeout[0]) {
        Err(_) => return Err(CommandError::BAD_TIMEOUT),
        Ok(..0) => return Err(CommandError::NEGATIVE_TIMEOUT),
        Ok(_) if counts.len() > 1 => reply.array(counts.len()),
        Ok(_) => {}
    }
    counts.iter().for_each(|&count| reply.integer(count.max(0)));
    Ok(())
}
