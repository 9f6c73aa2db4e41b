"""COMMAND must list Valkey's commands, and describe each as Valkey does."""

from differential.compare import Comparison
from differential.replies import Reply, bulk

# These, with their subcommands, are listed in the manual as left out.
LEFT_OUT = {"shutdown", "migrate", "restore-asking", "module", "debug", "script|debug"}
LEFT_OUT |= {"failover", "psync", "replconf", "replicaof", "slaveof", "sync"}
LEFT_OUT |= {"pfdebug", "pfselftest"}

# Valkey words these fields itself.
PROSE = {"notes", "summary", "complexity", "history", "since", "name", "display_text"}
PROSE |= {"doc_flags", "deprecated_since", "replaced_by", "subcommands"}


def without_prose(reply: Reply) -> Reply:
    """For replies in RESP3, where a map can be told from a list."""
    if isinstance(reply, bytes):
        return reply
    header, *rest = reply
    if not (isinstance(header, bytes) and header.startswith(b"%")):
        return [header, *map(without_prose, rest)]
    pairs = zip(rest[::2], rest[1::2], strict=True)
    # Valkey also gives this index for some arguments that are no keys.
    ignored = PROSE if b"$3\r\nkey\r\n" in rest else {*PROSE, "key_spec_index"}
    return [[name, without_prose(value)] for name, value in pairs if bulk(name) not in ignored]


def compare_catalogues(comparison: Comparison) -> None:
    ours, theirs = (
        {*map(bulk, it[1:])} for it in map(as_list, comparison.ask(["COMMAND", "LIST"]))
    )
    excused = {it for it in theirs if {it, it.split("|")[0]} & LEFT_OUT}
    if missing := (theirs - excused - ours) | (excused & ours):
        comparison.differences.append(f"COMMAND LIST and the exceptions differ in {missing}")
    for name in sorted(ours & theirs):
        # A command's subcommands come last, in no certain order.
        infos = [as_list(as_list(it)[1])[:-1] for it in comparison.ask(["COMMAND", "INFO", name])]
        comparison.judge(["COMMAND INFO", name], [*map(without_prose, infos)], "the catalogue")
        documents = comparison.ask(["COMMAND", "DOCS", name])
        comparison.judge(["COMMAND DOCS", name], [*map(without_prose, documents)], "the catalogue")


def as_list(reply: Reply) -> list[Reply]:
    assert isinstance(reply, list), reply
    return reply
