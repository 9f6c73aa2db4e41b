//! What each control command does.

use std::cmp::Reverse;

use hedgerow_consensus::{MemberIndex, MemberSet};
use hedgerow_machine::LogTime;

use crate::error::Forged;
use crate::ordering::seams::Authority;
use crate::protocol::{
    BatchId, ConfigChange, Control, ControlState, ExcerptRequest, Membership, Refusal,
};

/// Whether a control command that an honest member could have sent has had its effect.
pub(crate) type Verdict = Result<(), Refusal>;

/// Runs a control command of `batch`, whose time is `now`.
pub(crate) fn run(
    state: &mut ControlState,
    batch: BatchId,
    now: LogTime,
    control: &[u8],
    authority: &dyn Authority,
) -> Result<Verdict, Forged> {
    let origin = batch.lane.member;
    match postcard::from_bytes(control).map_err(|_| Forged)? {
        Control::Barrier => {}
        Control::Check { asked_at } if state.is_check_due || asked_at < state.checked_at => {}
        Control::Check { .. } => {
            state.check_motions.insert(origin);
            if is_carried(state, state.check_motions.len()) {
                state.is_check_due = true;
                state.check_motions = MemberSet::default();
            }
        }
        Control::Reconfigure { epoch, change } => {
            let is_ending = state.next_membership.is_some() || state.unsigned.is_some();
            if epoch != state.membership.epoch || is_ending {
                return Ok(Err(Refusal::Overtaken));
            }
            return reconfigure(state, origin, &change, authority);
        }
        Control::Endorse { epoch, .. } if epoch != state.membership.epoch => {}
        Control::Endorse { signature, .. } => authority.on_endorsed(state, origin, signature)?,
        Control::SetDateOffset { from, .. } if from != state.date_offset => {}
        Control::SetDateOffset { to, .. } => move_date(state, origin, to),
        Control::KeyUsed { holder, generation } => {
            authority.check_key_revocation()?;
            let oldest = state.key_generations.entry(holder).or_default();
            *oldest = generation.max(*oldest);
        }
        Control::SetDiskSize(size) => {
            let member = state.membership.voters.get(origin.index()).ok_or(Forged)?.contact.id;
            state.disk_sizes.remove(&member);
            state.disk_sizes.extend(size.map(|bytes| (member, bytes)));
        }
        Control::SetOutOfSpace(is_out) if is_out == state.is_out_of_space => {
            state.space_motions = state.space_motions.without(origin)
        }
        Control::SetOutOfSpace(is_out) => {
            state.space_motions.insert(origin);
            // It takes a quorum to find room again, or members that see different peers would never agree.
            let motions = state.space_motions.len();
            if (is_out && is_carried(state, motions))
                || motions >= state.membership.quorums().quorum()
            {
                state.is_out_of_space = is_out;
                state.space_motions = MemberSet::default();
            }
        }
        Control::DeclareLost(motion) => {
            let has_liars = state.membership.quorums().max_byzantine() > 0;
            if (has_liars && !motion.excused.is_empty())
                || motion.damaged.len() > ExcerptRequest::PLACES_MAX
                || !motion.damaged.iter().all(|part| part.span.is_well_formed())
            {
                return Err(Forged);
            }
            let voters = state.membership.voters.iter().zip((0..).map(MemberIndex));
            let needed = voters.filter(|(voter, _)| !motion.excused.contains(&voter.contact.id));
            let needed = needed.map(|(_, index)| index).collect();
            state.losses.on_motion(origin, motion, batch, now, needed);
        }
    }
    Ok(Ok(()))
}

/// The membership after `change`, or `None` if that would do nothing.
pub(crate) fn membership_after(
    current: &Membership,
    change: &ConfigChange,
    authority: &dyn Authority,
) -> Result<Option<Membership>, Refusal> {
    let Some(next) = current.after(change)? else { return Ok(None) };
    authority.check_change(change, current, &next).map(|()| Some(next))
}

/// Whether that many motions include one from a voter that does not lie.
fn is_carried(state: &ControlState, motions: usize) -> bool {
    motions > state.membership.quorums().max_byzantine()
}

/// The offset moves only as far as some voter that does not lie wants it to.
fn move_date(state: &mut ControlState, origin: MemberIndex, offset: i64) {
    state.date_motions.insert(origin, offset);
    let quorums = state.membership.quorums();
    let motions = state.date_motions.values().copied();
    let later = quorums.credible_high(motions.clone()).filter(|&it| it > state.date_offset);
    let earlier = quorums.credible_high(motions.map(Reverse)).map(|Reverse(it)| it);
    if let Some(offset) = later.or(earlier.filter(|&it| it < state.date_offset)) {
        state.date_offset = offset;
        state.date_motions.clear();
    }
}

fn reconfigure(
    state: &mut ControlState,
    origin: MemberIndex,
    change: &ConfigChange,
    authority: &dyn Authority,
) -> Result<Verdict, Forged> {
    let next = match membership_after(&state.membership, change, authority) {
        Ok(Some(next)) => next,
        verdict => return Ok(verdict.map(drop)),
    };
    let is_agreed = match change {
        ConfigChange::Requested { change, signature } => {
            if !authority.is_authorised(change, state.membership.epoch, signature.as_ref()) {
                return Err(Forged);
            }
            true
        }
        &ConfigChange::Promote { learner, disk } => {
            state.promotion_motions.insert((learner, origin), disk);
            let voters = state.membership.quorums().all().iter();
            let motions = voters.filter(|&voter| state.has_moved_to_promote(voter, learner, disk));
            is_carried(state, motions.count())
        }
        // The member does not vote, so it has taken a quorum of the others to order this.
        ConfigChange::Readmit { .. } if authority.readmits() => true,
        ConfigChange::Readmit { .. } => return Err(Forged),
        &ConfigChange::Upgrade(version) => {
            state.upgrade_motions.insert(origin, version);
            is_carried(state, state.upgrade_motions.values().filter(|&&it| it == version).count())
        }
    };
    if is_agreed {
        authority.enact(state, next);
    }
    Ok(Ok(()))
}
