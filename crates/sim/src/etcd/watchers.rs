//! Watchers on each member's hub. They pause, move between members and take up where they were.

use std::collections::BTreeMap;

use hedgerow_etcd::proto::{Admission, PageRequest, WatchCreate, WatchResponse};
use hedgerow_etcd::{Hub, Op, Revision, StreamId};
use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use super::clients::span;
use super::{Chronicle, order, response};
use crate::{RequestTicket, World};

/// One watch, and all that it was sent.
#[derive(Clone, Debug)]
pub(super) struct Sighting {
    pub(super) terms: WatchCreate,
    pub(super) responses: Vec<WatchResponse>,
}

/// It lasts as long as one boot of its member.
#[derive(Default)]
struct MemberHub {
    boot: u64,
    hub: Hub,
    /// A live page and one of the past.
    reads: [Option<(PageRequest, RequestTicket)>; 2],
}

/// One client that watches.
#[derive(Default)]
struct Watcher {
    /// Its member and that one's boot, its stream and its sighting.
    place: Option<((usize, u64), StreamId, usize)>,
    /// For the watch to be created, or else for progress.
    asking: Option<(RequestTicket, bool)>,
    /// It has had all before this. Zero to start afresh.
    next: Revision,
}

/// The watching clients of a run, and each member's hub.
#[derive(Default)]
pub(super) struct Watchers {
    hubs: BTreeMap<usize, MemberHub>,
    watchers: [Watcher; 3],
    pub(super) sightings: Vec<Sighting>,
}

impl MemberHub {
    fn read_pages(&mut self, member: usize, world: &mut World) {
        for (read, is_live) in self.reads.iter_mut().zip([true, false]) {
            if let Some((request, ticket)) = *read {
                let Some(reply) = world.take_reply(ticket) else { continue };
                response(reply).iter().for_each(|page| self.hub.on_page(request, page));
            }
            let revision = world.with_chronicle(Chronicle::revision);
            let request = if is_live { self.hub.live_page(revision) } else { self.hub.past_page() };
            *read = request.map(|it| (it, world.submit(member, order(Op::Page, &it))));
        }
    }
}

impl Watchers {
    pub(super) fn have_reached(&self, revision: Revision) -> bool {
        self.watchers.iter().all(|watcher| watcher.next > revision)
    }

    /// With a `refuge`, the watchers go there and stay, and ask for progress all the time.
    pub(super) fn step(&mut self, world: &mut World, rng: &mut ChaCha8Rng, refuge: Option<usize>) {
        self.hubs.retain(|&member, member_hub| world.boot(member) == Some(member_hub.boot));
        self.hubs.iter_mut().for_each(|(&member, member_hub)| member_hub.read_pages(member, world));
        for at in 0..self.watchers.len() {
            let place = self.watchers[at]
                .place
                .filter(|((member, boot), ..)| world.boot(*member) == Some(*boot));
            let stays = place.is_some_and(|((member, _), ..)| {
                refuge.map_or_else(|| rng.random_bool(0.97), |it| it == member)
            });
            if !stays || !self.listen(at, world, rng, refuge.is_some()) {
                if let Some(((member, _), stream, _)) = place {
                    self.hubs.entry(member).or_default().hub.close(stream);
                }
                let member = refuge.unwrap_or_else(|| rng.random_range(0..world.hosts()));
                self.connect(at, member, world, rng);
            }
        }
    }

    fn connect(&mut self, at: usize, member: usize, world: &mut World, rng: &mut ChaCha8Rng) {
        let watcher = &mut self.watchers[at];
        watcher.place = None;
        let Some(boot) = world.boot(member) else { return };
        let member_hub =
            self.hubs.entry(member).or_insert_with(|| MemberHub { boot, ..MemberHub::default() });
        let (key, range_end) = span(rng);
        let terms = WatchCreate {
            key,
            range_end,
            start_revision: watcher.next,
            prev_kv: true,
            ..Default::default()
        };
        watcher.asking = Some((world.submit(member, order(Op::MayRead, &terms)), true));
        watcher.place = Some((
            (member, boot),
            member_hub.hub.open(std::task::Waker::noop().clone(), Default::default()),
            self.sightings.len(),
        ));
        self.sightings.push(Sighting { terms, responses: Vec::new() });
    }

    /// Returns whether its watch goes on.
    fn listen(
        &mut self,
        at: usize,
        world: &mut World,
        rng: &mut ChaCha8Rng,
        is_eager: bool,
    ) -> bool {
        let watcher = &mut self.watchers[at];
        let Some(((member, _), stream, sighting)) = watcher.place else { return false };
        let (hub, sighting) =
            (&mut self.hubs.entry(member).or_default().hub, &mut self.sightings[sighting]);
        match watcher.asking {
            Some((ticket, creates)) => {
                if let Some(reply) = world.take_reply(ticket) {
                    let Ok(admission @ Admission { header: Some(header), .. }) = response(reply)
                    else {
                        return false;
                    };
                    watcher.asking = None;
                    match creates {
                        true => hub.create(stream, sighting.terms.clone(), Ok(admission)),
                        false => hub.request_progress(stream, header.revision),
                    }
                }
            }
            None if is_eager || rng.random_bool(0.1) => {
                watcher.asking = Some((world.submit(member, order(Op::Ping, &())), false));
            }
            None => {}
        }
        while let Some(encoded) =
            (is_eager || rng.random_bool(0.7)).then(|| hub.take(stream)).flatten()
        {
            let response = encoded.decode();
            let (revision, has_ended) =
                (response.header.unwrap_or_default().revision, response.canceled);
            if !response.created || watcher.next == 0 {
                watcher.next = if has_ended { 0 } else { revision + 1 };
            }
            sighting.responses.push(response);
            if has_ended {
                return false;
            }
        }
        true
    }
}
