"""Reads replies as they are on the wire, and leaves out what rightly differs between servers."""

import socket
from typing import BinaryIO

from differential.forms import Command

# An aggregate's first element is its header.
Reply = bytes | list["Reply"]

UNORDERED = {"KEYS", "SMEMBERS", "SDIFF", "SINTER", "SUNION", "HKEYS", "HVALS"}
RANDOM = {"RANDOMKEY", "SPOP", "SRANDMEMBER", "HRANDFIELD", "ZRANDMEMBER", "TIME"}
TIMES = {"TTL", "PTTL", "EXPIRETIME", "PEXPIRETIME"}
FIELD_TIMES = {"HTTL", "HPTTL", "HEXPIRETIME", "HPEXPIRETIME"}
VARYING_FIELDS = {b"idle", b"inactive", b"seen-time", b"active-time"}
VARYING_FIELDS |= {b"radix-tree-keys", b"radix-tree-nodes"}
# To Valkey, entries that have been trimmed are unread. One of the scripts compares the usual case.
UNCOMPARED_FIELDS = {b"lag", b"entries-read"}


class Connection:
    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), 30)
        self.stream = self.socket.makefile("rb")

    def send(self, command: Command) -> None:
        words = "".join(f"${len(word)}\r\n{word}\r\n" for word in command)
        self.socket.sendall(f"*{len(command)}\r\n{words}".encode("latin-1"))

    def receive(self) -> Reply:
        return read(self.stream)


def read(stream: BinaryIO) -> Reply:
    line = stream.readline()
    if not line:
        raise ConnectionError("the server closed the connection")
    if line[:1] in b"$=" and line != b"$-1\r\n":
        return line + stream.read(int(line[1:]) + 2)
    if line[:1] in b"*~>%":
        count = int(line[1:]) * (2 if line[:1] == b"%" else 1)
        return [line, *(read(stream) for _ in range(count))]
    return line


def unordered(reply: Reply, width: int = 1) -> Reply:
    if isinstance(reply, bytes):
        return reply
    groups: list[Reply] = [reply[at : at + width] for at in range(1, len(reply), width)]
    return [reply[0], *sorted(groups, key=repr)]


def shape(reply: Reply) -> Reply:
    if isinstance(reply, list):
        return [reply[0], *map(shape, reply[1:])]
    return reply if reply.startswith((b"-", b"$-1")) else reply[:1]


def timeless(reply: Reply, is_pending_entry: bool = False) -> Reply:
    """For reports on streams, where a time is a named field or a 13-digit number."""
    if isinstance(reply, bytes):
        return b":" if reply[:1] == b":" and len(reply) == 16 else reply
    names = [b"", *(it.split(b"\r\n")[1] if isinstance(it, bytes) else b"" for it in reply)]
    return [
        shape(it) if name in VARYING_FIELDS or (is_pending_entry and at == 3) else timeless(it)
        for at, (name, it) in enumerate(zip(names, reply, strict=False))
        if name not in UNCOMPARED_FIELDS
    ]


def unsigned(reply: Reply) -> Reply:
    """Whether Redis keeps the sign of a zero score depends on the set's encoding."""
    if isinstance(reply, list):
        return [*map(unsigned, reply)]
    return {b"$2\r\n-0\r\n": b"$1\r\n0\r\n", b",-0\r\n": b",0\r\n"}.get(reply, reply)


def with_parsed_scores(page: Reply) -> Reply:
    """How many digits Valkey's ZSCAN prints depends on the set's encoding."""
    assert isinstance(page, list), page
    return [
        repr(float(bulk(it))).encode() if at and at % 2 == 0 else it for at, it in enumerate(page)
    ]


def comparable(command: Command, reply: Reply) -> Reply:
    name = command[0]
    reply = unsigned(reply) if name.startswith(("Z", "BZ")) else reply
    # A collection keeps Valkey's larger encoding when it shrinks, and each server has its clock.
    is_own = command[:2] in (["OBJECT", "ENCODING"], ["OBJECT", "IDLETIME"], ["XADD", "timed"])
    if name in RANDOM or is_own:
        return shape(reply)
    if isinstance(reply, bytes):
        return shape(reply) if name in TIMES and len(reply) > 6 else reply
    if command == ["COMMAND"]:
        return b"a list"
    if name in FIELD_TIMES:
        return [comparable(["TTL"], time) for time in reply]
    if name in UNORDERED or name == "HGETALL":
        return unordered(reply, 1 if name in UNORDERED else 2)
    if name.endswith("SCAN") and "9999" not in command:
        return b"a page"
    if name.endswith("SCAN"):
        has_values = name[0] in "HZ" and not {"NOVALUES", "NOSCORES"} & set(command)
        page = with_parsed_scores(reply[2]) if name == "ZSCAN" and has_values else reply[2]
        return [*reply[:2], unordered(page, 2 if has_values else 1)]
    if name == "XPENDING" and len(command) > 3:
        return [timeless(entry, is_pending_entry=True) for entry in reply]
    return timeless(reply) if name == "XINFO" else reply


def bulk(reply: Reply) -> str:
    """The bytes of a string, each as one character."""
    assert isinstance(reply, bytes) and reply.startswith(b"$"), reply
    return reply[reply.index(b"\n") + 1 : -2].decode("latin-1")
