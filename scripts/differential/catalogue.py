"""COMMAND must list Valkey's commands, and describe each as Valkey does."""

from differential.compare import Comparison
from differential.replies import Reply, bulk

# These, with their subcommands, are listed in the manual as left out.
LEFT_OUT = {"shutdown", "migrate", "restore-asking", "module", "debug", "script|debug"}
LEFT_OUT |= {"failover", "psync", "replicaof", "slaveof"}
# `check_files.py` has these, with which a connection ends.
FOR_FILES = {"replconf", "sync"}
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


def served_commands(comparison: Comparison) -> set[str]:
    """Those of Valkey's commands and subcommands that are not left out."""
    theirs = map(bulk, as_list(comparison.ask(["COMMAND", "LIST"])[1])[1:])
    return {it for it in theirs if not {it, it.split("|")[0]} & LEFT_OUT}


def options_in(document: Reply) -> set[str]:
    """The tokens among a command's arguments, without those of its subcommands."""
    if isinstance(document, bytes):
        return set()
    options: set[str] = set()
    for before, part in zip(document, document[1:], strict=False):
        if before == b"$5\r\ntoken\r\n":
            options.add(bulk(part).upper())
        elif before != b"$11\r\nsubcommands\r\n":
            options |= options_in(part)
    return options


def never_compared(comparison: Comparison) -> list[str]:
    """The commands and options in Valkey's reference that `comparison` has not been given."""
    missing = []
    for name in sorted(served_commands(comparison) - FOR_FILES):
        # Without Cluster mode, options make no difference.
        is_refused = name.startswith("cluster|")
        document = comparison.ask(["COMMAND", "DOCS", name])[1]
        words = {*name.upper().split("|"), *(() if is_refused else options_in(document))}
        if unsent := words - comparison.words_by_command[name.upper()]:
            missing.append(f"{name}: {' '.join(sorted(unsent))}")
    return missing


def compare_catalogues(comparison: Comparison) -> None:
    ours, theirs = (
        {*map(bulk, it[1:])} for it in map(as_list, comparison.ask(["COMMAND", "LIST"]))
    )
    excused = theirs - served_commands(comparison)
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
