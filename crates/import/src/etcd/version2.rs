//! Lists the keys of etcd's v2 API, which are apart from those of v3 and which Hedgerow lacks.

use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::link::{connect, in_time};
use crate::{Address, Quoted, Report, Tls};

const RESPONSE_BYTES_MAX: u64 = 64 << 20;

/// The v2 API's answer to a listing.
#[derive(Deserialize)]
struct Listing {
    node: Node,
}

/// A key or a directory of the v2 API.
#[derive(Deserialize)]
struct Node {
    #[serde(default)]
    key: String,
    #[serde(default)]
    nodes: Vec<Node>,
}

/// The whole response for the top directory. In HTTP/1.0 it comes in one piece and ends the connection.
async fn get_top(source: &Address, tls: &Tls) -> anyhow::Result<String> {
    let mut socket = connect(source, tls, "http/1.1").await?;
    socket
        .write_all(format!("GET /v2/keys/ HTTP/1.0\r\nHost: {source}\r\n\r\n").as_bytes())
        .await?;
    let mut response = Vec::new();
    // A TLS connection may end without notice, after all of the response.
    _ = socket.take(RESPONSE_BYTES_MAX).read_to_end(&mut response).await;
    Ok(String::from_utf8_lossy(&response).into())
}

/// Most sources do not serve that API, and a proxy in front of one may speak only gRPC.
pub(super) async fn list_keys(source: &Address, tls: &Tls, report: &mut Report) {
    let response = in_time(get_top(source, tls)).await.unwrap_or_default();
    let (head, body) = response.split_once("\r\n\r\n").unwrap_or_default();
    if !head.to_lowercase().contains("\r\nx-etcd-index:") {
        return;
    }
    match serde_json::from_str::<Listing>(body) {
        Ok(Listing { node }) => report.missing.extend(node.nodes.iter().map(|it| {
            format!("{} of the v2 API: Hedgerow serves only v3", Quoted(it.key.as_bytes()))
        })),
        Err(_) => {
            report.missing.push("any keys of the v2 API, which the source would not show".into())
        }
    }
}
