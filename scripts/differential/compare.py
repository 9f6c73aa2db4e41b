"""A reply must be Valkey's, or Redis 7.2's where Valkey has since changed it."""

import os
from collections import Counter
from pathlib import Path

from differential.forms import Command, Forms
from differential.replies import Connection, Reply, comparable

EPISODE_COMMANDS = 100
LIBRARY = """#!lua name=lists
redis.register_function{function_name = 'peek', flags = {'no-writes'},
    callback = function(keys) return redis.call('lindex', keys[1], 0) end}
redis.register_function('poke', function(keys, args)
    return redis.call('rpush', keys[1], args[1]) end)
"""
CONTENTS = """
    GET s1; GET s2; LRANGE l1 0 -1; LRANGE l2 0 -1; HGETALL h1; HGETALL h2; SMEMBERS t1; SMEMBERS t2
    ZRANGE z1 0 -1 WITHSCORES; ZRANGE z2 0 -1 WITHSCORES; XINFO STREAM x1 FULL; XINFO STREAM x2 FULL
    KEYS *
"""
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
    ("FUNCTION LIST WITHCODE LIBRARYNAME none", 1),
    ("FUNCTION DELETE none", 1),
    ("FUNCTION LOAD return", 1),
    ("FUNCTION STATS", 1),
    ("FUNCTION DELETE lists", 1),
    ("FUNCTION FLUSH", 1),
    ("SUBSCRIBE news", 1),
    ("RESET", 1),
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
        """`ports` are Hedgerow's, Valkey's and Redis's."""
        self.ports, self.protocol = ports, protocol
        self.connections = [Connection(port) for port in ports]
        self.queued: list[Command] = []
        self.compared = 0
        self.differences: list[str] = []
        self.changed_in_valkey: Counter[str] = Counter()
        self.ask(["HELLO", str(protocol)])

    def ask(self, command: Command) -> list[Reply]:
        for connection in self.connections:
            connection.send(command)
        return [connection.receive() for connection in self.connections]

    def comparable(self, command: Command, reply: Reply) -> Reply:
        if command == ["EXEC"] and isinstance(reply, list):
            return [reply[0], *map(comparable, self.queued, reply[1:])]
        return comparable(command, reply)

    def judge(self, command: Command, replies: list[Reply], place: str) -> bool:
        """Return whether all three agree, and so still hold the same data."""
        ours, valkey, redis = (self.comparable(command, reply) for reply in replies)
        self.compared += 1
        if ours != redis:
            shown = f"{command} {self.queued}{parting(ours, redis)}"
            self.differences.append(f"RESP{self.protocol}, {place}: {shown}")
        elif valkey != redis:
            self.changed_in_valkey[command[0]] += 1
        return ours == valkey == redis

    def check(self, command: Command, place: str) -> bool:
        replies = self.ask(command)
        agree = self.judge(command, replies, place)
        if replies[0] == b"+QUEUED\r\n":
            self.queued.append(command)
            return agree
        # Each server has popped members of its own choice.
        is_random = any(it[0] == "SPOP" for it in [command, *self.queued])
        if command[0] == "EXEC" or command == ["DISCARD"]:
            self.queued = []
        return agree and not is_random

    def start_afresh(self) -> None:
        self.queued = []
        for command in commands_in("DISCARD; UNWATCH; SELECT 0; FLUSHALL; SCRIPT FLUSH"):
            self.ask(command)

    def run_episodes(self, seeds: range) -> None:
        self.ask(["FUNCTION", "LOAD", "REPLACE", LIBRARY])
        for seed in seeds:
            self.start_afresh()
            commands = [*Forms(seed).episode(EPISODE_COMMANDS), ["EXEC"], *commands_in(CONTENTS)]
            for number, command in enumerate(commands):
                if not self.check(command, f"seed {seed}, command {number}"):
                    self.start_afresh()

    def run_scripts(self) -> None:
        for line in Path(__file__).with_name("scripts.txt").read_text().splitlines():
            self.start_afresh()
            code = line.replace("\\n", "\n") if line.startswith("#!") else line
            self.check(["EVAL", code, "1", "key", "7"], "a script")

    def run_conversation(self) -> None:
        other = Comparison(self.ports, self.protocol)
        for line, count in CONVERSATION:
            command = line.removeprefix("> ").split()
            if line.startswith(">"):
                self.judge(command, other.ask(command), "beside a subscriber")
            else:
                for connection in self.connections:
                    connection.send(command)
            for _ in range(count):
                self.judge(command, [it.receive() for it in self.connections], "a subscriber")
