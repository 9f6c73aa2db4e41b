//! Whether this member can serve: for its own calls, for gRPC's health check, and for etcd's three pages.

use std::time::Duration;

use hedgerow::Status;
use hedgerow_etcd::proto::{Health, alarm, health};
use hedgerow_etcd::{Error, Op};
use hyper::{Response, StatusCode};
use prost::Message;
use serde_json::json;
use tokio::time::sleep;

use super::Server;
use super::caller::Caller;
use super::pages::{Query, TEXT};
use super::responses::{Body, JSON, Replies, page};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// A member that has had no quorum at this many polls in a row says that there is no leader.
const POLLS_WITHOUT_QUORUM: u32 = 3;

/// What this member was at the last poll.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Standing {
    pub(super) has_quorum: bool,
    /// Whether it waits to be promoted.
    is_learner: bool,
}

impl Default for Standing {
    fn default() -> Self {
        Self { has_quorum: true, is_learner: false }
    }
}

/// One part of `/livez` or `/readyz`.
#[derive(Clone, Copy)]
pub(super) enum Check {
    DataCorruption,
    SerializableRead,
    LinearizableRead,
    NonLearner,
}

impl Check {
    pub(super) const LIVE: &[Self] = &[Self::SerializableRead];
    pub(super) const READY: &[Self] =
        &[Self::DataCorruption, Self::SerializableRead, Self::LinearizableRead, Self::NonLearner];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::DataCorruption => "data_corruption",
            Self::SerializableRead => "serializable_read",
            Self::LinearizableRead => "linearizable_read",
            Self::NonLearner => "non_learner",
        }
    }
}

fn is_learner(status: &Status) -> bool {
    status.own().is_some_and(|own| own.learner)
}

fn serving(is_serving: bool) -> Health {
    let status = if is_serving { health::Status::Serving } else { health::Status::NotServing };
    Health { status: status.into() }
}

impl Server {
    pub(super) async fn follow_standing(&self) {
        let mut misses = 0u32;
        while let Some(status) = self.node.status().await {
            misses = if status.quorum { 0 } else { misses.saturating_add(1) };
            let standing = Standing {
                has_quorum: misses < POLLS_WITHOUT_QUORUM,
                is_learner: is_learner(&status),
            };
            self.standing.send_if_modified(|it| std::mem::replace(it, standing) != standing);
            self.view.calls.sample_round_trips(&status);
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Clients try another member after this refusal.
    pub(super) async fn check_not_learner(&self) -> Result<(), Error> {
        // It may have been promoted since the last poll.
        let was_learner = self.standing.borrow().is_learner;
        match was_learner && Box::pin(self.node.status()).await.is_some_and(|it| is_learner(&it)) {
            true => Err(Error::IS_LEARNER),
            false => Ok(()),
        }
    }

    async fn run_check(&self, check: Check) -> Result<(), Error> {
        match check {
            Check::DataCorruption => {
                let is_corrupt =
                    self.raised_alarms().iter().any(|it| it.alarm() == alarm::Kind::Corrupt);
                if is_corrupt { Err(Error::CORRUPT) } else { Ok(()) }
            }
            // Probes restart a member that fails this, which would not help one that waits for a quorum or a repair.
            Check::SerializableRead => self.node.status().await.map(drop).ok_or(Error::STOPPED),
            Check::LinearizableRead if !self.standing.borrow().has_quorum => Err(Error::NO_LEADER),
            Check::LinearizableRead => {
                self.check_not_learner().await?;
                self.revision(Op::Ping, &Caller::default(), &()).await.map(drop)
            }
            Check::NonLearner => self.check_not_learner().await,
        }
    }

    pub(super) async fn health(&self) -> Health {
        serving(self.run_check(Check::LinearizableRead).await.is_ok())
    }

    pub(super) async fn watch_health(&self, replies: &Replies) -> Result<(), Error> {
        let mut standing = self.standing.subscribe();
        loop {
            let Standing { has_quorum, is_learner } = *standing.borrow_and_update();
            replies.send(serving(has_quorum && !is_learner).encode_to_vec()).await?;
            standing.changed().await.map_err(|_| Error::STOPPED)?;
        }
    }

    /// `/health`.
    pub(super) async fn health_page(&self, query: &Query) -> Response<Body> {
        let mut alarms = self.raised_alarms().into_iter().map(|it| it.alarm().as_str_name());
        let is_local = query.has("serializable", "true");
        let check = if is_local { Check::SerializableRead } else { Check::LinearizableRead };
        let reason = match alarms.find(|name| !query.has("exclude", name)) {
            Some(name) => format!("ALARM {name}"),
            None => match self.run_check(check).await {
                Ok(()) => String::new(),
                Err(error) if error == Error::NO_LEADER => "RAFT NO LEADER".into(),
                Err(error) => format!("RANGE ERROR:{error}"),
            },
        };
        let status =
            if reason.is_empty() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        page(
            status,
            JSON,
            json!({"health": reason.is_empty().to_string(), "reason": reason}).to_string(),
        )
    }

    /// `/livez`, `/readyz`, or the page of one of their checks.
    pub(super) async fn checks_page(&self, checks: &[Check], query: &Query) -> Response<Body> {
        let (mut lines, mut has_failed) = (String::new(), false);
        for &check in checks.iter().filter(|check| !query.has("exclude", check.name())) {
            let outcome = self.run_check(check).await;
            has_failed |= outcome.is_err();
            lines += &match outcome {
                Ok(()) => format!("[+]{} ok\n", check.name()),
                Err(error) => format!("[-]{} failed: {error}\n", check.name()),
            };
        }
        match has_failed {
            true => page(StatusCode::SERVICE_UNAVAILABLE, TEXT, lines),
            false if query.names("verbose") => page(StatusCode::OK, TEXT, lines + "ok\n"),
            false => page(StatusCode::OK, TEXT, "ok\n"),
        }
    }
}
