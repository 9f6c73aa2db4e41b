//! The other end: one connection to one node.

use std::time::Duration;

use base64::Engine;
use bitcoin::{Address, Amount, OutPoint, ScriptBuf, TxOut, Txid};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use super::{BATCH_MAX, UNKNOWN_METHOD};
use crate::records::Claim;
use crate::refusal::FEE_TOO_LOW;
use crate::{Error, Fate, Payment, Refusal, Status};

const RESPONSE_BYTES_MAX: usize = 1 << 30;

/// On top of any wait that was asked for.
const TIMEOUT: Duration = Duration::from_secs(60);

/// It believes the node that it talks to.
pub struct Client {
    address: String,
    password: Option<String>,
    connection: Option<SendRequest<Full<Bytes>>>,
}

/// A JSON-RPC response.
#[derive(Deserialize)]
struct Reply {
    result: Value,
    error: Option<Refused>,
}

/// A JSON-RPC error.
#[derive(Deserialize)]
struct Refused {
    code: i32,
    message: String,
}

impl From<Refused> for Error {
    fn from(Refused { code, message }: Refused) -> Self {
        Self::Refused(format!("{} (code {code})", message.escape_debug()))
    }
}

/// A node's answer to one payment.
pub(crate) enum Receipt {
    /// It holds the payment, or has accepted it.
    Taken,
    /// Another node may take it, or this one later.
    Refused(String),
    /// Its fee is below the least of the genesis, so no node ever takes it.
    Invalid(String),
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
    async fn call_batch<T: DeserializeOwned>(
        &mut self,
        method: &str,
        parameters: &[Value],
        wait: Duration,
    ) -> Result<Vec<Result<T, Refused>>, Error> {
        let calls =
            Value::from_iter(parameters.iter().map(|it| json!({ "method": method, "params": it })));
        let response =
            tokio::time::timeout(wait.saturating_add(TIMEOUT), self.post(calls.to_string())).await;
        let failed = |cause: &dyn std::fmt::Display| {
            Error::Network(format!("cannot ask the node at {}: {cause}", self.address))
        };
        let body = response.map_err(|cause| failed(&cause))?.map_err(|cause| failed(&cause))?;
        let replies = serde_json::from_slice::<Vec<Reply>>(&body).ok();
        let replies = replies.filter(|it| Some(it.len()) == calls.as_array().map(Vec::len));
        let read = |Reply { result, error }| match error {
            Some(refused) => Ok(Err(refused)),
            None => serde_json::from_value(result).map(Ok).map_err(|cause| failed(&cause)),
        };
        replies
            .ok_or_else(|| failed(&"it does not speak JSON-RPC"))?
            .into_iter()
            .map(read)
            .collect()
    }

    /// Makes the calls in as many requests as it takes. It fails if any call is refused.
    async fn call_each<T: DeserializeOwned>(
        &mut self,
        method: &str,
        parameters: &[Value],
        wait: Duration,
    ) -> Result<Vec<T>, Error> {
        let mut results = Vec::new();
        for batch in parameters.chunks(BATCH_MAX) {
            for result in self.call_batch(method, batch, wait).await? {
                results.push(result?);
            }
        }
        Ok(results)
    }

    /// The inner error is the node's refusal.
    async fn try_call<T: DeserializeOwned>(
        &mut self,
        method: &str,
        parameters: Value,
    ) -> Result<Result<T, Refused>, Error> {
        Ok(self.call_batch(method, &[parameters], Duration::ZERO).await?.remove(0))
    }

    async fn call<T: DeserializeOwned>(
        &mut self,
        method: &str,
        parameters: Value,
    ) -> Result<T, Error> {
        Ok(self.try_call(method, parameters).await??)
    }

    /// How the node is doing.
    pub async fn status(&mut self) -> Result<Status, Error> {
        self.call("getledgerinfo", json!([])).await
    }

    /// Hands payments over, and fails if any is refused.
    pub async fn send(&mut self, payments: &[impl AsRef<Payment>]) -> Result<Vec<Txid>, Error> {
        let parameters =
            Vec::from_iter(payments.iter().map(|it| json!([hex::encode(it.as_ref().bytes())])));
        self.call_each("sendrawtransaction", &parameters, Duration::ZERO).await
    }

    /// Hands one payment over, which may have been sent before.
    pub(crate) async fn offer(&mut self, payment: &Payment) -> Result<Receipt, Error> {
        let parameters = json!([hex::encode(payment.bytes())]);
        Ok(match self.try_call::<Txid>("sendrawtransaction", parameters).await? {
            Ok(_) => Receipt::Taken,
            Err(refused) if refused.code == Refusal::AlreadyAccepted.code() => Receipt::Taken,
            Err(refused) if refused.message.starts_with(FEE_TOO_LOW) => {
                Receipt::Invalid(Error::from(refused).to_string())
            }
            Err(refused) => Receipt::Refused(Error::from(refused).to_string()),
        })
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
            self.call_each("waitfortransaction", &parameters, patience).await?;
        Ok(waited.into_iter().map(|it| it.status).collect())
    }

    /// Where these payments stand now.
    pub(crate) async fn fates(&mut self, ids: &[Txid]) -> Result<Vec<Fate>, Error> {
        self.wait_for(ids, Duration::ZERO).await
    }

    /// Whether the node has each of these coins.
    pub(crate) async fn are_unspent(&mut self, coins: &[OutPoint]) -> Result<Vec<bool>, Error> {
        let parameters = Vec::from_iter(coins.iter().map(|coin| json!([coin.txid, coin.vout])));
        let found: Vec<Value> = self.call_each("gettxout", &parameters, Duration::ZERO).await?;
        Ok(found.iter().map(|coin| !coin.is_null()).collect())
    }

    /// What the node has seen of undecided spends of each coin. A node of the first release cannot
    /// tell, and counts as having seen none.
    pub(crate) async fn claims_on(&mut self, coins: &[OutPoint]) -> Result<Vec<Claim>, Error> {
        #[derive(Deserialize)]
        struct Spend {
            spendingtxid: Option<Txid>,
            #[serde(default)]
            contested: bool,
        }

        let mut claims = Vec::new();
        for coins in coins.chunks(BATCH_MAX) {
            let outputs = coins.iter().map(|coin| json!({ "txid": coin.txid, "vout": coin.vout }));
            let parameters = json!([Value::from_iter(outputs)]);
            match self.try_call::<Vec<Spend>>("gettxspendingprevout", parameters).await? {
                Err(refused) if refused.code == UNKNOWN_METHOD => break,
                spends => claims.extend(spends?.into_iter().map(|spend| Claim {
                    holder: spend.spendingtxid,
                    is_contested: spend.contested,
                })),
            }
        }
        claims.resize(coins.len(), Claim::default());
        Ok(claims)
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
