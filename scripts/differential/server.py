"""Commands about the server itself must be taken or refused as Valkey takes or refuses them."""

from pathlib import Path

from differential.catalogue import as_list, served_commands
from differential.compare import PASS_ON, Comparison
from differential.forms import Command
from differential.replies import Reply
from harness import wait_until

ONLY_TYPE = "~"
DIFFERS = "!"

# Valkey's answer depends on whether it has finished the last one.
SAVES = (["BGSAVE", "SCHEDULE"], ["BGREWRITEAOF"])


def kind(reply: Reply) -> Reply:
    """An error, or else the byte that gives a reply's type."""
    if isinstance(reply, list):
        return kind(reply[0])
    return reply if reply.startswith(b"-") else reply[:1]


def lines(comparison: Comparison) -> list[Command]:
    text = Path(__file__).with_name("server.txt").read_text()
    written = [line.split() for line in text.splitlines() if line and not line.startswith("#")]
    names = sorted(served_commands(comparison))
    helps = [[ONLY_TYPE, *name.split("|")] for name in names if name.endswith("|help")]
    # Neither server is in Cluster mode, so only the number of arguments matters.
    for name in names:
        if name.startswith("cluster|"):
            arity = as_list(as_list(comparison.ask(["COMMAND", "INFO", name])[1])[1])[2]
            assert isinstance(arity, bytes)
            written.append([ONLY_TYPE, *name.split("|"), *["1"] * (abs(int(arity[1:])) - 2)])
    return written + helps


def settings_of(command: Command) -> dict[str, list[Command]]:
    """The ways to run a command, each as what is sent."""
    settings = {"alone": [command], "in a script": [["EVAL", PASS_ON, "0", *command]]}
    if command not in SAVES:
        settings["in a transaction"] = [["MULTI"], command, ["EXEC"]]
    return settings


def wait_for_saves(comparison: Comparison) -> None:
    def is_idle() -> bool:
        report = repr(comparison.ask(["INFO", "persistence"])[1])
        return "_in_progress:1" not in report and "_scheduled:1" not in report

    wait_until("Valkey has saved", is_idle)


def compare_server_commands(comparison: Comparison) -> None:
    for line in lines(comparison):
        command = [word for word in line if word not in (ONLY_TYPE, DIFFERS)]
        if DIFFERS in line:
            ours, theirs = comparison.ask(command)
            comparison.judge(command, [b"same" if ours == theirs else b"", b""], "a difference")
            continue
        for place, steps in settings_of(command).items():
            if command in SAVES:
                wait_for_saves(comparison)
            fresh = Comparison(comparison.ports, comparison.protocol)
            for step in steps:
                replies = fresh.ask(step)
                if step == ["EXEC"]:
                    replies = [it[-1] if isinstance(it, list) else it for it in replies]
                replies = [*map(kind, replies)] if ONLY_TYPE in line else replies
                if not comparison.judge(command, replies, place) or step == ["QUIT"]:
                    break
