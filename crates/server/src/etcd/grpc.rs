//! gRPC's frames, compression and status, which are all that it adds to HTTP/2.
//!
//! ```text
//! message:  is compressed u8 | length u32, most significant byte first | protobuf
//! ```

use std::io::{Read, Write};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use hedgerow_etcd::{Code, Error};
use hyper::HeaderMap;
use hyper::header::HeaderValue;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, utf8_percent_encode};

/// The h2 crate closes a connection with more than one small unread frame for each 512 bytes of
/// this. Its default allows 2,000, which a burst of calls or of refreshed leases exceeds.
pub(super) const CONNECTION_WINDOW_BYTES: u32 = 16 << 20;

/// A stream of small requests must wait before it has more unread frames than its connection may.
pub(super) const STREAM_WINDOW_BYTES: u32 = 128 << 10;

pub(super) const CONTENT_TYPE: HeaderValue = HeaderValue::from_static("application/grpc");

pub(super) const ENCODING: &str = "grpc-encoding";
pub(super) const GZIP: HeaderValue = HeaderValue::from_static("gzip");

const PREFIX_BYTES: usize = 5;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// What goes before a message of that length.
pub(super) fn prefix(length: usize) -> [u8; PREFIX_BYTES] {
    let mut prefix = [0; PREFIX_BYTES];
    prefix[1..].copy_from_slice(&(length as u32).to_be_bytes());
    prefix
}

/// Protobuf merges parts that follow each other.
pub(super) fn frame(parts: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let length: usize = parts.iter().map(|part| part.as_ref().len()).sum();
    let mut frame = Vec::with_capacity(PREFIX_BYTES + length);
    frame.extend(prefix(length));
    parts.iter().for_each(|part| frame.extend_from_slice(part.as_ref()));
    frame
}

/// The length of the first message, once its prefix has come.
pub(super) fn announced(buffer: &[u8]) -> Option<usize> {
    buffer.get(1..PREFIX_BYTES).map(|mut length| length.get_u32() as usize)
}

/// As [`frame`], compressed.
pub(super) fn gzipped_frame(parts: &[Bytes]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(vec![0; PREFIX_BYTES], Compression::fast());
    let written = parts.iter().try_for_each(|part| encoder.write_all(part));
    let mut frame = written.and_then(|()| encoder.finish()).expect("a vector grows");
    let prefix = prefix(frame.len() - PREFIX_BYTES);
    frame[..PREFIX_BYTES].copy_from_slice(&prefix);
    frame[0] = 1;
    frame
}

/// The first message, if all of it has come. It may be compressed only if there is a limit to inflate it to, and then
/// comes out longer than that if it is too long.
pub(super) fn unframe(
    buffer: &mut BytesMut,
    inflated_max: Option<usize>,
) -> Result<Option<Bytes>, Error> {
    let Some(length) = announced(buffer).filter(|length| buffer.len() >= PREFIX_BYTES + length)
    else {
        return Ok(None);
    };
    let frame = buffer.split_to(PREFIX_BYTES + length).freeze();
    let broken = |why: String| Error::new(Code::INTERNAL, format!("grpc: {why}"));
    match (frame[0], inflated_max) {
        (0, _) => Ok(Some(frame.slice(PREFIX_BYTES..))),
        (1, Some(bytes_max)) => {
            let mut message = Vec::new();
            let mut decoder =
                MultiGzDecoder::new(&frame[PREFIX_BYTES..]).take(bytes_max as u64 + 1);
            let inflated = decoder.read_to_end(&mut message);
            inflated
                .map_err(|cause| broken(format!("failed to decompress the message: {cause}")))?;
            Ok(Some(message.into()))
        }
        (1, None) => Err(broken("compressed flag set with identity or empty encoding".into())),
        (other, _) => Err(broken(format!("received unexpected payload format {other}"))),
    }
}

/// How long the caller waits for the call, if it says so.
pub(super) fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_hours(1),
        "M" => Duration::from_mins(1),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

pub(super) fn write_status(error: Option<&Error>, headers: &mut HeaderMap) {
    let Some(Error { code, message }) = error else {
        headers.insert("grpc-status", HeaderValue::from_static("0"));
        return;
    };
    let message = utf8_percent_encode(message, ESCAPED).to_string();
    headers.insert("grpc-status", u16::from(code.0).into());
    headers.insert("grpc-message", message.try_into().expect("it has been escaped"));
}

/// `None` if the headers have no status.
pub(super) fn read_status(headers: &HeaderMap) -> Option<Result<(), Error>> {
    let code = headers.get("grpc-status")?.to_str().ok().and_then(|it| it.parse().ok());
    let message = headers.get("grpc-message").map_or(&[][..], HeaderValue::as_bytes);
    Some(match code.map_or(Code::UNKNOWN, Code) {
        Code(0) => Ok(()),
        code => Err(Error::new(code, percent_decode(message).decode_utf8_lossy())),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_compressed_message_is_inflated_only_to_just_over_the_limit() {
        let frame = gzipped_frame(&[vec![7; 1 << 20].into(), "end".into()]);
        let inflate =
            |frame: &[u8], limit| unframe(&mut frame.into(), limit).map(|it| it.unwrap().len());
        assert_eq!(
            [Some(2 << 20), Some(100)].map(|it| inflate(&frame, it)),
            [Ok((1 << 20) + 3), Ok(101)]
        );
        assert_eq!(inflate(&frame, None).unwrap_err().code, Code::INTERNAL);
        assert_eq!(inflate(b"\x01\0\0\0\x03bad", Some(100)).unwrap_err().code, Code::INTERNAL);
    }

    #[test]
    fn a_timeout_is_read_in_each_unit_and_one_that_is_malformed_sets_none() {
        let read = |text| {
            let name = hyper::header::HeaderName::from_static("grpc-timeout");
            timeout(&HeaderMap::from_iter([(name, HeaderValue::from_static(text))]))
        };
        for text in ["2H", "120M", "7200S", "7200000m"] {
            assert_eq!(read(text), Some(Duration::from_secs(7200)), "{text}");
        }
        assert_eq!([read("1500u"), read("1500000n")], [Some(Duration::from_micros(1500)); 2]);
        assert_eq!(["", "S", "5", "-1S", "1.5S", "2s"].map(read), [None; 6]);
    }
}
