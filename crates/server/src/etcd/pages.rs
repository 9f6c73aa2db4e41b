//! What the port serves beside calls: the version, health and metrics, and leave for other sites' pages.

use hedgerow::memory::{Account, Charge};
use hyper::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    HeaderMap, HeaderValue, ORIGIN,
};
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};
use serde_json::json;

use super::health::Check;
use super::requests::CALL_BYTES;
use super::responses::{Body, JSON, page};
use super::{Server, VERSION};

pub(super) const TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The names and values after a URL's `?`.
pub(super) struct Query(Vec<(String, String)>);

impl Query {
    pub(super) fn has(&self, name: &str, value: &str) -> bool {
        self.0.iter().any(|it| it.0 == name && it.1 == value)
    }

    pub(super) fn names(&self, name: &str) -> bool {
        self.0.iter().any(|it| it.0 == name)
    }
}

/// The checks that a path stands for.
fn checks_at(path: &str) -> Option<&'static [Check]> {
    let under = |root, all: &'static [Check]| match path.strip_prefix(root)? {
        "" => Some(all),
        rest => all
            .iter()
            .find(|it| rest.strip_prefix('/') == Some(it.name()))
            .map(std::slice::from_ref),
    };
    under("/livez", Check::LIVE).or(under("/readyz", Check::READY))
}

impl Server {
    /// The page counts against `account` until it has been sent.
    pub(super) async fn page(&self, request: &Parts, account: &Account) -> Response<Body> {
        let _call = Charge::own(account).of(CALL_BYTES);
        self.render(request).await.map(|body| body.charged_to(account))
    }

    async fn render(&self, request: &Parts) -> Response<Body> {
        let query = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
        let (path, query) = (request.uri.path(), Query(query.into_owned().collect()));
        let is_known =
            ["/version", "/health", "/metrics"].contains(&path) || checks_at(path).is_some();
        match path {
            _ if request.method == Method::OPTIONS => page(StatusCode::OK, TEXT, ""),
            _ if !is_known => page(
                StatusCode::NOT_FOUND,
                JSON,
                r#"{"error":"Not Found","message":"Not Found","code":5}"#,
            ),
            _ if ![Method::GET, Method::HEAD].contains(&request.method) => {
                page(StatusCode::METHOD_NOT_ALLOWED, TEXT, "Method Not Allowed\n")
            }
            _ if let Some(checks) = checks_at(path) => self.checks_page(checks, &query).await,
            "/health" => self.health_page(&query).await,
            "/metrics" => match self.node.status().await {
                Some(status) => page(StatusCode::OK, OPEN_METRICS, (self.metrics)(status)),
                None => page(StatusCode::SERVICE_UNAVAILABLE, TEXT, "stopped\n"),
            },
            _ => {
                let versions =
                    json!({"etcdserver": VERSION, "etcdcluster": VERSION, "storage": VERSION});
                page(StatusCode::OK, JSON, versions.to_string())
            }
        }
    }

    pub(super) fn allows_origin(&self, origin: &str) -> bool {
        self.terms.origins.iter().any(|allowed| allowed == "*" || allowed == origin)
    }

    /// Lets the page that has made a request read the response, if its site is allowed to.
    pub(super) fn share(&self, request: &HeaderMap, response: &mut HeaderMap) {
        let origin =
            request.get(ORIGIN).filter(|it| it.to_str().is_ok_and(|it| self.allows_origin(it)));
        if let Some(origin) = origin {
            response.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
            response.insert(ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
            response.insert(
                ACCESS_CONTROL_ALLOW_HEADERS,
                HeaderValue::from_static("accept, content-type, authorization"),
            );
        }
    }
}
