//! Healing a store that is damaged, or whose state differs from a quorum's. The member votes throughout, since its
//! promises are in its log.
//!
//! - Damage that no command has met is *patched* from the peers' checkpoints, and the member goes on applying.
//! - After a command has met it, or a consistency check has failed, the state in memory is wrong. The member *pauses*,
//!   and downloads a later snapshot, of which only what differs is sent.
//! - If no peer can send one, a member whose store has been patched starts again, and replays its own log.
//! - Keys that are damaged on every member are [given up](losses).

mod impasse;
mod losses;
mod patching;
mod scrubbing;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hedgerow_consensus::{Alarm, Incarnation, Instant, LogPosition, MemberSet};
use hedgerow_disk::{DiskError, read_faults};
use hedgerow_machine::{COMMAND_BYTES_MAX, LogTime};

use self::impasse::{Impasse, Standing};
pub(super) use self::losses::Losses;
use self::losses::Remedy;
use self::patching::Patching;
use self::scrubbing::Scrubbing;
use super::checkpoints::Checkpoints;
use super::log::ReplicatedLog;
use super::peers::ClusterHealth;
use super::retry::{FetchRetry, Rotation};
use super::services::Services;
use crate::error::Fault;
use crate::protocol::{
    ApplyPoint, Control, ExcerptRequest, Excerpts, Headway, MemberId, Message, Nonce, Record,
    StoreHealth, Transfer,
};
use crate::storage::{Rewrite, ScrubCursor, Task, UpkeepTask};
use crate::work::Work;

/// A paused member whose store is whole again waits this long before it starts again, and this long if some peer
/// may yet offer a snapshot.
const RESTART_DELAY: Duration = Duration::from_secs(1);
const OFFER_PATIENCE: Duration = Duration::from_secs(5);

/// A paused member that has had no donor for this long delivers again. Otherwise it could not vote for long, and would
/// miss what is said of losses.
const DONOR_PATIENCE: Duration = Duration::from_secs(5);

/// An answer holds as much as this many chunks. A snapshot takes the place of more.
const CHUNKS_PER_ANSWER: usize = 4;

/// Where there is no snapshot to be had, an answer holds whatever one command can have written.
const LAST_RESORT_BYTES_MAX: usize = COMMAND_BYTES_MAX + (1 << 20);

/// A time during which this member applies nothing.
struct Pause {
    since: Instant,
    retry: FetchRetry,
    /// A snapshot must be of a later position than this member has delivered, and an idle log has none.
    needs_entry: bool,
    /// When a peer last could have sent one, or was on its way there.
    had_donor_at: Instant,
    /// How far any sound peer has applied.
    furthest_sound: LogPosition,
}

/// This member's repairs, and its help with those of its peers.
pub(super) struct Repair {
    scrubbing: Scrubbing,
    patching: Patching,
    losses: Losses,
    impasse: Impasse,
    pause: Option<Pause>,
    /// What had been delivered when the state was found to differ from a quorum's, until it is replaced.
    diverged_at: Option<LogPosition>,
    /// Whether the log has gone on from a peer's manifest, and left the store behind.
    has_gap: bool,
    believes_one_peer: bool,
    /// Names the latest checkpoint's contents.
    checkpoint: Nonce,
    /// The peers whose requests the reader has.
    serving: BTreeSet<MemberId>,
    /// How often this boot has patched its store, or has replaced a state that was wrong.
    repairs: u64,
}

impl Repair {
    pub(super) fn new(
        incarnation: Incarnation,
        losses: Losses,
        believes_one_peer: bool,
        services: &Services,
    ) -> Self {
        Self {
            scrubbing: Scrubbing::new(services),
            patching: Patching::new(incarnation, losses.saved_parts()),
            losses,
            impasse: Impasse::default(),
            pause: None,
            diverged_at: None,
            has_gap: false,
            believes_one_peer,
            checkpoint: Nonce { incarnation, round: 0 },
            serving: BTreeSet::new(),
            repairs: 0,
        }
    }

    pub(super) fn repairs(&self) -> u64 {
        self.repairs
    }

    pub(super) fn scrubs(&self) -> u64 {
        self.scrubbing.passes()
    }

    pub(super) fn headway(&self) -> Headway {
        match self.losses.stuck_at() {
            _ if self.diverged_at.is_some() => Headway::Diverged,
            _ if self.has_gap => Headway::AfterGap,
            Some(point) => Headway::StuckAt(point),
            None => Headway::Applying,
        }
    }

    fn show_health(&self, services: &mut Services) {
        services.store_health = match self.patching.first_damage() {
            _ if self.pause.is_some() => StoreHealth::Paused,
            Some(_) => StoreHealth::Damaged,
            None => StoreHealth::Sound,
        };
    }

    /// Stops delivering, and has execution give its state up if it has not done so.
    pub(super) fn pause(&mut self, checkpoints: &mut Checkpoints, services: &mut Services) {
        if self.pause.is_none() {
            tracing::error!(
                "this member's state cannot be relied on; it goes on voting, and applies nothing until it has a peer's"
            );
            let retry = FetchRetry::new(Rotation::RoundRobin);
            self.pause = Some(Pause {
                since: services.now(),
                retry,
                needs_entry: false,
                had_donor_at: services.now(),
                furthest_sound: 0,
            });
            services.outbox.execute(Work::Pause);
            // Each block that is found later could cost another restart.
            self.scrubbing.hurry(services.now());
            checkpoints.fail_requests(services);
            self.review(checkpoints, services);
        }
    }

    pub(super) fn on_stuck(&mut self, point: ApplyPoint) {
        self.losses.on_stuck(point);
    }

    /// Whether a paused member must go on delivering, to learn which keys are lost or to be able to vote.
    pub(super) fn keeps_delivering(&self, now: Instant) -> bool {
        let lacks_donor =
            self.pause.as_ref().is_some_and(|it| now - it.had_donor_at >= DONOR_PATIENCE);
        self.losses.are_in_question(lacks_donor)
    }

    /// The control command that this voter should submit now.
    pub(super) fn motion(
        &mut self,
        checkpoints: &mut Checkpoints,
        clock: LogTime,
        services: &Services,
    ) -> Option<Control> {
        let lacks_point =
            self.keeps_delivering(services.now()) && self.headway() == Headway::Applying;
        if services.is_paused() && lacks_point {
            // It has paused between two batches, and only the next tells where that is.
            return self.losses.take_turn(services.now()).then_some(Control::Barrier);
        }
        let needs_entry = self.pause.as_mut().is_some_and(|it| std::mem::take(&mut it.needs_entry));
        self.losses.motion(checkpoints, clock, services).or(needs_entry.then_some(Control::Barrier))
    }

    /// The peers that have waited in vain for a snapshot, which this member is too damaged to send.
    pub(super) fn overdue_peers(&self) -> &[MemberId] {
        self.impasse.overdue()
    }

    /// Whether none of the `holders` can mend any of this member's damage, so that a loss would make it whole.
    pub(super) fn is_all_beyond_repair(
        &self,
        holders: &[MemberId],
        checkpoints: &Checkpoints,
    ) -> bool {
        let parts = self.patching.beyond_repair(holders, self.overdue_peers(), checkpoints);
        // One request names only so many blocks, and a damaged block that it left out may still be repairable.
        !parts.is_empty() && parts.len() == self.patching.damaged_blocks()
    }

    /// Sees to the losses that have been delivered.
    pub(super) fn follow_losses(
        &mut self,
        log: &ReplicatedLog,
        checkpoints: &mut Checkpoints,
        services: &mut Services,
    ) {
        if self.headway().needs_snapshot() {
            return;
        }
        match self.losses.follow(log, checkpoints, &mut services.outbox) {
            Some(Remedy::Replay) => self.pause(checkpoints, services),
            Some(Remedy::ReplaceState) => self.on_diverged(log.delivered(), checkpoints, services),
            None => {}
        }
    }

    /// The state differs from a quorum's, having been delivered up to `position`.
    pub(super) fn on_diverged(
        &mut self,
        position: LogPosition,
        checkpoints: &mut Checkpoints,
        services: &mut Services,
    ) {
        self.diverged_at = Some(position);
        self.log_live_records(services);
        services.journal.flush_by(services.time.now);
        self.pause(checkpoints, services);
    }

    /// The log goes on from a peer's manifest.
    pub(super) fn on_gap(&mut self, checkpoints: &mut Checkpoints, services: &mut Services) {
        self.has_gap = true;
        self.pause(checkpoints, services);
    }

    pub(super) fn log_live_records(&self, services: &mut Services) {
        if let Some(position) = self.diverged_at {
            services.log(&Record::Diverged(position));
        }
    }

    /// A checkpoint has been saved, patched or installed.
    pub(super) fn on_checkpoint(&mut self, checkpoints: &Checkpoints, services: &mut Services) {
        self.checkpoint.round += 1;
        self.patching.on_checkpoint(checkpoints);
        self.losses.on_checkpoint(|part| self.patching.wants(part));
        self.show_health(services);
    }

    pub(super) fn on_patched(&mut self, checkpoints: &Checkpoints, services: &mut Services) {
        tracing::info!("put the peers' keys in the place of damaged blocks");
        self.repairs += 1;
        self.on_checkpoint(checkpoints, services);
    }

    /// Returns whether the snapshot has ended a pause.
    pub(super) fn on_installed(
        &mut self,
        checkpoints: &Checkpoints,
        services: &mut Services,
    ) -> bool {
        let was_paused = self.pause.take().is_some();
        self.repairs += u64::from(was_paused);
        self.diverged_at = None;
        self.has_gap = false;
        self.patching.start_over();
        self.losses.on_installed();
        self.on_checkpoint(checkpoints, services);
        was_paused
    }

    pub(super) fn on_scrubbed(&mut self, rest: Option<ScrubCursor>, services: &Services) {
        self.scrubbing.on_scrubbed(rest, services);
    }

    /// Looks for damage that any thread has met, and scrubs on. It is called once in each heartbeat interval.
    pub(super) fn review(&mut self, checkpoints: &Checkpoints, services: &mut Services) {
        self.scrubbing.poll(checkpoints.latest(), services);
        self.patching.refresh(checkpoints);
        self.show_health(services);
    }

    pub(super) fn poll(
        &mut self,
        log: &ReplicatedLog,
        checkpoints: &mut Checkpoints,
        is_downloading: bool,
        health: &ClusterHealth,
        alarm: &mut Alarm,
        services: &mut Services,
    ) {
        if services.store_health == StoreHealth::Sound {
            return self.look_for_losses(None, log, checkpoints, services);
        }
        let may_donate = |&peer: &_| {
            services.peers.stats_of(peer).store == StoreHealth::Sound
                && services.peers.progress_of(peer).applied >= log.delivered()
        };
        let donors = MemberSet::from_iter(health.reachable.iter().filter(may_donate));
        self.patch(log, checkpoints, health, donors, services);
        let (has_donor, needs_snapshot) =
            (!donors.is_empty() || is_downloading, self.headway().needs_snapshot());
        let may_lose_keys = !has_donor && !needs_snapshot && !must_stop_at_damage(log);
        let holders = may_lose_keys.then(|| holders_of_copies(log, checkpoints, health, services));
        self.look_for_losses(holders.as_deref(), log, checkpoints, services);
        let Some(pause) = &mut self.pause else { return };
        let sound = health
            .reachable
            .iter()
            .filter(|&peer| services.peers.stats_of(peer).store == StoreHealth::Sound);
        let furthest_sound =
            sound.map(|peer| services.peers.progress_of(peer).applied).max().unwrap_or(0);
        if std::mem::replace(&mut pause.furthest_sound, furthest_sound) < furthest_sound
            || has_donor
        {
            pause.had_donor_at = alarm.now();
        }
        if is_downloading || donors.is_empty() {
            pause.retry.rest();
        } else if let Some(donor) = pause.retry.poll(0, donors, health, alarm) {
            services.outbox.send(donor, &Message::Transfer(Transfer::Want(log.delivered() + 1)));
            pause.needs_entry = services.peers.progress_of(donor).applied == log.delivered();
        }
        let patience = if donors.is_empty() { RESTART_DELAY } else { OFFER_PATIENCE };
        let has_given_up = !is_downloading && alarm.now() - pause.since >= patience;
        // Lost keys stay damaged until a replay has come past their loss, and a patch may have cleared the way there.
        let may_replay = self.patching.first_damage().is_none()
            || (self.repairs > 0 && self.patching.is_all_lost());
        match self.patching.first_damage() {
            Some(damage) if must_stop_at_damage(log) => {
                let reason = format!("the block at offset {} fails its checksum", damage.offset());
                services
                    .outbox
                    .stop(DiskError::damaged(checkpoints.latest().path(), reason).into());
            }
            _ if may_replay && !needs_snapshot && checkpoints.is_idle() && has_given_up => {
                services.outbox.stop(Fault::MustRestart);
            }
            _ => {}
        }
    }

    /// `holders` are the peers that may have a good copy, unless this member is sound or about to be.
    fn look_for_losses(
        &mut self,
        holders: Option<&[MemberId]>,
        log: &ReplicatedLog,
        checkpoints: &Checkpoints,
        services: &Services,
    ) {
        let now = services.now();
        let Some(holders) = holders else {
            self.impasse = Impasse::default();
            return self.losses.observe(Vec::new(), Vec::new(), log);
        };
        let mut excused = self.impasse.observe(self.left_behind(holders, log, services), now);
        let mut parts = self.patching.beyond_repair(holders, &excused, checkpoints);
        let is_possible = parts.iter().any(|part| !self.losses.has_given_up(part));
        let may_make_motion = |&peer: &MemberId| self.patching.may_make_motion(peer);
        if self.impasse.awaits_motions(is_possible, now) && excused.iter().any(may_make_motion) {
            excused.retain(|peer| !may_make_motion(peer));
            parts = self.patching.beyond_repair(holders, &excused, checkpoints);
        }
        self.losses.observe(parts, excused, log);
    }

    /// Those of the `holders` that are up, have answered what this member has asked for, and cannot follow it.
    fn left_behind(
        &self,
        holders: &[MemberId],
        log: &ReplicatedLog,
        services: &Services,
    ) -> BTreeMap<MemberId, Standing> {
        let Services { peers, .. } = services;
        let own = Standing { applied: log.execution.applied(), headway: self.headway() };
        let standing = |&holder: &MemberId| {
            let peer = peers.find(holder).filter(|&it| peers.is_reachable(it, services.now()))?;
            // A full disk may be all that holds it back.
            let answer =
                self.patching.answer_of(holder).filter(|_| !peers.stats_of(peer).is_disk_full)?;
            let standing =
                Standing { applied: peers.progress_of(peer).applied, headway: answer.headway };
            standing.is_left_behind_by(own, log.epoch.archive.floor()).then_some((holder, standing))
        };
        let is_believed = log.quorums().max_byzantine() == 0;
        holders.iter().filter(|_| is_believed).filter_map(standing).collect()
    }

    fn patch(
        &mut self,
        log: &ReplicatedLog,
        checkpoints: &mut Checkpoints,
        health: &ClusterHealth,
        donors: MemberSet,
        services: &mut Services,
    ) {
        if self.diverged_at.is_some() {
            return;
        }
        let is_donor = |peer| services.peers.stats_of(peer).can_donate_snapshot();
        let lacks_snapshot = self.believes_one_peer && !health.reachable.iter().any(is_donor);
        self.patching.ask(health.reachable, lacks_snapshot, services);
        if !checkpoints.is_idle() {
            return;
        }
        let needed = log.quorums().max_byzantine() + 1;
        let patches = self.patching.take_patches(checkpoints, needed);
        if !patches.is_empty() {
            checkpoints.rewrite(Rewrite::Patch(patches), services);
        } else if self.patching.is_too_large(needed) && !donors.is_empty() {
            self.pause(checkpoints, services);
        } else if self.pause.is_none()
            && self.patching.needs_checkpoint(checkpoints.point(), log.delivery.point())
        {
            checkpoints.request_for_repair();
        }
    }

    pub(super) fn on_request(
        &mut self,
        to: MemberId,
        request: ExcerptRequest,
        log: &ReplicatedLog,
        checkpoints: &mut Checkpoints,
        services: &mut Services,
    ) {
        let now = services.now();
        if !services.penalties.may_serve(to, now) || !self.serving.insert(to) {
            return;
        }
        let (point, headway) = (checkpoints.point(), self.headway());
        // What has been applied since the checkpoint may be the very value that the peer has lost.
        if !request.since.is_covered_by(point) && point != log.delivery.point() {
            checkpoints.request_for_repair();
        }
        let bytes_max = match request.is_last_resort && self.believes_one_peer {
            true => LAST_RESORT_BYTES_MAX,
            false => CHUNKS_PER_ANSWER * services.limits.chunk_bytes,
        };
        services.penalties.on_served(to, bytes_max);
        services.outbox.start_job(Task::Upkeep(UpkeepTask::ReadExcerpts {
            to,
            places: request.places,
            checkpoint: checkpoints.latest().clone(),
            answer: Excerpts {
                id: request.id,
                point,
                checkpoint: self.checkpoint,
                excerpts: Vec::new(),
                headway,
            },
            bytes_max,
        }));
    }

    pub(super) fn answer(&mut self, to: MemberId, excerpts: Excerpts, services: &mut Services) {
        self.serving.remove(&to);
        services
            .outbox
            .send(MemberSet::from_iter(services.peers.find(to)), &Message::Excerpts(excerpts));
    }

    pub(super) fn on_answer(
        &mut self,
        from: MemberId,
        answer: Excerpts,
        checkpoints: &Checkpoints,
    ) {
        self.patching.on_answer(from, answer, checkpoints.point(), self.pause.is_none());
    }
}

/// The peers that may have the last good copy of a key: all voters, and the learners that are in touch and keep up.
pub(super) fn holders_of_copies(
    log: &ReplicatedLog,
    checkpoints: &Checkpoints,
    health: &ClusterHealth,
    services: &Services,
) -> Vec<MemberId> {
    let keeps_up =
        |&peer: &_| services.peers.progress_of(peer).applied > checkpoints.older_position();
    let in_touch = health
        .reachable
        .iter()
        .filter(keeps_up)
        .filter(|&peer| log.quorums().counts_word_of(peer))
        .map(|peer| services.peers.id(peer));
    let voters = log.membership().voters.iter().map(|voter| voter.contact.id);
    let holders = BTreeSet::from_iter(voters.chain(in_touch));
    holders.into_iter().filter(|&member| member != services.me).collect()
}

/// An only member has no peer to mend it. It gives up keys that have rotted, but a medium that has failed a read may
/// yet recover, and then nothing is lost.
fn must_stop_at_damage(log: &ReplicatedLog) -> bool {
    log.membership().members().count() == 1 && (!Losses::are_allowed(log) || read_faults() > 0)
}
