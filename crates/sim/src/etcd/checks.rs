//! Revisions give the one order that a history must fit, so nothing has to be searched for.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use hedgerow_etcd::proto::{
    DeleteResponse, Event, KeyValue, LeaseResponse, RangeResponse, TxnResponse,
};
use hedgerow_etcd::{Error, Revision};
use hedgerow_machine::LogTime;

use super::Chronicle;
use super::clients::{Action, Call, TTL};
use super::watchers::Sighting;
use crate::Violation;

/// How much longer than its TTL a lease is documented to last.
const MARGIN: Duration = Duration::from_millis(250);

type Keys = BTreeMap<Bytes, KeyValue>;

fn kv(event: &Event) -> KeyValue {
    event.kv.clone().unwrap_or_default()
}

fn covers((first, end): (&[u8], &[u8]), key: &[u8]) -> bool {
    if end.is_empty() { key == first } else { key >= first && (end == [0] || key < end) }
}

/// Returns how many calls succeeded.
pub(super) fn check(
    chronicle: &Chronicle,
    calls: &[Call],
    sightings: &[Sighting],
    now: LogTime,
) -> Result<usize, Violation> {
    let states = replay(chronicle, calls).map_err(Violation::Durability)?;
    for (at, call) in calls.iter().enumerate() {
        if !fits(call, at, (chronicle, &states), calls) {
            return Err(Violation::Linearizability(format!("no revision explains {call:?}")));
        }
    }
    check_leases(chronicle, (calls, states.last().expect("there is a first state")), now)
        .map_err(Violation::Lease)?;
    sightings
        .iter()
        .try_for_each(|it| check_watch(chronicle, calls, it))
        .map_err(Violation::Watch)?;
    Ok(calls.iter().filter(|call| call.outcome.is_ok()).count())
}

/// The keys at each revision from 0. Each change must have had a cause, and no put two effects.
fn replay(chronicle: &Chronicle, calls: &[Call]) -> Result<Vec<Keys>, String> {
    let (mut states, mut seen) = (vec![Keys::new(); 2], BTreeSet::new());
    for (entry, revision) in chronicle.entries.iter().zip(2..) {
        let mut keys = states[states.len() - 1].clone();
        for event in &entry.events {
            let (new, old) = (kv(event), keys.remove(&kv(event).key));
            let mut expected =
                KeyValue { key: new.key.clone(), mod_revision: revision, ..Default::default() };
            let is_caused = if new.version == 0 {
                let deletes = |call: &Call| match &call.action {
                    Action::Delete(it) => covers((&it.key, &it.range_end), &new.key),
                    Action::Revoke(id) => old.as_ref().is_some_and(|old| old.lease == *id),
                    _ => false,
                };
                let may_be = |call: &&Call| {
                    call.may_have_run() && call.revision().is_none_or(|it| it == revision)
                };
                let has_expired =
                    entry.expired_between.is_some() && old.as_ref().is_some_and(|it| it.lease != 0);
                old.is_some() && (has_expired || calls.iter().filter(may_be).any(deletes))
            } else {
                let call = str::from_utf8(&new.value)
                    .ok()
                    .and_then(|it| calls.get(it.parse::<usize>().ok()?));
                let (put, unchanged_since) =
                    match call.filter(|it| it.may_have_run()).map(|it| &it.action) {
                        Some(Action::Put(put)) => (put, Revision::MAX),
                        Some(Action::Swap(put, since)) => (put, *since),
                        _ => {
                            return Err(format!(
                                "revision {revision} is of no call that ran: {event:?}"
                            ));
                        }
                    };
                (expected.key, expected.value, expected.lease) =
                    (put.key.clone(), put.value.clone(), put.lease);
                expected.version = old.as_ref().map_or(1, |old| old.version + 1);
                expected.create_revision = old.as_ref().map_or(revision, |old| old.create_revision);
                keys.insert(new.key.clone(), new.clone());
                seen.insert(new.value.clone())
                    && old.as_ref().is_none_or(|it| it.mod_revision <= unchanged_since)
            };
            if !is_caused || new != expected || event.prev_kv != old {
                return Err(format!("nothing explains {event:?} after {old:?}"));
            }
        }
        states.push(keys);
    }
    Ok(states)
}

fn may_be_compacted(revision: Revision, calls: &[Call]) -> bool {
    calls.iter().any(
        |call| matches!(call.action, Action::Compact(it) if it >= revision && call.may_have_run()),
    )
}

fn fits(
    call: &Call,
    at: usize,
    (chronicle, states): (&Chronicle, &[Keys]),
    calls: &[Call],
) -> bool {
    let Some(revision) = call.revision() else {
        return match (&call.action, &call.outcome) {
            (Action::Range(it), Err(error)) if *error == Error::COMPACTED => {
                may_be_compacted(it.revision + 1, calls)
            }
            // Some client had been told of it.
            (_, Err(error)) => *error != Error::FUTURE_REVISION,
            (_, Ok(_)) => false,
        };
    };
    let Some(keys) = states.get(revision as usize).filter(|_| revision >= call.floor) else {
        return false;
    };
    let own = chronicle
        .entry(revision)
        .filter(|_| revision > call.floor)
        .map_or(&[][..], |it| &it.events);
    let has_put = matches!(own, [event] if kv(event).value == at.to_string());
    let within = |keys: &Keys, span| {
        Vec::from_iter(keys.values().filter(|it| covers(span, &it.key)).cloned())
    };
    match &call.action {
        Action::Put(_) => has_put,
        Action::Swap(put, since) => {
            match call.response::<TxnResponse>().is_some_and(|it| it.succeeded) {
                true => has_put,
                false => {
                    let has_run = chronicle
                        .entries
                        .iter()
                        .flat_map(|it| &it.events)
                        .any(|it| kv(it).value == put.value);
                    !has_run && keys.get(&put.key).is_some_and(|it| it.mod_revision > *since)
                }
            }
        }
        Action::Delete(it) => {
            let deleted = call.response::<DeleteResponse>().unwrap_or_default().deleted as usize;
            let is_own =
                |event| kv(event).version == 0 && covers((&it.key, &it.range_end), &kv(event).key);
            within(keys, (&it.key, &it.range_end)).is_empty()
                && (deleted == 0 || (own.len() == deleted && own.iter().all(is_own)))
        }
        Action::Range(it) => {
            let RangeResponse { kvs, count, more, .. } = call.response().unwrap_or_default();
            let keys = if it.revision > 0 { &states[it.revision as usize] } else { keys };
            let all = within(keys, (&it.key, &it.range_end));
            kvs == all[..all.len().min(it.limit as usize)]
                && count == all.len() as i64
                && more == (count > it.limit)
        }
        Action::Revoke(id) => keys.values().all(|it| it.lease != *id),
        Action::Compact(_) | Action::Grant(_) | Action::Refresh(_) => true,
    }
}

fn check_leases(
    chronicle: &Chronicle,
    (calls, last): (&[Call], &Keys),
    now: LogTime,
) -> Result<(), String> {
    let ttl = Duration::from_secs(TTL as u64);
    let expiries = chronicle.entries.iter().filter_map(|entry| {
        let [before, at] = entry.expired_between?;
        Some((entry.events[0].prev_kv.as_ref()?.lease, before, Some(at)))
    });
    let lasting = last.values().filter(|it| it.lease != 0).map(|it| (it.lease, now, None));
    for (lease, lived_until, ended_at) in expiries.chain(lasting) {
        let is_start = |call: &&Call| {
            matches!(call.action, Action::Grant(id) | Action::Refresh(id) if id == lease)
                && call.may_have_run()
                && call.response::<LeaseResponse>().is_none_or(|it| it.ttl > 0)
        };
        let starts = Vec::from_iter(calls.iter().filter(is_start));
        let is_cut_short = |call: &&&Call| {
            call.outcome.is_ok() && ended_at.is_some_and(|at| at.since(call.times[0]) < ttl)
        };
        if let Some(call) = starts.iter().find(is_cut_short) {
            return Err(format!("lease {lease} ended at {ended_at:?}, too soon after {call:?}"));
        }
        if starts.iter().all(|call| {
            call.outcome.is_ok() && chronicle.counted(call.times[1], lived_until) > ttl + MARGIN
        }) {
            return Err(format!("lease {lease} still lasted at {lived_until:?}"));
        }
    }
    Ok(())
}

fn check_watch(
    chronicle: &Chronicle,
    calls: &[Call],
    Sighting { terms, responses }: &Sighting,
) -> Result<(), String> {
    let Some((created, responses)) = responses.split_first() else { return Ok(()) };
    let start = created.header.unwrap_or_default().revision + 1;
    let mut next = if terms.start_revision > 0 { terms.start_revision } else { start };
    for response in responses {
        if response.canceled {
            let is_due = response.compact_revision > next
                && may_be_compacted(response.compact_revision, calls);
            return is_due
                .then_some(())
                .ok_or_else(|| format!("at {next}, nothing explains {response:?}"));
        }
        let last = response.header.unwrap_or_default().revision;
        let events = (next..=last).filter_map(|it| chronicle.entry(it)).flat_map(|it| &it.events);
        let expected =
            Vec::from_iter(events.filter(|it| covers((&terms.key, &terms.range_end), &kv(it).key)));
        // What came before may have been compacted.
        let is_same = |(a, b): (&Event, &&Event)| {
            a.kv == b.kv
                && (a.prev_kv == b.prev_kv
                    || (a.prev_kv.is_none() && may_be_compacted(kv(a).mod_revision, calls)))
        };
        let is_whole = response.events.len() == expected.len()
            && response.events.iter().zip(&expected).all(is_same);
        if !is_whole || last < next - 1 || last > chronicle.revision() {
            return Err(format!("from {next}, {terms:?} got {response:?} and not {expected:?}"));
        }
        next = last + 1;
    }
    Ok(())
}
