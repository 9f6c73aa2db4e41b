//! The metadata of the store's checkpoint, which is all the replicated state that is not in tables.
//!
//! ```text
//! format stamp (16) | length u32 | cluster version | manifest | the machine's snapshot
//! ```
//!
//! The length covers the version and the manifest. The version comes first and keeps its form, so
//! that any release can tell whether it may read on.

use std::io::{self, Read};

use hedgerow_disk::Format;
use hedgerow_machine::Version;

use super::codec::encode;
use super::manifest::Manifest;
use super::migration::ManifestV1;

const FORMAT: Format = Format { magic: *b"HEDGESNP", version: 2 };
const FORMAT_1: Format = Format { version: 1, ..FORMAT };

/// Why a manifest was not read.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ManifestError {
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    #[error("it is of cluster version {0}")]
    UnknownVersion(Version),
}

/// All that comes before the machine's snapshot.
pub(crate) fn metadata_header(manifest: &Manifest) -> Vec<u8> {
    let encoded = encode(&(manifest.control_state.membership.version, manifest));
    [&FORMAT.stamp()[..], &(encoded.len() as u32).to_le_bytes(), &encoded].concat()
}

/// Reads up to the machine's snapshot, unless the checkpoint is of a version beyond `supported`.
pub(crate) fn read_manifest(
    metadata: &mut impl Read,
    supported: Version,
) -> Result<Manifest, ManifestError> {
    let mut stamp = [0; Format::BYTES];
    metadata.read_exact(&mut stamp)?;
    let is_format_1 = stamp == FORMAT_1.stamp();
    if !is_format_1 {
        FORMAT.check(&stamp, "its metadata").map_err(io::Error::other)?;
    }
    let mut length = [0; 4];
    metadata.read_exact(&mut length)?;
    let mut encoded = Vec::new();
    metadata.take(u32::from_le_bytes(length).into()).read_to_end(&mut encoded)?;
    if is_format_1 {
        return Ok(postcard::from_bytes::<ManifestV1>(&encoded).map_err(io::Error::other)?.into());
    }
    let (version, manifest) = postcard::take_from_bytes(&encoded).map_err(io::Error::other)?;
    if version > supported {
        return Err(ManifestError::UnknownVersion(version));
    }
    Ok(postcard::from_bytes(manifest).map_err(io::Error::other)?)
}
