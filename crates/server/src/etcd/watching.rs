//! Drives the hub: with its clients' requests, and with the pages that it wants.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_etcd::proto::watch_request::Request;
use hedgerow_etcd::proto::{PageRequest, WatchCreate, WatchRequest};
use hedgerow_etcd::{Code, EncodedResponse, Error, Hub, Op, Revision, StreamId};
use prost::Message;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::caller::Caller;
use super::requests::Requests;
use super::responses::Replies;
use super::rights::Recheck;
use super::{RETRY_PAUSE, Server};
use crate::bell::Bell;

/// Under load, pages are read no more often than this, so that each serves many writes.
const PAGE_INTERVAL: Duration = Duration::from_millis(1);

/// How many watchers of one stream have their rights checked at a time.
const CHECKS_MAX: usize = 256;

/// A stream of the hub, which closes with this. It yields nothing once its caller may no longer read
/// all that it watches.
struct Subscription<'a> {
    server: &'a Arc<Server>,
    caller: &'a Caller,
    id: StreamId,
    has_output: Arc<Bell>,
    recheck: Recheck,
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        self.server.view.with_hub(|hub| hub.close(self.id));
    }
}

impl Subscription<'_> {
    /// The hub is locked meanwhile, so no event from after a change of rights can slip in.
    fn take(&self) -> Option<EncodedResponse> {
        self.server
            .view
            .with_hub(|hub| if self.recheck.is_due() { None } else { hub.take(self.id) })
    }

    fn unsent(&self) -> usize {
        self.server.view.with_hub(|hub| hub.unsent(self.id))
    }

    /// It may be cancelled.
    async fn next(&mut self) -> Result<EncodedResponse, Error> {
        loop {
            self.confirm_rights().await?;
            if let Some(response) = self.take() {
                return Ok(response);
            }
            tokio::select! {
                () = self.has_output.rung() => {}
                () = self.recheck.due() => {}
            }
        }
    }

    async fn confirm_rights(&mut self) -> Result<(), Error> {
        let Self { server, caller, id, .. } = *self;
        let check =
            async {
                for some in server.view.with_hub(|hub| hub.watched(id)).chunks(CHECKS_MAX) {
                    let checks =
                        JoinSet::from_iter(some.iter().cloned().map(|options| {
                            let (server, caller) = (server.clone(), caller.clone());
                            async move {
                                server.revision(Op::MayRead, &caller, &options).await.map(drop)
                            }
                        }));
                    checks.join_all().await.into_iter().collect::<Result<(), _>>()?;
                }
                Ok(())
            };
        self.recheck.run(check).await
    }

    async fn heed(&self, request: Request) -> Result<(), Error> {
        let Self { server, caller, id, .. } = *self;
        match request {
            Request::CreateRequest(options) => {
                match server.ask(Op::MayRead, caller, &options).await {
                    // The client tries another member if its stream ends, but not if its watcher does.
                    Err(error) if error.code == Code::UNAVAILABLE => return Err(error),
                    admission => server.view.with_hub(|hub| hub.create(id, options, admission)),
                }
            }
            Request::CancelRequest(it) => server.view.with_hub(|hub| hub.cancel(id, it.watch_id)),
            Request::ProgressRequest(_) => {
                let revision = server.revision(Op::Ping, caller, &()).await?;
                server.view.with_hub(|hub| hub.request_progress(id, revision));
            }
        }
        server.view.wants_live_page.notify_one();
        Ok(())
    }
}

/// How a stream ends when one of its watchers has lost its rights. Clients ignore the reason of a
/// cancellation, or all of it. After this code they log in if need be and create each watcher again,
/// so those that are still allowed go on, and the others are refused in the usual way.
fn resumable(denial: Error) -> Error {
    Error { code: Code::UNAVAILABLE, ..denial }
}

impl Server {
    fn subscribe<'a>(self: &'a Arc<Self>, caller: &'a Caller) -> Subscription<'a> {
        let has_output = Arc::new(Bell::default());
        let id = self.view.with_hub(|hub| hub.open(has_output.waker(), caller.account()));
        Subscription { server: self, caller, id, has_output, recheck: self.recheck() }
    }

    pub(super) async fn watch(
        self: &Arc<Self>,
        caller: &Caller,
        mut requests: Requests,
        replies: &Replies,
    ) -> Result<(), Error> {
        let (mut subscription, mut is_open) = (self.subscribe(caller), true);
        loop {
            tokio::select! {
                response = subscription.next() => replies.send_shared(response.map_err(resumable)?).await?,
                request = requests.next(), if is_open => match request? {
                    Some(request) => {
                        if let Some(request) = WatchRequest::decode(request)?.request {
                            subscription.heed(request).await?;
                            // However often a client asks, it gets its events, and no more than it reads.
                            subscription.confirm_rights().await.map_err(resumable)?;
                            for _ in 0..subscription.unsent() {
                                let Some(response) = subscription.take() else { break };
                                replies.send_shared(response).await?;
                            }
                        }
                    }
                    None => is_open = false,
                },
            }
        }
    }

    /// The revision of the first change to some keys after `revision`, or 0 if that is not known.
    pub(super) async fn next_change(
        self: &Arc<Self>,
        caller: &Caller,
        (key, range_end): (Bytes, Bytes),
        revision: Revision,
    ) -> Result<Revision, Error> {
        let mut subscription = self.subscribe(caller);
        let options =
            WatchCreate { key, range_end, start_revision: revision + 1, ..Default::default() };
        let admission = self.ask(Op::MayRead, caller, &options).await?;
        self.view.with_hub(|hub| hub.create(subscription.id, options, Ok(admission)));
        self.view.wants_live_page.notify_one();
        loop {
            let response = subscription.next().await?.decode();
            match response.events.first().and_then(|event| event.kv.as_ref()) {
                Some(kv) => return Ok(kv.mod_revision),
                None if response.compact_revision > 0 => return Ok(0),
                None if response.canceled => {
                    return Err(Error::new(Code::UNKNOWN, response.cancel_reason));
                }
                None => {}
            }
        }
    }

    pub(super) async fn run_hub(&self) {
        let read_live = async {
            let mut gauges = self.view.gauges.subscribe();
            loop {
                let revision = gauges.borrow_and_update().progress.revision;
                let (request, is_idle) =
                    self.view.with_hub(|hub| (hub.live_page(revision), hub.is_idle()));
                match request {
                    Some(request) => self.read_page(request).await,
                    None => tokio::select! {
                        Ok(()) = gauges.changed(), if !is_idle => {}
                        () = self.view.wants_live_page.notified() => {}
                    },
                }
            }
        };
        let read_past = async {
            loop {
                let request =
                    self.view.hub.lock().expect("no holder of the hub panics").past_page();
                match request {
                    Some(request) => self.read_page(request).await,
                    None => self.view.wants_past_page.notified().await,
                }
            }
        };
        let notify = async {
            loop {
                sleep(self.terms.notice_interval).await;
                self.view.with_hub(Hub::notify_quiet);
            }
        };
        tokio::join!(read_live, read_past, notify);
    }

    async fn read_page(&self, request: PageRequest) {
        let began = Instant::now();
        match self.ask(Op::Page, &Caller::default(), &request).await {
            Ok(page) => {
                self.view.with_hub(|hub| hub.on_page(request, &page));
                if request.is_live && page.events.len() > 1 {
                    sleep_until(began + PAGE_INTERVAL).await;
                }
            }
            Err(_) => sleep(RETRY_PAUSE).await,
        }
    }
}
