//! The three kinds of work that the keyspace leaves to a worker, each on clones of its own.

use hedgerow_machine::{Cancellation, Environment, Response, SlowReply, Source};

use crate::interpreter::{
    self, CHANGED_BYTES_MAX, Confinement, Halt, LateRead, Pace, Setting, TOO_MANY_CHANGES, claim_of,
};
use crate::item::{self, Words};
use crate::keyspace::{Access, Keyspace, Phase, ReservationId};
use crate::outlet::Streaming;
use crate::permissions::Policy;
use crate::program::{self, Caller, Form, Place, Program};
use crate::resp::Reply;
use crate::slow_commands::Role;
use crate::steps::{Cause, Computed, Standing, Stop};
use crate::summary::summarize;

/// The queues of work. Each has threads of its own, so that no script that never ends delays a plain read, and
/// no reader keeps a writer's keys reserved.
const READS: &str = "reads";
const SCRIPTS: &str = "scripts";
const WRITES: &str = "writes";

/// Has a worker call `work`, which holds `held_bytes` meanwhile, in what `setting` is now.
fn on_worker(
    queue: &'static str,
    Setting { policy, now, version, .. }: Setting<'_>,
    cancellation: Cancellation,
    held_bytes: usize,
    work: impl FnOnce(Setting<'_>) -> Vec<u8> + Send + 'static,
) -> SlowReply {
    let (users, room, own) = (policy.users.clone(), policy.room, cancellation.clone());
    let reply = SlowReply::new(cancellation, move || {
        let policy = Policy { users: &users, room };
        work(Setting { policy, now, version, pace: Pace::OnWorker(&own), kept_since: None })
    });
    reply.in_queue(queue).holding(held_bytes)
}

/// The replies, and where the program has stopped if it has.
pub(crate) fn conclude(reply: Reply, stop: Option<Stop>) -> Vec<u8> {
    stop.into_iter().fold(reply.into_bytes(), |replies, stop| stop.after(replies))
}

/// Puts the replies to a logged program's large reads in their places among the others.
pub(crate) fn answer_late(
    setting: Setting<'_>,
    environment: Environment,
    others: Reply,
    reads: Vec<LateRead>,
    stop: Option<Stop>,
) -> Response {
    let summary = summarize(reads[0].caller, &reads[0].item);
    let held_bytes = others.len() + reads.iter().map(LateRead::bytes).sum::<usize>();
    let slow = on_worker(READS, setting, Cancellation::default(), held_bytes, move |setting| {
        let (mut reply, mut keyspace) = (Reply::new(others.protocol, true), Keyspace::default());
        keyspace.set_environment(environment);
        let (others, mut taken) = (others.into_bytes(), 0);
        for LateRead { offset, database, caller, item } in reads {
            reply.raw(&others[std::mem::replace(&mut taken, offset)..offset]);
            *keyspace.db_mut(caller.db) = database;
            interpreter::run(Access::Read(&keyspace), setting, None, caller, &item, &mut reply);
        }
        reply.raw(&others[taken..]);
        conclude(reply, stop)
    });
    Response::Slow(slow).summarized(|| summary)
}

/// Runs what is left of a query, after `done` items that have their replies.
pub(crate) fn finish_query(
    keyspace: &Keyspace,
    setting: Setting<'_>,
    Program { caller, sending, items }: Program<'_>,
    done: usize,
    mut reply: Reply,
) -> Response {
    let has_script =
        |item: Words<'_>| claim_of(&item, caller, sending, setting.policy, keyspace).has_script;
    let (queue, cancellation) =
        (if item::split(items).any(has_script) { SCRIPTS } else { READS }, Cancellation::default());
    let (summary, held_bytes) = (summarize(caller, items), items.len() + reply.len());
    let Some(place) = keyspace.slow_commands.enqueue(queue, held_bytes) else {
        // The items that have run are only reads, so they can run again.
        let refusal = Stop { done: 0, cause: Cause::MustWait }.after(Vec::new());
        return Response::Slow(SlowReply::refusal(refusal)).summarized(|| summary);
    };
    // A kill must also end a script that has yet to start.
    let listing = item::split(items)
        .take(1)
        .any(has_script)
        .then(|| keyspace.slow_commands.begin(Role::Script, cancellation.clone()));
    let (clone, items) = (keyspace.cow_clone(), items.to_vec());
    let source = Source::default();
    if sending.place == Place::FirstAndStreamable
        && let Some(outlet) = keyspace.slow_commands.outlet_of(sending.connection)
    {
        reply.stream(Streaming {
            outlet,
            source: source.clone(),
            piece_bytes: keyspace.slices.reply_piece_bytes,
        });
    }
    let slow = on_worker(queue, setting, cancellation, held_bytes, move |setting| {
        let _place = place;
        if let Some(error) = listing.and_then(|it| it.abort()?.error()) {
            reply.error(error.text());
            let has_more = item::split(&items).nth(1).is_some();
            return conclude(
                reply,
                has_more.then_some(Stop { done: done + 1, cause: Cause::Interrupted }),
            );
        }
        let run = interpreter::run(Access::Read(&clone), setting, None, caller, &items, &mut reply);
        conclude(reply, run.halt.map(|halt| Stop { done: done + run.done, cause: halt.cause() }))
    });
    Response::Slow(slow.reading(source)).summarized(|| summary)
}

/// Runs the item of a reservation, and gathers its changes.
pub(crate) fn run_reserved(
    keyspace: &Keyspace,
    setting: Setting<'_>,
    id: ReservationId,
    program: &[u8],
) -> Response {
    let reservation =
        keyspace.metadata.reservations.get(id).filter(|it| it.phase == Phase::Running);
    let Some((reservation, Program { caller, items, .. })) =
        reservation.zip(program::open(program))
    else {
        return Response::Ready(
            Standing::Aborted(keyspace.metadata.reservations.abort_of(id)).encode(),
        );
    };
    let caller = Caller { connection: reservation.claim.connection, ..caller };
    let (mut clone, mut confinement) = (keyspace.clone_to_change(id), Confinement::to(reservation));
    let is_upload = item::split(items).any(|words| matches!(Form::of(&words), Form::Upload { .. }));
    let upload = keyspace
        .slow_commands
        .outlet_of(caller.connection)
        .filter(|_| is_upload)
        .and_then(|it| it.upload());
    let (slots, item) = (clone.metadata.slots, upload.unwrap_or_else(|| items.to_vec().into()));
    let mut summary = summarize(caller, items);
    summary.reserves_keys = !reservation.claim.keys.is_empty();
    let queue = if summary.reserves_keys { WRITES } else { SCRIPTS };
    let cancellation = Cancellation::default();
    let listing = keyspace.slow_commands.begin(Role::Worker(id), cancellation.clone());
    let slow = on_worker(queue, setting, cancellation, items.len(), move |setting| {
        let _listing = listing;
        let (access, mut reply) = (Access::Write(&mut clone), Reply::new(caller.protocol, true));
        let halt =
            interpreter::run(access, setting, Some(&mut confinement), caller, &item, &mut reply)
                .halt;
        let is_too_large =
            reply.len() + clone.changed_bytes() + confinement.deferred_bytes > CHANGED_BYTES_MAX;
        match halt.or(is_too_large.then_some(Halt::Failed(TOO_MANY_CHANGES))) {
            None => {
                let pieces = clone.pieces_of_changes(&slots, &confinement.deferred);
                drop(clone);
                Computed::encode(reply.into_bytes(), pieces)
            }
            Some(Halt::Failed(error)) => {
                reply.truncate(0);
                reply.error(error.text());
                Computed::encode(reply.into_bytes(), vec![Vec::new()])
            }
            Some(halt) => Stop { done: 0, cause: halt.cause() }.after(Vec::new()),
        }
    });
    let slow = slow.vouching(move |result| Computed::decode(result).map(|it| it.voucher(id)));
    Response::Slow(slow).summarized(|| summary)
}
