"""Random ACL rules must read back as Valkey's do, and allow the same commands."""

import random

from differential.compare import Comparison
from differential.forms import Command, Forms

RULE_WORDS = """
    on off nopass resetpass >a >b reset sanitize-payload skip-sanitize-payload clearselectors
    ~s* ~l1 ~?2 ~[htz]1 %R~* %W~* %r~h* %W~z? %RW~x* %R~s* allkeys ~* resetkeys resetkeys
    &news &n?w* allchannels resetchannels db=0 db=1,0 db=2 alldbs alldbs resetdbs
    +@all +@all +@all allcommands -@all nocommands +@read +@write -@write -@read +@fast -@slow
    -@dangerous +@string -@hash +@sortedset -@keyspace +@stream -@blocking -debug
    +get -get +SET -del +xinfo -xinfo|stream +xgroup|create -xgroup +select|1 -select +get|s1
"""
RULES = [*RULE_WORDS.split(), "(+@all ~s1)", "(%R~* +@read)", "(db=1 +@write allkeys)"]
# Of several mistakes the two may name different ones, so these come alone.
MISTAKES = "#12 %X~a db=x +@nosuch +nosuch +config|nosuch -get|s1 (+@all (on) nonsense"
EPISODE_CHANGES = 12
COMMANDS_PER_CHANGE = 15

# Valkey refuses SORT's lookups as it runs, and lets COPY and MOVE read a forbidden database.
UNCOMPARED = {"SORT", "SORT_RO", "COPY", "MOVE", "CONFIG"}


def is_comparable(comparison: Comparison, command: Command) -> bool:
    """A malformed command fails either way, but the two may take different words for its keys."""
    # In Valkey no pattern but `~*` matches the empty key.
    if command[0] in UNCOMPARED or "" in command:
        return False
    if command[0] == "SWAPDB" and not all(it.isdigit() and int(it) < 16 for it in command[1:]):
        return False
    ours, theirs = comparison.ask(["COMMAND", "GETKEYS", *command])
    has_keys = isinstance(theirs, list) and len(theirs) > 1
    return ours == theirs and (has_keys or b"no key arguments" in theirs)


def compare_rights(comparison: Comparison, seeds: range) -> None:
    def compare(command: Command, seed: int) -> bool:
        return comparison.judge(command, comparison.ask(command), f"rights, seed {seed}")

    for seed in seeds:
        rng, forms = random.Random(seed), Forms(seed)
        compare(["ACL", "SETUSER", "app", "reset", "+@all"], seed)
        for _ in range(EPISODE_CHANGES):
            rules = rng.choice(RULES).split() + rng.choice([[], ["resetkeys", rng.choice(RULES)]])
            rules = ["resetkeys", rng.choice(MISTAKES.split())] if rng.random() < 0.1 else rules
            change = ["ACL", "SETUSER", "app", *rules]
            shown = (["ACL", "GETUSER", "app"], ["ACL", "LIST"])
            if not all(compare(command, seed) for command in (change, *shown)):
                break
            for command in forms.episode(COMMANDS_PER_CHANGE):
                if is_comparable(comparison, command):
                    compare(["ACL", "DRYRUN", "app", *command], seed)
    compare(["ACL", "DELUSER", "app", "nobody"], 0)
