//! The JSON gateway over a WebSocket, for clients that cannot send a request while they read its response. Each
//! message is one request or response of the call that the path names.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use hedgerow::memory::Charge;
use hedgerow_etcd::{Code, Error};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{
    AUTHORIZATION, COOKIE, HOST, HeaderMap, HeaderValue, ORIGIN, SEC_WEBSOCKET_PROTOCOL, UPGRADE,
};
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::sync::{Mutex, mpsc};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_util::io::InspectReader;

use super::Server;
use super::caller::Caller;
use super::methods::Method;
use super::requests::{Source, json_bytes_max};
use super::responses::{Body, Encoding, refusal};

/// Browsers cannot set headers, so they give this and then their token as protocols.
const BEARER: &str = "Bearer";

const READ_BUFFER_BYTES: usize = 4096;

/// What a client's ping or pong takes beside its payload.
const CONTROL_HEADER_BYTES: usize = 6;

/// A connection that is about to become a WebSocket.
pub(super) struct Accepted {
    upgrade: OnUpgrade,
    method: &'static Method,
    headers: HeaderMap,
}

pub(super) fn is_asked_for(request: &Request<Incoming>) -> bool {
    request
        .headers()
        .get(UPGRADE)
        .is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

fn text<'a>(headers: &'a HeaderMap, name: &hyper::header::HeaderName) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

impl Server {
    pub(super) fn accept_websocket(
        &self,
        mut request: Request<Incoming>,
    ) -> (Response<Body>, Option<Accepted>) {
        self.try_accept_websocket(&mut request).map_or_else(
            |error| (refusal(&error, true), None),
            |(response, it)| (response, Some(it)),
        )
    }

    fn try_accept_websocket(
        &self,
        request: &mut Request<Incoming>,
    ) -> Result<(Response<Body>, Accepted), Error> {
        let method = Method::of_gateway(request.uri().path()).filter(|_| self.terms.has_gateway);
        let method = method.ok_or_else(|| Error::new(Code::NOT_FOUND, "Not Found"))?;
        let mut response =
            create_response_with_body(request, Body::empty).map_err(Error::malformed)?;
        let given = request.headers();
        let protocols = text(given, &SEC_WEBSOCKET_PROTOCOL).strip_prefix(BEARER);
        let bearer = protocols.and_then(|rest| rest.strip_prefix(',')).map(str::trim);
        let cookie =
            text(given, &COOKIE).split(';').find_map(|it| it.trim().strip_prefix("token="));

        // A browser lets any site's page open a WebSocket and read from it, with the user's cookies and certificate.
        let origin = text(given, &ORIGIN);
        let is_own_page =
            origin.split_once("://").is_some_and(|(_, host)| host == text(given, &HOST));
        let must_know_token =
            bearer.is_some_and(|it| !it.is_empty()) && self.view.auth.borrow().is_enabled;
        if !(origin.is_empty() || is_own_page || self.allows_origin(origin) || must_know_token) {
            return Err(Error::new(
                Code::PERMISSION_DENIED,
                "a page of another site needs a token, or --cors",
            ));
        }
        let mut headers = given.clone();
        if let Some(token) = bearer.or(cookie) {
            headers.remove("token");
            headers.insert(AUTHORIZATION, token.try_into().map_err(Error::malformed)?);
        }
        if bearer.is_some() {
            response.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(BEARER));
        }
        Ok((response, Accepted { upgrade: hyper::upgrade::on(request), method, headers }))
    }

    pub(super) async fn serve_websocket(self: Arc<Self>, accepted: Accepted, caller: Caller) {
        let Accepted { upgrade, method, headers } = accepted;
        let Ok(connection) = upgrade.await else { return };
        let bytes_max = Some(json_bytes_max(self.terms.request_bytes_max));
        let config = WebSocketConfig::default()
            .read_buffer_size(READ_BUFFER_BYTES)
            .max_message_size(bytes_max)
            .max_frame_size(bytes_max);
        // The socket's buffer keeps the room of the longest message, whether or not all of it has come.
        let (mut charge, unparsed_bytes) = (Charge::own(&caller.account()), AtomicUsize::new(0));
        let connection = InspectReader::new(TokioIo::new(connection), |read: &[u8]| {
            let bytes = unparsed_bytes.fetch_add(read.len(), Ordering::Relaxed) + read.len();
            charge.set(bytes.max(charge.bytes()));
        });
        let socket = WebSocketStream::from_raw_socket(connection, Role::Server, Some(config));
        let (outgoing, mut incoming) = socket.await.split();
        let (outgoing, (to_call, requests)) = (Mutex::new(outgoing), mpsc::channel(1));
        let read = async {
            while let Some(Ok(message)) = incoming.next().await {
                if message.is_text() || message.is_binary() {
                    unparsed_bytes.store(0, Ordering::Relaxed);
                    // A call that takes one request reads no other.
                    _ = to_call.send(message.into_data()).await;
                    continue;
                }
                // A ping may come between the parts of a message, which then still count.
                let bytes = CONTROL_HEADER_BYTES + message.len();
                unparsed_bytes.store(
                    unparsed_bytes.load(Ordering::Relaxed).saturating_sub(bytes),
                    Ordering::Relaxed,
                );
                // Pongs would pile up for a client that pings and does not read.
                _ = outgoing.lock().await.flush().await;
            }
        };
        let write = async {
            // The socket copies each message into a buffer, which keeps its room too.
            let mut charge = Charge::own(&caller.account());
            let source = Source::WebSocket(requests);
            let mut body =
                self.call(method, Encoding::Json, &headers, source, caller).await.into_body();
            while let Some(Ok(frame)) = body.frame().await {
                let json: Bytes = frame.into_data().unwrap_or_default();
                charge.set(json.len().max(charge.bytes()));
                let json = json.slice_ref(json.trim_ascii_end()).try_into().expect("JSON is text");
                outgoing.lock().await.send(Message::Text(json)).await?;
            }
            outgoing.lock().await.close().await
        };
        tokio::select! {
            () = read => {}
            _ = write => {}
        }
    }
}
