"""Go past each stated limit of a client, on members whose memory is capped.

Usage: check_limits.py PATH/TO/hedgerow [PART_OF_A_CASE'S_NAME]

It wants a release build, and Linux.
"""

import contextlib
import resource
import socket
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat
from pathlib import Path

import redis

from differential.etcd import Json, Server, text
from harness import ETCD_PORTS, PATIENCE_SECONDS, PORTS, Cluster, expect

MIB = 1 << 20
CAP_MIB = 1536
CLOSED = "the connection closes"
Word = bytes | str | int


def command(*words: Word) -> bytes:
    encoded = (word if isinstance(word, bytes) else str(word).encode() for word in words)
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(it), it) for it in encoded)


def connect(port: int) -> socket.socket:
    return socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS)


def refusal(parts: Iterable[bytes]) -> str:
    """The first error among the replies."""

    def send() -> None:
        with contextlib.suppress(OSError):
            for part in chain(parts, [b"QUIT\r\n"]):
                link.sendall(part)

    with connect(PORTS[0]) as link, ThreadPoolExecutor() as sender:
        sender.submit(send)
        for line in link.makefile("rb"):
            if line.startswith(b"-"):
                link.shutdown(socket.SHUT_RDWR)
                return line.decode().strip()
    return "no error"


def redis_says(*parts: bytes) -> Callable[[], str]:
    return lambda: refusal(parts)


def lua(script: str) -> Callable[[], str]:
    return redis_says(command("EVAL", script, 0))


def unread(request: bytes, feed: Callable[[], object]) -> str:
    """Whether a client that does not read is cut off, while `feed` runs again and again."""
    with connect(PORTS[0]) as link, contextlib.suppress(ConnectionError):
        for _ in range(200):
            link.sendall(request)
            feed()
        return "it stays open"
    return CLOSED


def unread_replies() -> str:
    client = redis.Redis(port=PORTS[0])
    client.set("k", b"v" * (16 * MIB))
    return unread(b"GET k\r\n", lambda: client.get("k"))


def unread_messages() -> str:
    client = redis.Redis(port=PORTS[0])
    return unread(b"SUBSCRIBE c\r\n", lambda: client.publish("c", b"v" * MIB))


def etcd_says(route: str, body: Json) -> Callable[[], str]:
    return lambda: str(Server(ETCD_PORTS[0]).call(route, body).get("error"))


def http_says(*parts: bytes) -> Callable[[], str]:
    def send() -> str:
        with connect(ETCD_PORTS[0]) as link:
            with contextlib.suppress(ConnectionError):
                for part in parts:
                    link.sendall(part)
            return link.recv(4096).decode().replace("\r\n", " ")

    return send


def etcd_response() -> str:
    server = Server(ETCD_PORTS[0])
    for key in range(8):
        server.call("kv/put", {"key": text(f"k{key}"), "value": text("v" * MIB)})
    everything = {"request_range": {"key": text("k"), "range_end": text("l")}}
    return etcd_says("kv/txn", {"success": [everything] * 128})()


def nested(depth: int, width: int) -> Json:
    inner = {"request_txn": nested(depth - 1, width)} if depth else {"request_range": KEY}
    return {"success": [inner] * width}


KEY = {"key": text("k")}
FILL = b"v" * MIB
LARGE = command("SET", "k", FILL * 16)
POST = b"POST /v3/kv/txn HTTP/1.1\r\nHost: x\r\n"

# What is sent, and a part of the answer.
CASES: dict[str, tuple[Callable[[], str], str]] = {
    "a length that is only claimed": (redis_says(b"*2\r\n$3\r\nGET\r\n$9999999999\r\n"), "ERR"),
    "a value": (redis_says(command("SET", "k", FILL * 65)), "ERR"),
    "a request": (redis_says(b"*999\r\n$4\r\nMSET\r\n", *repeat(command(FILL)[4:], 998)), "ERR"),
    "words": (redis_says(b"*4194305\r\n", b"$1\r\nv\r\n" * 4194305), "ERR"),
    "an inline request": (redis_says(*repeat(FILL, 999)), "ERR"),
    "a transaction": (redis_says(b"MULTI\r\n", *repeat(LARGE, 200), b"EXEC\r\n"), "ERR"),
    "an element": (redis_says(command("RPUSH", "k", FILL * 17)), "ERR"),
    "a string that grows": (redis_says(b"SETRANGE k 536870912 v\r\n"), "ERR"),
    "a bitmap": (redis_says(b"SETBIT k 4294967295 1\r\n"), "ERR"),
    "one reply": (redis_says(LARGE, command("MGET", *repeat("k", 9999))), "512"),
    "a run's replies": (redis_says(LARGE, b"MULTI\r\n", b"GET k\r\n" * 9999, b"EXEC\r\n"), "512"),
    "random members": (redis_says(b"SADD k v\r\nSRANDMEMBER k -4000000000\r\n"), "ERR"),
    "LCS": (redis_says(command("MSET", "a", FILL, "b", FILL), b"LCS a b\r\n"), "ERR"),
    "a pattern": (redis_says(command("SET", FILL, 1), command("KEYS", f"*{'v' * 9999}w")), "ERR"),
    "rewritten data": (
        redis_says(LARGE, b"MULTI\r\n", *(b"COPY k %d\r\n" % it for it in range(999)), b"EXEC\r\n"),
        "OOM",
    ),
    "subscriptions": (
        redis_says(*(command("SUBSCRIBE", b"%d" % it + FILL) for it in range(99))),
        "OOM",
    ),
    "unread replies": (unread_replies, CLOSED),
    "unread messages": (unread_messages, CLOSED),
    "a script's memory": (lua("local s = 'v' while true do s = s .. s end"), "OOM"),
    "a script's recursion": (lua("local function f() return 1 + f() end f()"), "overflow"),
    "a script's nesting": (lua("return " + "{" * MIB), "ERR"),
    "a script's reply": (lua("local t = {} t[1] = t t[2] = t return t"), "ERR"),
    "a script's JSON": (lua("return cjson.decode(string.rep('[', 1e6))"), "nested"),
    "etcd: a request": (etcd_says("kv/put", KEY | {"value": text("v" * 2 * MIB)}), "too large"),
    "etcd: operations": (etcd_says("kv/txn", nested(0, 129)), "too many operations"),
    "etcd: operations at all depths": (etcd_says("kv/txn", nested(2, 26)), "too many operations"),
    "etcd: nesting": (etcd_says("kv/txn", nested(150, 1)), "recursion"),
    "etcd: a response": (etcd_response, "too"),
    "etcd: a body": (
        http_says(POST, b"Content-Length: 9999999999\r\n\r\n", *repeat(FILL, 999)),
        "HTTP/1.1 4",
    ),
    "etcd: a header": (http_says(POST, b"Name: ", *repeat(FILL, 999)), "HTTP/1.1 431"),
}


def mib(process: int, label: str) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.split(f"{label}:")[1].split()[0]) >> 10


def expect_alive() -> None:
    for port in PORTS:
        expect(redis.Redis(port=port).eval("return redis.call('INCR', 'alive') > 0", 0), 1)


def main(hedgerow: str, chosen: str = "") -> None:
    wrong = []
    expect(any(chosen in name for name in CASES), True, f"some case is named {chosen}")
    for name, (send, expected) in CASES.items():
        if chosen not in name:
            continue
        with Cluster(hedgerow, serves_etcd=True) as cluster:
            members = [process.pid for process in cluster.processes.values()]
            expect_alive()
            for member in members:
                cap = (mib(member, "VmData") + CAP_MIB) * MIB
                resource.prlimit(member, resource.RLIMIT_DATA, (cap, cap))
            began = time.monotonic()
            answer = send()
            seconds = time.monotonic() - began
            expect_alive()
            peak = max(mib(member, "VmHWM") for member in members)
            print(f"{name:32}{seconds:6.2f} s{peak:6} MiB  {answer[:90]}")
            wrong += [] if expected in answer and peak <= CAP_MIB else [name]
    expect(wrong, [], "not refused within the cap")


if __name__ == "__main__":
    main(*sys.argv[1:])
