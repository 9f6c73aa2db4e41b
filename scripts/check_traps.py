"""Undo each repair to RACS, Rabia and HotStuff in a copy of the engines, and see its test fail.

Usage: check_traps.py

The tests themselves run with all the others. This shows that they can fail.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COPY = ROOT / "target" / "traps"
SOURCE = Path("crates/consensus/src")


@dataclass
class Trap:
    name: str
    file: str
    repaired: str
    unrepaired: str
    # Each must fail.
    tests: list[str]


RACS_MODEL = "model::racs"
RABIA_MODEL = "model::rabia"
TRAPS = [
    Trap(
        "RACS: voting after timing out",
        "racs/leader_path.rs",
        "if !self.is_frozen() && self.raise_high(chain.tip) {",
        "if self.raise_high(chain.tip) {",
        ["a_member_that_has_timed_out_votes_no_more", RACS_MODEL],
    ),
    Trap(
        "RACS: rank is (view, round)",
        "racs/block.rs",
        "pub(super) is_elected: bool,\n    pub(super) round: LogPosition,",
        "pub(super) round: LogPosition,\n    pub(super) is_elected: bool,",
        ["a_long_tail_does_not_beat_the_elected_block"],
    ),
    Trap(
        "RACS: a leader proposes before the new-views",
        "racs/leader_path.rs",
        "new_views.best(self.quorums)",
        "Some(new_views.best.1)",
        ["a_new_leader_waits_for_a_quorums_reports"],
    ),
    Trap(
        "RACS: leaving a fallback restores a stale block's view",
        "racs/fallback.rs",
        "        is_over\n    }",
        "if is_over && self.rank(self.high()).is_elected"
        " { self.view_state.view = self.high().view } is_over }",
        ["a_fallback_never_brings_back_an_earlier_views_elected_block"],
    ),
    Trap(
        "RACS: fallback blocks must outrank the best report",
        "racs/fallback.rs",
        "if self.fallback.approved.insert(id) {",
        "if id.round <= self.fallback.timeouts.best.1.round { return }"
        " if self.fallback.approved.insert(id) {",
        ["a_tail_that_one_member_has_seen_does_not_stall_the_fallback"],
    ),
    Trap(
        "RACS: a timeout is not echoed",
        "racs/fallback.rs",
        "self.vouch(to, Body::Timeout(",
        "self.vouch(if self.heard_in_view.is_empty() { to } else { self.quorums.me().into() }, "
        "Body::Timeout(",
        ["a_timeout_that_reaches_one_member_stalls_nobody"],
    ),
    Trap(
        "RACS: only completes end a view",
        "racs/mod.rs",
        "self.keep_up(message.view, out);",
        "self.keep_up(0, out); if message.view > self.view_state.view { return None }",
        ["a_complete_that_reaches_one_member_stalls_nobody"],
    ),
    Trap(
        "RACS: voting for the elected block without taking it",
        "racs/fallback.rs",
        "self.raise_high(id);",
        "",
        ["a_vote_for_the_elected_block_outlives_a_restart", RACS_MODEL],
    ),
    Trap(
        "RACS: taking the elected block only in memory",
        "racs/fallback.rs",
        "does not show the coin.\n            self.save(out);",
        "",
        ["a_vote_for_the_elected_block_outlives_a_restart"],
    ),
    Trap(
        "RACS: a leader resumes after a restart",
        "racs/mod.rs",
        "boot == Boot::Recovered &&",
        "false &&",
        ["a_leader_that_restarts_never_reuses_a_rank"],
    ),
    Trap(
        "RACS: a fallback block leaves before its sync",
        "racs/fallback.rs",
        "self.vouch(self.quorums.all(), Body::Fallback(",
        "self.tell(self.quorums.all(), Body::Fallback(",
        ["a_member_that_restarts_never_builds_a_second_block_of_one_level"],
    ),
    Trap(
        "RACS: a barrier asks what is committed",
        "racs/mod.rs",
        "self.rank(self.high()).into()",
        "self.rank(self.tree.committed()).into()",
        ["a_barrier_covers_a_block_that_only_its_leader_knows_to_be_committed", RACS_MODEL],
    ),
    Trap(
        "RACS: a barrier confirms only the view",
        "racs/mod.rs",
        "(self.rank(committed) >= rank)",
        "(committed.view >= rank.view)",
        ["a_barrier_on_the_leader_covers_what_its_own_views_fallback_committed"],
    ),
    Trap(
        "Rabia: decide and leave",
        "rabia/mod.rs",
        "out.share(slot..=slot, members);",
        "",
        ["a_member_that_has_decided_does_not_fall_silent"],
    ),
    Trap(
        "Rabia: states and votes are bare bits",
        "rabia/ballot.rs",
        "let candidate = || self.candidate.clone();",
        "let candidate = || None;",
        ["the_survivors_know_the_value_that_the_coin_takes", "a_slot_never_has_two_outcomes"],
    ),
    Trap(
        "Rabia: only the origin fills the queues",
        "rabia/mod.rs",
        "Self::cuts(&message).for_each(|cut| self.queue.add(cut));",
        "if let Message::Offer(cut) = &message { self.queue.add(cut) }",
        ["queues_that_a_dead_origin_left_unequal_do_not_forfeit_for_ever"],
    ),
    Trap(
        "Rabia: a restart forgets what was said",
        "rabia/mod.rs",
        "if statement.step() > open.ballot.said().len() as u64 {",
        "if false {",
        ["a_member_that_restarts_says_what_it_said_before", RABIA_MODEL],
    ),
    Trap(
        "Rabia: a statement leaves before its sync",
        "rabia/mod.rs",
        "out.send_after(self.written, quorums.all(),",
        "out.send(quorums.all(),",
        ["no_statement_leaves_before_its_sync"],
    ),
    Trap(
        "Rabia: a quorum is (n + 1) / 2",
        "members.rs",
        "size as u8 / 2 + 1",
        "(size as u8 + 1) / 2",
        ["two_pairs_of_four_members_decide_nothing", "a_slot_never_has_two_outcomes"],
    ),
    Trap(
        "Rabia: a barrier asks what is decided",
        "rabia/mod.rs",
        "ReadIndex(self.touched_slot().into())",
        "ReadIndex(self.decided.furthest().into())",
        ["a_barrier_covers_a_slot_that_one_member_knows_to_be_decided_and_drives_it", RABIA_MODEL],
    ),
    Trap(
        "HotStuff: the commit point can fall",
        "hotstuff/tree.rs",
        "if root.position >= self.root.position {",
        "if true {",
        ["an_old_proposal_or_decision_does_not_rewind"],
    ),
    Trap(
        "HotStuff: leaders take turns at each view",
        "hotstuff/leader.rs",
        "ViewNumber { term, step: high.block.view.step + 1 }",
        "ViewNumber { term: term + 1, step: 0 }",
        ["any_three_of_four_commit"],
    ),
    Trap(
        "HotStuff: parent links are enough to commit",
        "hotstuff/safety.rs",
        "chain.last().filter(|_| is_unbroken)",
        "chain.last()",
        ["certified_blocks_whose_views_are_not_consecutive"],
    ),
    Trap(
        "HotStuff: votes go by height",
        "hotstuff/safety.rs",
        "view > self.voted",
        "(view.step > self.voted.step || self.voted.step == 0)",
        ["a_leader_cannot_use_up_views_or_positions"],
    ),
    Trap(
        "HotStuff: a certificate is taken for any branch",
        "hotstuff/safety.rs",
        "block.parent == parent.block",
        "true",
        ["a_certificate_from_another_branch"],
    ),
    Trap(
        "HotStuff: no lock",
        "hotstuff/safety.rs",
        "certified >= self.lock",
        "true",
        ["a_new_leader_cannot_go_below"],
    ),
    Trap(
        "HotStuff: what timeouts report is ignored",
        "hotstuff/safety.rs",
        "certified >= timeouts.highest()",
        "true",
        ["a_new_leader_cannot_go_below"],
    ),
    Trap(
        "HotStuff: voting after timing out",
        "hotstuff/safety.rs",
        "&& self.report_in(view.term).is_none()",
        "",
        ["a_member_that_has_timed_out_votes_no_more_in_that_term"],
    ),
    Trap(
        "HotStuff: votes are counted by view",
        "hotstuff/leader.rs",
        "if vote.0 != ballot.block || ",
        "if ",
        ["a_vote_for_another_block_spoils_no_certificate"],
    ),
    Trap(
        "HotStuff: a restart forgets the vote",
        "hotstuff/mod.rs",
        "blocks.chain([self.state()]).collect()",
        "blocks.collect()",
        ["a_member_that_restarts_between_two_proposals"],
    ),
    Trap(
        "HotStuff: blocks are not logged",
        "hotstuff/voter.rs",
        "out.persist(Record(Kept::Block(block)));",
        "",
        ["survives_the_power_failing_everywhere"],
    ),
    Trap(
        "HotStuff: the last certificate is not announced",
        "hotstuff/leader.rs",
        "return self.announce(out);",
        "return;",
        ["and_then_all_fall_silent"],
    ),
]


def fails(test: str) -> bool:
    command = ["cargo", "test", "--quiet", "--lib", "--package", "hedgerow-consensus", test]
    # A test that fails does so early, so building takes longer than running.
    environment = os.environ | {
        "CARGO_TARGET_DIR": str(COPY / "target"),
        "CARGO_PROFILE_DEV_OPT_LEVEL": "0",
        "CARGO_INCREMENTAL": "1",
        "RUST_BACKTRACE": "0",
    }
    run = subprocess.run(command, cwd=COPY, env=environment, capture_output=True, text=True)
    assert "test result:" in run.stdout, f"it does not build:\n{run.stderr}"
    return "test result: FAILED" in run.stdout


def main() -> None:
    shutil.rmtree(COPY / "crates", ignore_errors=True)
    shutil.copytree(ROOT / "crates", COPY / "crates", copy_function=shutil.copy)
    for name in ["Cargo.toml", "Cargo.lock", "README.md"]:
        shutil.copy(ROOT / name, COPY)
    assert not any(map(fails, ["racs::tests", "rabia::tests::stories", "hotstuff::tests"])), (
        "tests fail with every repair in place"
    )

    unnoticed = []
    for trap in TRAPS:
        path, source = COPY / SOURCE / trap.file, (ROOT / SOURCE / trap.file).read_text()
        assert source.count(trap.repaired) == 1, f"{trap.name}: the code has changed"
        path.write_text(source.replace(trap.repaired, trap.unrepaired))
        passing = [test for test in trap.tests if not fails(test)]
        path.write_text(source)
        print(f"{'UNNOTICED' if passing else 'caught'}: {trap.name}", flush=True)
        unnoticed += passing
    if unnoticed:
        sys.exit(f"these pass without their repair: {', '.join(unnoticed)}")


if __name__ == "__main__":
    main()
