//! Drives the hub: with its clients' requests, and with the pages that it wants.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::exchange::{Replies, Requests};
use super::rights::Recheck;
use super::{Door, RETRY_PAUSE};
use crate::proto::watch_request::Request;
use crate::proto::{PageRequest, WatchCreate, WatchRequest, WatchResponse};
use crate::{Caller, Code, Error, Hub, Op, Revision, StreamId};

const NOTICE_INTERVAL: Duration = Duration::from_secs(5);

/// Under load, pages are read no more often than this, so that each serves many writes.
const PAGE_INTERVAL: Duration = Duration::from_millis(1);

/// How many watchers of one stream have their rights checked at a time.
const CHECKS_MAX: usize = 256;

const LIVE: usize = 0;
const PAST: usize = 1;

/// A stream of the hub, which closes with this. It yields nothing once its caller may no longer read
/// all that it watches.
struct Subscription<'a> {
    door: &'a Arc<Door>,
    caller: &'a Caller,
    id: StreamId,
    has_output: Arc<Notify>,
    recheck: Recheck,
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        self.door.with_hub(|hub| hub.close(self.id));
    }
}

impl Subscription<'_> {
    /// The hub is locked meanwhile, so no event from after a change of rights can slip in.
    fn take(&self) -> Option<Vec<u8>> {
        self.door.with_hub(|hub| if self.recheck.is_due() { None } else { hub.take(self.id) })
    }

    /// It may be cancelled.
    async fn next(&mut self) -> Result<Vec<u8>, Error> {
        loop {
            self.confirm_rights().await?;
            if let Some(response) = self.take() {
                return Ok(response);
            }
            tokio::select! {
                () = self.has_output.notified() => {}
                () = self.recheck.due() => {}
            }
        }
    }

    async fn confirm_rights(&mut self) -> Result<(), Error> {
        let Self { door, caller, id, .. } = *self;
        let check = async {
            for some in door.with_hub(|hub| hub.watched(id)).chunks(CHECKS_MAX) {
                let checks = JoinSet::from_iter(some.iter().cloned().map(|terms| {
                    let (door, caller) = (door.clone(), caller.clone());
                    async move { door.revision(Op::MayRead, &caller, &terms).await.map(drop) }
                }));
                checks.join_all().await.into_iter().collect::<Result<(), _>>()?;
            }
            Ok(())
        };
        self.recheck.run(check).await
    }

    async fn heed(&self, request: Request) -> Result<(), Error> {
        let Self { door, caller, id, .. } = *self;
        match request {
            Request::CreateRequest(terms) => match door.ask(Op::MayRead, caller, &terms).await {
                // The client tries another member if its stream ends, but not if its watcher does.
                Err(error) if error.code == Code::UNAVAILABLE => return Err(error),
                admission => door.with_hub(|hub| hub.create(id, terms, admission)),
            },
            Request::CancelRequest(it) => door.with_hub(|hub| hub.cancel(id, it.watch_id)),
            Request::ProgressRequest(_) => {
                let revision = door.revision(Op::Ping, caller, &()).await?;
                door.with_hub(|hub| hub.request_progress(id, revision));
            }
        }
        door.hub_stirred[LIVE].notify_one();
        Ok(())
    }
}

/// How a stream ends when one of its watchers has lost its rights. Clients ignore the reason of a
/// cancellation, or all of it. After this code they log in if need be and create each watcher again,
/// so those that are still allowed go on, and the others are refused in the usual way.
fn resumable(denial: Error) -> Error {
    Error { code: Code::UNAVAILABLE, ..denial }
}

impl Door {
    fn with_hub<T>(&self, work: impl FnOnce(&mut Hub) -> T) -> T {
        let mut hub = self.hub.lock().expect("no holder of the hub panics");
        let result = work(&mut hub);
        if hub.is_lagging() {
            self.hub_stirred[PAST].notify_one();
        }
        result
    }

    fn subscribe<'a>(self: &'a Arc<Self>, caller: &'a Caller) -> Subscription<'a> {
        let (id, has_output) = self.with_hub(Hub::open);
        Subscription { door: self, caller, id, has_output, recheck: self.recheck() }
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
                response = subscription.next() => replies.send(&response.map_err(resumable)?).await?,
                request = requests.next(), if is_open => match request? {
                    Some(request) => {
                        if let Some(request) = WatchRequest::decode(request)?.request {
                            subscription.heed(request).await?;
                            // However often a client asks, it gets its events, and no more than it reads.
                            subscription.confirm_rights().await.map_err(resumable)?;
                            for response in Vec::from_iter(std::iter::from_fn(|| subscription.take())) {
                                replies.send(&response).await?;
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
        let terms =
            WatchCreate { key, range_end, start_revision: revision + 1, ..Default::default() };
        subscription.heed(Request::CreateRequest(terms)).await?;
        loop {
            let response = WatchResponse::decode(&subscription.next().await?[..])?;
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
            let mut gauges = self.gauges.clone();
            loop {
                let revision = gauges.borrow_and_update().revision;
                let (request, is_idle) =
                    self.with_hub(|hub| (hub.live_page(revision), hub.is_idle()));
                match request {
                    Some(request) => self.read_page(request).await,
                    None => tokio::select! {
                        Ok(()) = gauges.changed(), if !is_idle => {}
                        () = self.hub_stirred[LIVE].notified() => {}
                    },
                }
            }
        };
        let read_past = async {
            loop {
                let request = self.hub.lock().expect("no holder of the hub panics").past_page();
                match request {
                    Some(request) => self.read_page(request).await,
                    None => self.hub_stirred[PAST].notified().await,
                }
            }
        };
        let notify = async {
            loop {
                sleep(NOTICE_INTERVAL).await;
                self.with_hub(Hub::notify_quiet);
            }
        };
        tokio::join!(read_live, read_past, notify);
    }

    async fn read_page(&self, request: PageRequest) {
        let began = Instant::now();
        match self.ask(Op::Page, &Caller::default(), &request).await {
            Ok(page) => {
                self.with_hub(|hub| hub.on_page(request, &page));
                if request.is_live && page.events.len() > 1 {
                    sleep_until(began + PAGE_INTERVAL).await;
                }
            }
            Err(_) => sleep(RETRY_PAUSE).await,
        }
    }
}
