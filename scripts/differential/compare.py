"""A reply must be Valkey's, and so must the notifications of each command."""

import os
from collections import defaultdict
from pathlib import Path

from differential.forms import Command, Forms
from differential.replies import Connection, Reply, bulk, comparable, shape

EPISODE_COMMANDS = 100
DRAWS_PER_FORM = 30
OK = b"+OK\r\n"
PONG: Reply = [b"*2\r\n", b"$4\r\npong\r\n", b"$0\r\n\r\n"]

LIBRARY = """#!lua name=lists
redis.register_function{function_name = 'peek', flags = {'no-writes'},
    callback = function(keys) return redis.call('lindex', keys[1], 0) end}
redis.register_function('poke', function(keys, args)
    return redis.call('rpush', keys[1], args[1]) end)
"""
CONTENTS = """
    GET s1; GET s2; LRANGE l1 0 -1; LRANGE l2 0 -1; HGETALL h1; HGETALL h2; SMEMBERS t1; SMEMBERS t2
    ZRANGE z1 0 -1 WITHSCORES; ZRANGE z2 0 -1 WITHSCORES; XINFO STREAM x1 FULL; XINFO STREAM x2 FULL
    HPEXPIRETIME h1 FIELDS 3 a b c; GET p1; GET p2; ZRANGE e1 0 -1 WITHSCORES
KEYS *
"""
DUMPED_KEYS = ["s1", "l1", "h1", "t1", "z1", "x1", "x2", "p1", "e1"]

# Some episodes send these through a script, unless they are within a transaction.
PASS_ON = "return redis.pcall(unpack(ARGV))"
NOT_FOR_SCRIPTS = {
    "MULTI",
    "EXEC",
    "DISCARD",
    "WATCH",
    "UNWATCH",
    "SELECT",
    "COMMAND",
    "COMMANDLOG",
}

# Each command, and how many replies it gets. The second connection's are marked with `>`.
CONVERSATION = [
    ("UNSUBSCRIBE", 1),
    ("SUBSCRIBE news other news", 3),
    ("PSUBSCRIBE n* [", 2),
    ("SSUBSCRIBE news", 1),
    ("> PUBLISH news hello", 2),
    ("> SPUBLISH news hello", 1),
    ("> PUBSUB NUMSUB news none", 0),
    ("> PUBSUB NUMPAT", 0),
    ("> PUBSUB CHANNELS n*", 0),
    ("PING", 1),
    ("PING word", 1),
    ("GET k", 1),
    ("UNSUBSCRIBE other none", 2),
    ("PUNSUBSCRIBE [", 1),
    ("PUNSUBSCRIBE", 1),
    ("SUNSUBSCRIBE", 1),
    ("UNSUBSCRIBE", 1),
    ("> PUBLISH news nobody", 0),
    *[(it, 1) for it in ["MULTI", "SUBSCRIBE news", "GET k", "PSUBSCRIBE n*", "SSUBSCRIBE news"]],
    *[("PUNSUBSCRIBE", 1), ("EXEC", 1), ("> PUBLISH news hello", 1), ("UNSUBSCRIBE", 1)],
    ("FUNCTION LIST WITHCODE LIBRARYNAME none", 1),
    ("FUNCTION DELETE none", 1),
    ("FUNCTION LOAD return", 1),
    ("FUNCTION STATS", 1),
    ("FUNCTION DELETE lists", 1),
    ("FUNCTION FLUSH", 1),
    *[("CLIENT REPLY OFF", 0), ("ECHO unheard", 0), ("CLIENT REPLY ON", 1)],
    *[("CLIENT REPLY SKIP", 0), ("ECHO unheard", 0), ("ECHO heard", 1)],
    ("SUBSCRIBE news", 1),
    ("RESET", 1),
]

TRACKING = [
    *[("CLIENT TRACKING ON", 1), ("MGET a b", 1), ("> SET a 1", 1), ("> SET a 2", 0)],
    *[("> SET b 1", 1), ("GET a", 1), ("> PEXPIRE a 1", 1), ("GET b", 1), ("> FLUSHALL", 1)],
    *[("CLIENT TRACKING ON OPTIN", 1), ("GET a", 1), ("CLIENT CACHING YES", 1), ("GET b", 1)],
    *[("> MSET a 1 b 1", 1), ("CLIENT TRACKING ON OPTOUT", 1), ("CLIENT TRACKING OFF", 1)],
    *[("CLIENT TRACKING ON OPTOUT", 1), ("CLIENT CACHING NO", 1), ("CLIENT TRACKINGINFO", 1)],
    *[("GET a", 1), ("GET b", 1), ("> DEL a b", 1), ("CLIENT TRACKING OFF", 1)],
    *[("CLIENT TRACKING ON BCAST PREFIX a PREFIX ab", 1), ("CLIENT TRACKING ON PREFIX a", 1)],
    *[("CLIENT TRACKING ON BCAST NOLOOP PREFIX a", 1), ("> SET b 1", 0), ("> SET ab 1", 1)],
    *[("SET ac 1", 1), ("CLIENT TRACKINGINFO", 1), ("CLIENT TRACKING OFF", 1), ("PING", 1)],
]


def commands_in(text: str) -> list[Command]:
    return [command.split() for command in text.strip().replace("\n", ";").split(";")]


def parting(ours: Reply, theirs: Reply) -> str:
    """The first place where two replies differ, with what comes just before."""
    texts = [repr(ours), repr(theirs)]
    start = max(0, len(os.path.commonprefix(texts)) - 100)
    return "\n  got  {:.300}\n  want {:.300}".format(*(text[start:] for text in texts))


class Comparison:
    def __init__(self, ports: list[int], protocol: int) -> None:
        """`ports` are Hedgerow's and Valkey's."""
        self.ports, self.protocol = ports, protocol
        self.connections = [Connection(port) for port in ports]
        self.listeners: list[Connection] = []
        self.queued: list[Command] = []
        self.is_in_transaction = False
        self.compared = 0
        self.words_by_command: defaultdict[str, set[str]] = defaultdict(set)
        self.differences: list[str] = []
        self.ask(["HELLO", str(protocol)])

    def ask(self, command: Command) -> list[Reply]:
        for connection in self.connections:
            connection.send(command)
        return [connection.receive() for connection in self.connections]

    def comparable(self, command: Command, reply: Reply) -> Reply:
        if command == ["EXEC"] and isinstance(reply, list):
            return [reply[0], *map(comparable, self.queued, reply[1:])]
        return comparable(command, reply)

    def record_sent(self, command: Command) -> None:
        words = " ".join(command).upper().split() or [""]
        for name in (words[0], "|".join(words[:2])):
            self.words_by_command[name].update(words)

    def judge(self, command: Command, replies: list[Reply], place: str) -> bool:
        """Return whether the two agree, and so still hold the same data."""
        ours, theirs = (self.comparable(command, reply) for reply in replies)
        self.compared += 1
        self.record_sent(command)
        if ours != theirs:
            shown = f"{command} {self.queued}{parting(ours, theirs)}"
            self.differences.append(f"RESP{self.protocol}, {place}: {shown}")
        return ours == theirs

    def notifications(self) -> list[Reply]:
        """What each listener has heard since the last call."""
        heard: list[Reply] = []
        for listener in self.listeners:
            listener.send(["PING"])
            heard.append([*iter(listener.receive, PONG)])
        return heard

    def check(self, command: Command, place: str, through_script: bool = False) -> bool:
        is_wrapped = (
            through_script and not self.is_in_transaction and command[0] not in NOT_FOR_SCRIPTS
        )
        replies = self.ask(["EVAL", PASS_ON, "0", *command] if is_wrapped else command)
        place += ", in a script" if is_wrapped else ""
        agree = self.judge(command, replies, place)
        # Each server pops members of its own choice.
        is_random = any(it[0] == "SPOP" for it in [command, *self.queued])
        if (heard := self.notifications()) and agree and not is_random:
            agree = self.judge(["the notifications of", *command], heard, place)
        if replies[0] == b"+QUEUED\r\n":
            self.queued.append(command)
            return agree
        self.is_in_transaction |= command == ["MULTI"]
        if command[0] == "EXEC" or command == ["DISCARD"]:
            self.queued, self.is_in_transaction = [], False
        return agree and not is_random

    def start_afresh(self) -> None:
        self.queued, self.is_in_transaction = [], False
        for command in commands_in("DISCARD; UNWATCH; SELECT 0; FLUSHALL; SCRIPT FLUSH"):
            self.ask(command)
        self.notifications()

    def listen(self, is_on: bool) -> None:
        self.ask(["CONFIG", "SET", "notify-keyspace-events", "KEA" if is_on else ""])
        for listener in self.listeners:
            listener.send(["RESET"])
            listener.receive()
        self.listeners = [Connection(port) for port in self.ports if is_on]
        for listener in self.listeners:
            listener.send(["PSUBSCRIBE", "__key*"])
            listener.receive()

    def exchange_dumps(self, place: str) -> None:
        """Each server restores the other's values."""
        for key in DUMPED_KEYS:
            payloads = self.ask(["DUMP", key])
            self.judge(["DUMP", key], [*map(shape, payloads)], place)
            if payloads[0] in (b"$-1\r\n", b"_\r\n"):
                continue
            for connection, payload in zip(self.connections, payloads[::-1], strict=True):
                connection.send(["RESTORE", key, "0", bulk(payload), "REPLACE"])
            replies = [connection.receive() for connection in self.connections]
            self.judge(["RESTORE", key], [replies, [OK] * 2], place)
        self.notifications()

    def run_episodes(self, seeds: range) -> None:
        self.ask(["FUNCTION", "LOAD", "REPLACE", LIBRARY])
        for turn, seed in enumerate(seeds):
            self.start_afresh()
            self.listen(turn % 2 == 0)
            commands = [*Forms(seed).episode(EPISODE_COMMANDS), ["EXEC"], *commands_in(CONTENTS)]
            for number, command in enumerate(commands):
                if not self.check(command, f"seed {seed}, command {number}", turn % 3 == 2):
                    self.start_afresh()
            self.exchange_dumps(f"seed {seed}")
            if not all(self.check(it, f"seed {seed}, restored") for it in commands_in(CONTENTS)):
                self.start_afresh()
        self.listen(False)

    def run_every_form(self) -> None:
        """Episodes may never draw a form with its rarer options."""
        self.start_afresh()
        for number, command in enumerate(Forms(self.protocol).survey(DRAWS_PER_FORM)):
            if not self.check(command, f"the survey, command {number}"):
                self.start_afresh()
        self.start_afresh()

    def run_awkward_dumps(self) -> None:
        """A listpack's entry of 127, 16,383 or 2,097,151 bytes has the longest size of its form."""
        for length in (125, 126, 16377, 16378, 16379, 2097146, 2097147):
            self.start_afresh()
            self.ask(["XADD", "x1", "1", "field", "y" * length, "next", "1"])
            self.exchange_dumps(f"{length} bytes")
            self.check(["XREVRANGE", "x1", "+", "-"], f"{length} bytes")

    def run_libraries(self) -> None:
        """Each server restores the other's libraries."""
        self.ask(["FUNCTION", "LOAD", "REPLACE", LIBRARY])
        payloads = self.ask(["FUNCTION", "DUMP"])
        self.judge(["FUNCTION", "DUMP"], [*map(shape, payloads)], "libraries")
        for policy in ["APPEND", "REPLACE", "FLUSH", "x"]:
            for connection, payload in zip(self.connections, payloads[::-1], strict=True):
                connection.send(["FUNCTION", "RESTORE", bulk(payload), policy])
            replies = [connection.receive() for connection in self.connections]
            self.judge(["FUNCTION RESTORE", policy], replies, "libraries")
            self.check(["FCALL", "peek", "1", "none"], "libraries")

    def run_scripts(self) -> None:
        for line in Path(__file__).with_name("scripts.txt").read_text().splitlines():
            self.start_afresh()
            code = line.replace("\\n", "\n") if line.startswith("#!") else line
            self.check(["EVAL", code, "1", "key", "7"], "a script")

    def run_conversation(self) -> None:
        other = Comparison(self.ports, self.protocol)
        for line, count in CONVERSATION:
            self.converse(other, line, count)

    def converse(self, other: "Comparison", line: str, count: int) -> None:
        command = line.removeprefix("> ").split()
        if line.startswith(">"):
            self.judge(command, other.ask(command), "beside a listener")
        else:
            self.record_sent(command)
            for connection in self.connections:
                connection.send(command)
        for _ in range(count):
            self.judge(command, [it.receive() for it in self.connections], "a listener")

    def run_tracking(self) -> None:
        """Only RESP3 has invalidations on the connection that reads."""
        other = Comparison(self.ports, self.protocol)
        self.start_afresh()
        for line, count in TRACKING:
            self.converse(other, line, count)
