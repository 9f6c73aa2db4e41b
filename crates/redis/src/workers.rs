//! The three kinds of work that the keyspace leaves to a worker, each on clones of its own.

use hedgerow_machine::{Cancellation, Response, SlowReply};

use crate::interpreter::{self, Confinement, Halt, LateRead, Pace, Setting};
use crate::keyspace::{Access, Keyspace, Phase, ReservationId};
use crate::permissions::Policy;
use crate::program::{self, Program};
use crate::resp::Reply;
use crate::steps::{Computed, Standing, Stop};

/// Has a worker call `work` in what `setting` is now.
fn on_worker(
    Setting { policy, now, version, .. }: Setting<'_>,
    cancellation: Cancellation,
    work: impl FnOnce(Setting<'_>) -> Vec<u8> + Send + 'static,
) -> Response {
    let (users, is_over_quota, own) =
        (policy.users.to_vec(), policy.is_over_quota, cancellation.clone());
    Response::Slow(SlowReply::new(cancellation, move || {
        let policy = Policy { users: &users, is_over_quota };
        work(Setting { policy, now, version, pace: Pace::OnWorker(&own) })
    }))
}

/// The replies, and where the program has stopped if it has.
pub(crate) fn conclude(reply: Reply, stop: Option<Stop>) -> Vec<u8> {
    stop.into_iter().fold(reply.into_bytes(), |replies, stop| stop.after(replies))
}

/// Puts the replies to a logged program's large reads in their places among the others.
pub(crate) fn answer_late(
    setting: Setting<'_>,
    others: Reply,
    reads: Vec<LateRead>,
    stop: Option<Stop>,
) -> Response {
    on_worker(setting, Cancellation::default(), move |setting| {
        let mut reply = Reply::new(others.protocol, true);
        let (others, mut taken) = (others.into_bytes(), 0);
        for LateRead { offset, clone, caller, item } in reads {
            reply.raw(&others[std::mem::replace(&mut taken, offset)..offset]);
            interpreter::run(Access::Read(&clone), setting, None, caller, &item, &mut reply);
        }
        reply.raw(&others[taken..]);
        conclude(reply, stop)
    })
}

/// Runs what is left of a query, after `done` items that have their replies.
pub(crate) fn finish_query(
    keyspace: &Keyspace,
    setting: Setting<'_>,
    Program { caller, items, .. }: Program<'_>,
    done: usize,
    mut reply: Reply,
) -> Response {
    let (clone, items) = (keyspace.cow_clone(), items.to_vec());
    on_worker(setting, Cancellation::default(), move |setting| {
        let run = interpreter::run(Access::Read(&clone), setting, None, caller, &items, &mut reply);
        conclude(reply, run.halt.map(|halt| Stop { done: done + run.done, cause: halt.cause() }))
    })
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
        return Response::Ready(Standing::Aborted.encode());
    };
    let (mut clone, mut confinement) = (keyspace.clone_to_change(id), Confinement::to(reservation));
    let (slots, item) = (clone.metadata.slots, items.to_vec());
    on_worker(setting, keyspace.slow_commands.cancellation_of(id), move |setting| {
        let (access, mut reply) = (Access::Write(&mut clone), Reply::new(caller.protocol, true));
        match interpreter::run(access, setting, Some(&mut confinement), caller, &item, &mut reply)
            .halt
        {
            None => {
                let pieces = clone.pieces_of_changes(&slots, &confinement.commands);
                drop(clone);
                Computed::encode(reply.into_bytes(), pieces)
            }
            Some(Halt::Failed(error)) => {
                reply.error(error.text());
                Computed::encode(reply.into_bytes(), vec![Vec::new()])
            }
            Some(halt) => Stop { done: 0, cause: halt.cause() }.after(Vec::new()),
        }
    })
}
