//! Drives the hub: with its clients' requests, and with the pages that it wants.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use super::Door;
use super::exchange::{Replies, Requests};
use crate::proto::watch_request::Request;
use crate::proto::{PageRequest, WatchCreate, WatchRequest, WatchResponse};
use crate::{Caller, Code, Error, Hub, Op, Revision, StreamId};

const NOTICE_INTERVAL: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Under load, pages are read no more often than this, so that each serves many writes.
const PAGE_INTERVAL: Duration = Duration::from_millis(1);

const LIVE: usize = 0;
const PAST: usize = 1;

/// A stream of the hub, which closes with this.
struct Subscription<'a> {
    door: &'a Door,
    id: StreamId,
    has_output: Arc<Notify>,
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        self.door.with_hub(|hub| hub.close(self.id));
    }
}

impl Subscription<'_> {
    /// It may be cancelled.
    async fn next(&self) -> Vec<u8> {
        loop {
            if let Some(response) = self.door.with_hub(|hub| hub.take(self.id)) {
                return response;
            }
            self.has_output.notified().await;
        }
    }

    async fn heed(&self, request: Request, caller: &Caller) -> Result<(), Error> {
        let Self { door, id, .. } = *self;
        match request {
            Request::CreateRequest(terms) => match door.revision(Op::MayRead, caller, &terms).await
            {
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

impl Door {
    fn with_hub<T>(&self, work: impl FnOnce(&mut Hub) -> T) -> T {
        let mut hub = self.hub.lock().expect("no holder of the hub panics");
        let result = work(&mut hub);
        if hub.is_lagging() {
            self.hub_stirred[PAST].notify_one();
        }
        result
    }

    fn subscribe(&self) -> Subscription<'_> {
        let (id, has_output) = self.with_hub(Hub::open);
        Subscription { door: self, id, has_output }
    }

    pub(super) async fn watch(
        &self,
        caller: &Caller,
        mut requests: Requests,
        replies: &Replies,
    ) -> Result<(), Error> {
        let (subscription, mut is_open) = (self.subscribe(), true);
        loop {
            tokio::select! {
                response = subscription.next() => replies.send(&response).await?,
                request = requests.next(), if is_open => match request? {
                    Some(request) => {
                        if let Some(request) = WatchRequest::decode(request)?.request {
                            subscription.heed(request, caller).await?;
                            // However often a client asks, it gets its events, and no more than it reads.
                            let take_all = |hub: &mut Hub| Vec::from_iter(std::iter::from_fn(|| hub.take(subscription.id)));
                            for response in self.with_hub(take_all) {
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
        &self,
        caller: &Caller,
        (key, range_end): (Bytes, Bytes),
        revision: Revision,
    ) -> Result<Revision, Error> {
        let subscription = self.subscribe();
        let terms =
            WatchCreate { key, range_end, start_revision: revision + 1, ..Default::default() };
        subscription.heed(Request::CreateRequest(terms), caller).await?;
        loop {
            let response = WatchResponse::decode(&subscription.next().await[..])?;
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
