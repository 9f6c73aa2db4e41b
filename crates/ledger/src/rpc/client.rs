//! The other end: one connection to one node.

use std::time::Duration;

use base64::Engine;
use bitcoin::{Address, Amount, OutPoint, ScriptBuf, TxOut, Txid};
use bytes::Bytes;
use hedgerow::Error;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::{Fate, Payment, Status};

const RESPONSE_BYTES_MAX: usize = 1 << 30;

/// On top of any wait that was asked for.
const TIMEOUT: Duration = Duration::from_secs(60);

/// It believes the node that it talks to.
pub struct Client {
    address: String,
    password: Option<String>,
    connection: Option<SendRequest<Full<Bytes>>>,
}

#[derive(Deserialize)]
struct Reply {
    result: Value,
    error: Option<Refused>,
}

#[derive(Deserialize)]
struct Refused {
    code: i32,
    message: String,
}

impl Client {
    /// For the node at `HOST:PORT`. It connects when it has to.
    pub fn new(address: String, password: Option<String>) -> Self {
        Self { address, password, connection: None }
    }

    async fn post(
        &mut self,
        body: String,
    ) -> Result<Bytes, Box<dyn std::error::Error + Send + Sync>> {
        let open = match self.connection.take() {
            Some(mut connection) => connection.ready().await.ok().map(|()| connection),
            None => None,
        };
        let mut connection = match open {
            Some(connection) => connection,
            None => {
                let socket = TcpStream::connect(&self.address).await?;
                socket.set_nodelay(true)?;
                let (connection, task) = handshake(TokioIo::new(socket)).await?;
                tokio::spawn(task);
                connection
            }
        };
        let mut request =
            Request::post("/").header(HOST, &self.address).header(CONTENT_TYPE, "application/json");
        if let Some(password) = &self.password {
            let login = base64::prelude::BASE64_STANDARD.encode(format!("wallet:{password}"));
            request = request.header(AUTHORIZATION, format!("Basic {login}"));
        }
        let response = connection.send_request(request.body(body.into())?).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            return Err("the password is missing or wrong".into());
        }
        let body = Limited::new(response.into_body(), RESPONSE_BYTES_MAX).collect().await?;
        self.connection = Some(connection);
        Ok(body.to_bytes())
    }

    /// Makes one call for each list of parameters, in one request.
    async fn call_each<T: DeserializeOwned>(
        &mut self,
        method: &str,
        parameters: impl IntoIterator<Item = Value>,
        wait: Duration,
    ) -> Result<Vec<T>, Error> {
        let calls = Value::from_iter(
            parameters.into_iter().map(|it| json!({ "method": method, "params": it })),
        );
        let response =
            tokio::time::timeout(wait.saturating_add(TIMEOUT), self.post(calls.to_string())).await;
        let failed = |cause: &dyn std::fmt::Display| {
            Error::Network(format!("cannot ask the node at {}: {cause}", self.address))
        };
        let body = response.map_err(|cause| failed(&cause))?.map_err(|cause| failed(&cause))?;
        let replies = serde_json::from_slice::<Vec<Reply>>(&body).ok();
        let replies = replies.filter(|it| Some(it.len()) == calls.as_array().map(Vec::len));
        let read = |Reply { result, error }| match error {
            Some(Refused { code, message }) => {
                Err(Error::Refused(format!("{} (code {code})", message.escape_debug())))
            }
            None => serde_json::from_value(result).map_err(|cause| failed(&cause)),
        };
        replies
            .ok_or_else(|| failed(&"it does not speak JSON-RPC"))?
            .into_iter()
            .map(read)
            .collect()
    }

    async fn call<T: DeserializeOwned>(
        &mut self,
        method: &str,
        parameters: Value,
    ) -> Result<T, Error> {
        Ok(self.call_each(method, [parameters], Duration::ZERO).await?.remove(0))
    }

    /// How the node is doing.
    pub async fn status(&mut self) -> Result<Status, Error> {
        self.call("getledgerinfo", json!([])).await
    }

    /// Hands payments over, and fails if any is refused.
    pub async fn send(&mut self, payments: &[impl AsRef<Payment>]) -> Result<Vec<Txid>, Error> {
        let parameters =
            Vec::from_iter(payments.iter().map(|it| json!([hex::encode(it.as_ref().bytes())])));
        self.call_each("sendrawtransaction", parameters, Duration::ZERO).await
    }

    /// Returns once all are decided, or after `patience`.
    pub async fn wait_for(&mut self, ids: &[Txid], patience: Duration) -> Result<Vec<Fate>, Error> {
        #[derive(Deserialize)]
        struct Waited {
            status: Fate,
        }

        let parameters =
            Vec::from_iter(ids.iter().map(|id| json!([id, patience.as_millis() as u64])));
        let waited: Vec<Waited> =
            self.call_each("waitfortransaction", parameters, patience).await?;
        Ok(waited.into_iter().map(|it| it.status).collect())
    }

    /// The coins at these addresses.
    pub(crate) async fn coins_of(
        &mut self,
        addresses: &[Address],
    ) -> Result<Vec<(OutPoint, TxOut)>, Error> {
        #[derive(Deserialize)]
        struct Scan {
            unspents: Vec<Unspent>,
        }

        #[derive(Deserialize)]
        struct Unspent {
            txid: Txid,
            vout: u32,
            #[serde(rename = "scriptPubKey")]
            script_pubkey: ScriptBuf,
            #[serde(with = "bitcoin::amount::serde::as_btc")]
            amount: Amount,
        }

        let objects = Vec::from_iter(addresses.iter().map(|address| format!("addr({address})")));
        let Scan { unspents } = self.call("scantxoutset", json!(["start", objects])).await?;
        let coin = |Unspent { txid, vout, script_pubkey, amount }| {
            (OutPoint::new(txid, vout), TxOut { value: amount, script_pubkey })
        };
        Ok(unspents.into_iter().map(coin).collect())
    }
}
