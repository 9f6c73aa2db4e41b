//! The same messages in JSON, for clients without gRPC.

use std::sync::LazyLock;

use bytes::{Buf, Bytes, BytesMut};
use hedgerow_etcd::Error;
use hyper::StatusCode;
use prost::Message;
use prost_reflect::{
    DescriptorPool, DeserializeOptions, DynamicMessage, Kind, MessageDescriptor, SerializeOptions,
};
use serde_json::{Value, json};

fn descriptor(name: &str) -> MessageDescriptor {
    static SCHEMA: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(hedgerow_etcd::SCHEMA).expect("it was compiled"));
    SCHEMA.get_message_by_name(name).expect("the methods name only the schema's messages")
}

/// `base64` and Python's `encodebytes` break long lines, and etcd takes that.
fn join_base64_lines(value: &mut Value, kind: &Kind) {
    match (value, kind) {
        (Value::String(text), Kind::Bytes) => text.retain(|it| it != '\r' && it != '\n'),
        (Value::Array(items), _) => items.iter_mut().for_each(|item| join_base64_lines(item, kind)),
        (Value::Object(fields), Kind::Message(message)) => {
            for (name, value) in fields {
                let field =
                    message.get_field_by_name(name).or(message.get_field_by_json_name(name));
                field.inspect(|field| join_base64_lines(value, &field.kind()));
            }
        }
        _ => {}
    }
}

/// The first request as protobuf, if all of it has come.
pub(super) fn take_request(buffer: &mut BytesMut, name: &str) -> Result<Option<Bytes>, Error> {
    // Parsing after every part of a long one would take quadratic time.
    if buffer.trim_ascii_end().last() != Some(&b'}') && buffer.len() > 4096 {
        return Ok(None);
    }
    let mut values = serde_json::Deserializer::from_slice(buffer).into_iter::<Value>();
    let mut value = match values.next() {
        Some(Ok(value)) => value,
        Some(Err(cause)) if !cause.is_eof() => return Err(Error::malformed(cause)),
        _ => return Ok(None),
    };
    buffer.advance(values.byte_offset());
    join_base64_lines(&mut value, &Kind::Message(descriptor(name)));
    let options = DeserializeOptions::new().deny_unknown_fields(false);
    let message = DynamicMessage::deserialize_with_options(descriptor(name), value, &options);
    Ok(Some(message.map_err(Error::malformed)?.encode_to_vec().into()))
}

pub(super) fn response(parts: &[Bytes], name: &str, is_streamed: bool) -> Vec<u8> {
    let message = DynamicMessage::decode(descriptor(name), &parts.concat()[..]);
    let (start, end) = if is_streamed { ("{\"result\":", "}\n") } else { ("", "") };
    let mut json = serde_json::Serializer::new(Vec::from(start));
    let options = SerializeOptions::new().use_proto_field_name(true);
    let written = message.expect("it is of that type").serialize_with_options(&mut json, &options);
    written.expect("a message is plain data");
    let mut json = json.into_inner();
    json.extend(end.as_bytes());
    json
}

pub(super) fn refusal(Error { code, message }: &Error, is_streamed: bool) -> (StatusCode, Bytes) {
    let status = StatusCode::from_u16(code.name_and_http_status().1).expect("it is a known status");
    // It has the fields of etcd 3.4, which clients still read, beside those of later versions.
    let json = match is_streamed {
        true => json!({"error": {
            "code": code.0, "grpc_code": code.0, "http_code": status.as_u16(), "message": message,
            "http_status": status.canonical_reason(),
        }}),
        false => json!({"error": message, "message": message, "code": code.0}),
    };
    (status, format!("{json}\n").into())
}
