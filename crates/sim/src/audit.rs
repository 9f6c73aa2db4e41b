//! The agreement checker: a wrapper that digests all that a state machine is given.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::io::{self, Cursor, Read};
use std::sync::{Arc, Mutex, MutexGuard};

use hedgerow_database::Database;
use hedgerow_machine::{
    Context, DataSize, Environment, LogTime, LostHashes, Response, StateMachine, Table,
};
use hedgerow_store::DamageWatch;
use siphasher::sip::SipHasher13;

use crate::bugs::{self, Bug, HalfOfTables};
use crate::etcd::Chronicle;
use crate::true_time::TimeChecker;

const STEPS_PER_TABLE_AUDIT: usize = 64;

/// The message of a panic that a scenario has asked for.
pub(crate) const POISONED: &str = "the command is poisoned";

/// The digest after each step of the one history that all members must follow.
#[derive(Debug, Default)]
pub(crate) struct Record {
    digests: Vec<u64>,
    pub(crate) first_fork: Option<usize>,
    pub(crate) restores: u64,
    /// The members that have given up keys. The chronicle ends with the first.
    pub(crate) gave_up_keys: BTreeSet<usize>,
    /// Whether the latest step of any member then stands for the history.
    pub(crate) allows_reruns: bool,
    /// How many replies workers have built.
    pub(crate) slow_replies: u64,
    /// A command that contains this makes the machine panic half way.
    pub(crate) poison: Option<&'static [u8]>,
    pub(crate) latest_time: LogTime,
    pub(crate) chronicle: Chronicle,
    pub(crate) time: TimeChecker,
}

pub(crate) fn lock(record: &Mutex<Record>) -> MutexGuard<'_, Record> {
    record.lock().expect("the simulator has one thread")
}

/// Its step count and digest are part of its snapshots, so a step that a snapshot or a restart
/// skips or repeats shows as a fork too.
pub(crate) struct Audited {
    member: usize,
    database: Database,
    audits_tables: bool,
    bug: Option<Bug>,
    steps: usize,
    digest: u64,
    /// Whether a step has read a damaged block. The node lets nothing out from then until a restore, so no more is
    /// recorded either.
    has_met_damage: bool,
    /// What a planted repair mixes into the next state.
    stale: Option<HalfOfTables>,
    record: Arc<Mutex<Record>>,
}

impl Audited {
    pub(crate) fn new(
        member: usize,
        database: Database,
        record: Arc<Mutex<Record>>,
        audits_tables: bool,
        bug: Option<Bug>,
    ) -> Self {
        Self {
            member,
            database,
            audits_tables,
            bug,
            steps: 0,
            digest: 0,
            has_met_damage: false,
            stale: None,
            record,
        }
    }

    fn audit<T>(
        &mut self,
        command: &[u8],
        context: &mut Context,
        run: impl FnOnce(&mut Database, &mut Context) -> T,
    ) -> T {
        let (watch, poison) = (DamageWatch::begin(), lock(&self.record).poison);
        if poison.is_some_and(|poison| command.windows(poison.len()).any(|it| it == poison)) {
            run(&mut self.database, context);
            // This kind of panic prints nothing.
            std::panic::resume_unwind(Box::new(POISONED));
        }
        self.begin_step((command, context.random(), u32::from(context.version())));
        lock(&self.record).time.on_command(command, context.now());
        let reply = run(&mut self.database, context);
        self.chronicle(None, watch);
        self.end_step(watch);
        reply
    }

    /// Records what a step has done to the etcd keyspace, unless `watch` has seen damage.
    fn chronicle(&mut self, expired_between: Option<[LogTime; 2]>, watch: DamageWatch) {
        let Record { chronicle, gave_up_keys, .. } = &mut *lock(&self.record);
        if self.database.etcd().revision() > chronicle.revision()
            && !self.has_met_damage
            && gave_up_keys.is_empty()
        {
            // The chronicle must not take part of a revision and then fail.
            if self.audits_tables {
                let tables = self
                    .database
                    .tables()
                    .into_iter()
                    .filter(|(name, _)| name.starts_with("etcd."));
                tables.for_each(|(_, table)| _ = table.scan(0..=u64::MAX).count());
            }
            if !watch.has_met_damage() {
                chronicle.follow(self.database.etcd(), expired_between);
            }
        }
    }

    /// Compares the latest step with the other members', unless it has met damage.
    fn end_step(&mut self, watch: DamageWatch) {
        self.has_met_damage |= watch.has_met_damage();
        let mut record = lock(&self.record);
        match record.digests.get(self.steps) {
            _ if self.has_met_damage => {}
            _ if record.allows_reruns && !record.gave_up_keys.is_empty() => {
                record.digests.resize(self.steps, 0);
                record.digests.push(self.digest);
            }
            None => record.digests.push(self.digest),
            Some(&agreed) if agreed == self.digest => {}
            Some(_) => _ = record.first_fork.get_or_insert(self.steps),
        }
        self.steps += 1;
    }

    fn begin_step(&mut self, input: impl Hash) {
        let mut hasher = SipHasher13::new();
        (self.digest, input).hash(&mut hasher);
        self.digest = hasher.finish();
    }
}

impl StateMachine for Audited {
    fn apply(&mut self, command: &[u8], context: &mut Context) -> Vec<u8> {
        self.audit(command, context, |database, context| database.apply(command, context))
    }

    fn begin_command(&mut self, command: &[u8], context: &mut Context) -> Response {
        let planted = (self.bug == Some(Bug::HalfCommit)).then(|| bugs::emptied_piece(command));
        let run = planted.flatten();
        self.audit(command, context, |database, context| {
            database.begin_command(run.as_deref().unwrap_or(command), context)
        })
    }

    fn begin_query(&self, query: &[u8], now: LogTime) -> Response {
        self.database.begin_query(query, now)
    }

    fn prefetch(&self, requests: &[&[u8]]) {
        self.database.prefetch(requests);
    }

    fn take_garbage(&mut self) -> Option<Box<dyn Send>> {
        self.database.take_garbage()
    }

    fn advance(&mut self, now: LogTime) {
        let watch = DamageWatch::begin();
        self.stale.take().into_iter().for_each(|stale| stale.put_back(self.database.tables()));
        // Equal steps must also leave equal states, whatever each member has checkpointed or copied.
        let is_audit = self.audits_tables && self.steps.is_multiple_of(STEPS_PER_TABLE_AUDIT);
        let digests = |(_, table): (_, &mut Table)| table.digest().ok();
        let tables = is_audit.then(|| Vec::from_iter(self.tables().into_iter().map(digests)));
        self.has_met_damage |= watch.has_met_damage();
        self.begin_step((now.as_micros(), tables, is_audit.then(|| self.digest())));
        let mut record = lock(&self.record);
        let before = record.latest_time;
        record.time.on_batch(now);
        drop(record);
        self.database.advance(now);
        self.chronicle(Some([before, now]), watch);
        self.end_step(watch);
        // The chronicle takes what has expired from the first member that meets no damage, and with it the last time.
        if !self.has_met_damage {
            let mut record = lock(&self.record);
            record.latest_time = now.max(before);
            record.chronicle.note_gap(before, now);
        }
    }

    fn set_environment(&mut self, environment: Environment) {
        self.database.set_environment(environment);
    }

    fn release_events(&mut self) {
        self.database.release_events();
    }

    fn query(&self, query: &[u8], now: LogTime) -> Vec<u8> {
        self.database.query(query, now)
    }

    fn snapshot(&self) -> Box<dyn Read + Send> {
        let header = [self.steps as u64, self.digest].map(u64::to_le_bytes).concat();
        Box::new(Cursor::new(header).chain(self.database.snapshot()))
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()> {
        let mut header = [[0; 8]; 2];
        snapshot.read_exact(header.as_flattened_mut())?;
        let [steps, digest] = header.map(u64::from_le_bytes);
        (self.steps, self.digest) = (steps as usize, digest);
        let is_repair = std::mem::take(&mut self.has_met_damage);
        if is_repair && self.bug == Some(Bug::MixedRepair) {
            self.stale = Some(HalfOfTables::take(self.database.tables()));
        }
        lock(&self.record).restores += 1;
        self.database.restore(snapshot)
    }

    fn digest(&self) -> Vec<u8> {
        self.database.digest()
    }

    fn tables(&mut self) -> Vec<(&str, &mut Table)> {
        self.database.tables()
    }

    fn survives_loss(&self) -> bool {
        self.database.survives_loss()
    }

    /// It counts as part of the next step, so all members must give up the same keys before that.
    fn on_loss(&mut self, lost: &[LostHashes]) {
        let watch = DamageWatch::begin();
        self.begin_step(Vec::from_iter(lost.iter().map(|it| (&it.table, &it.hashes))));
        lock(&self.record).gave_up_keys.insert(self.member);
        self.database.on_loss(lost);
        self.has_met_damage |= watch.has_met_damage();
    }

    fn data_size(&self) -> Option<DataSize> {
        self.database.data_size()
    }

    fn next_deadline(&self) -> Option<LogTime> {
        self.database.next_deadline()
    }

    fn is_overdue(&self, query: &[u8], now: LogTime) -> bool {
        self.database.is_overdue(query, now)
    }
}
