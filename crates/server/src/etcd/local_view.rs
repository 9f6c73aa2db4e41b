//! What the etcd server knows without asking the cluster, which the database's events keep up to date.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use hedgerow_database::{Event, Usage};
use hedgerow_etcd::proto::Alarm;
use hedgerow_etcd::{Datasets, Hub, LocalAuth, Progress};
use tokio::sync::{Notify, watch};

use super::figures::CallCounters;
use crate::exports::Exports;

/// This member's state at a glance, which may be stale.
#[derive(Clone, Default)]
pub(super) struct Gauges {
    pub(super) progress: Progress,
    /// Of both keyspaces, as the quota counts it.
    pub(super) used_bytes: u64,
    pub(super) quota_bytes: Option<u64>,
    /// Those that were raised by hand.
    pub(super) alarms: Vec<Alarm>,
    pub(super) is_over_quota: bool,
    /// Whether the Redis keyspace has data or users, which a snapshot leaves out.
    pub(super) is_redis_in_use: bool,
    pub(super) urls: BTreeMap<u64, Vec<String>>,
}

/// One member's watchers, and its own view of the etcd keyspace.
#[derive(Default)]
pub struct LocalView {
    /// It notifies only when the history moves on.
    pub(super) gauges: watch::Sender<Gauges>,
    /// It notifies only when users or roles change.
    pub(super) auth: watch::Sender<LocalAuth>,
    pub(super) hub: Mutex<Hub>,
    /// Notified when the hub may want a live page.
    pub(super) wants_live_page: Notify,
    /// Notified when it may want a page of the past.
    pub(super) wants_past_page: Notify,
    pub(super) calls: CallCounters,
    pub(crate) datasets: Arc<Datasets>,
    pub(super) exports: Exports,
}

impl LocalView {
    pub(super) fn with_hub<T>(&self, work: impl FnOnce(&mut Hub) -> T) -> T {
        let mut hub = self.hub.lock().expect("no holder of the hub panics");
        let result = work(&mut hub);
        if hub.is_lagging() {
            self.wants_past_page.notify_one();
        }
        result
    }

    pub(crate) fn has_watchers(&self) -> bool {
        !self.hub.lock().expect("no holder of the hub panics").is_idle()
    }

    pub(crate) fn on_event(&self, event: &Event) {
        use hedgerow_etcd::Event::{AlarmsChanged, AuthChanged, Changes, Progress, UrlsChanged};

        match event {
            Event::Etcd(AuthChanged(new)) => {
                self.auth.send_if_modified(|old| {
                    std::mem::replace(old, new.clone()).revision != new.revision
                });
            }
            Event::Etcd(UrlsChanged(urls)) => {
                self.update_quietly(|gauges| gauges.urls.clone_from(urls))
            }
            Event::Etcd(AlarmsChanged(alarms)) => {
                self.update_quietly(|gauges| gauges.alarms.clone_from(alarms))
            }
            Event::Etcd(Changes { request, page }) => {
                self.with_hub(|hub| hub.on_page(*request, page))
            }
            Event::Etcd(Progress(progress)) => {
                self.gauges.send_modify(|gauges| gauges.progress = *progress)
            }
            Event::Usage(usage) => self.update_quietly(|gauges| {
                let Usage { quota, is_full, redis_bytes, etcd_bytes, has_users, .. } = **usage;
                (gauges.used_bytes, gauges.quota_bytes) = (redis_bytes + etcd_bytes, quota);
                gauges.is_over_quota = is_full;
                gauges.is_redis_in_use = redis_bytes > 0 || has_users;
            }),
            Event::UsersChanged(_) | Event::Redis(_) => {}
        }
    }

    fn update_quietly(&self, update: impl FnOnce(&mut Gauges)) {
        self.gauges.send_if_modified(|gauges| {
            update(gauges);
            false
        });
    }
}
