"""Check a fresh `hedgerow dev` cluster with real clients, and its replies against a real Redis.

Usage: check_clients.py PATH/TO/hedgerow

Needs redis-py, and redis-cli, redis-benchmark and redis-server 7.x on the PATH.
"""

import contextlib
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

import redis

FIRST_PORT = 9379
ORACLE_PORT = FIRST_PORT + 3
COMPARED_COMMANDS = 20_000

KEYS = ["a", "b", "c", ""]
INTEGERS = ["0", "1", "2", "-1", "-3", "17", "01", "+1", "x", "", "1.5"]
EXTREMES = ["9223372036854775807", "-9223372036854775808", "9223372036854775808"]
FLOATS = ["0.1", "-2.5e3", ".5", "5.", "1e-20", "1e400", "1e99999", "0x1.8p1", "inf", "nan", " 1"]
# Deadlines lie far in the past or the future, so that no reply depends on the moment.
SPANS = ["0", "-1", "x", "100000000", "9223372036854775807"]
DATES = ["0", "-1", "1", "x", "99999999999999", "88888888888888", "9223372036854775807"]
SLOTS = {
    "K": KEYS,
    "V": [*INTEGERS, *EXTREMES, "ohmytext", "mynewtext", "two words\r\n"],
    "I": INTEGERS,
    "N": INTEGERS + EXTREMES,
    "F": INTEGERS + FLOATS,
    "S": SPANS,
    "D": DATES,
    "O": ["NX", "xx", "GET", "KEEPTTL", "PERSIST", "EX", "bogus"],
    "C": ["NX", "XX", "gt", "LT", "bogus"],
    "L": ["LEN", "IDX", "WITHMATCHLEN"],
    "P": ["*", "?", "[ab]", "[^a]", "[b-a]", "\\a", "a*", "**", "[", ""],
}
TEMPLATES = """
    SET K V | SET K V | SET K V O | SET K V O O | SET K V EX S O | SET K V O PXAT D | SETNX K V
    SET K V EXAT D | SETEX K S V | PSETEX K S V | GET K | GETSET K V | GETDEL K | GETEX K O
    GETEX K PXAT D | GETEX K EX S | MGET K K | MSET K V K V | MSETNX K V K V | APPEND K V
    STRLEN K | GETRANGE K N N | SUBSTR K I I | SETRANGE K I V | INCR K | DECR K | INCRBY K N
    DECRBY K N | INCRBYFLOAT K F | LCS K K | LCS K K L L | LCS K K IDX MINMATCHLEN I | DEL K K
    UNLINK K | EXISTS K K | TOUCH K | TYPE K | EXPIRE K S | PEXPIRE K S | EXPIREAT K D C
    PEXPIREAT K D | PEXPIREAT K D C C | PERSIST K | TTL K | PTTL K | EXPIRETIME K | PEXPIRETIME K
    KEYS P | DBSIZE | FLUSHALL | FLUSHDB O | SCAN x | SCAN 0 COUNT 0 | SCAN 0 O | MULTI | EXEC
    EXEC | DISCARD | WATCH K | UNWATCH | PING | PING V | ECHO V | SELECT 0 | NOSUCH V V
"""

Reply = bytes | list["Reply"]


def run(*command: object) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, check=True, capture_output=True, text=True, timeout=120)
    expect("WARNING" in done.stderr, False, done.stderr)
    return done.stdout.strip()


def expect(actual: object, expected: object, what: str = "") -> None:
    if actual != expected:
        raise SystemExit(f"{what}: got {actual!r}, expected {expected!r}")


@contextlib.contextmanager
def serving(command: list[str], ready: bytes) -> Iterator[str]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(command, cwd=scratch, stdout=subprocess.PIPE) as process,
    ):
        try:
            expect(any(ready in line for line in process.stdout or []), True, command[0])
            yield scratch
        finally:
            process.terminate()


def check_redis_cli() -> None:
    expect(run("redis-cli", "-p", FIRST_PORT, "SET", "greeting", "hello"), "OK")
    expect(run("redis-cli", "-p", FIRST_PORT + 1, "GET", "greeting"), "hello")
    expect(run("redis-cli", "-3", "-p", FIRST_PORT + 2, "--scan"), "greeting")


def check_redis_benchmark() -> None:
    for depth in (1, 16):
        options = ["-t", "ping,set,get,incr,mset", "-n", 4000, "-P", depth, "--csv"]
        expect(len(run("redis-benchmark", "-p", FIRST_PORT, *options).splitlines()), 7)
    counted = run("redis-cli", "-p", FIRST_PORT + 1, "GET", "counter:__rand_int__")
    expect(int(counted) >= 8000, True, f"the counter is at {counted}")


def check_redis_py(protocol: int) -> None:
    clients = [
        redis.Redis(port=FIRST_PORT + member, protocol=protocol, client_name="check")
        for member in range(3)
    ]
    clients[0].flushall()
    transaction = clients[0].pipeline()
    transaction.set("n", 0)
    transaction.set("brief", 1, px=50)
    expect(transaction.execute(), [True, True])

    def increment(pipe: redis.client.Pipeline) -> None:
        value = int(pipe.get("n") or 0)
        pipe.multi()
        pipe.set("n", value + 1)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda client: client.transaction(increment, "n"), clients * 50))
    expect(clients[1].get("n"), b"150", "optimistic increments from three members")
    deadline = time.monotonic() + 30
    while clients[2].exists("brief") and time.monotonic() < deadline:
        time.sleep(0.01)
    expect(list(clients[2].scan_iter()), [b"n"])
    expect(clients[2].ping(), True)


def read_reply(stream: BinaryIO) -> Reply:
    line = stream.readline()
    if line[:1] == b"$" and line != b"$-1\r\n":
        return line + stream.read(int(line[1:]) + 2)
    if line[:1] in b"*%":
        count = int(line[1:]) * (2 if line[:1] == b"%" else 1)
        return [line, *(read_reply(stream) for _ in range(count))]
    return line


def comparable(command: list[str], reply: Reply) -> Reply:
    """Leave out what rightly differs: the order of keys, and the moment."""
    if command[0] == "KEYS" and isinstance(reply, list):
        return sorted(reply, key=repr)
    if command[0] == "SCAN" and isinstance(reply, list):
        return comparable(["KEYS"], reply[2])
    if ("TTL" in command[0] or "TIME" in command[0]) and isinstance(reply, bytes):
        is_time = reply[:1] == b":" and len(reply) > 6
        return b"a time" if is_time else reply
    return reply


def random_command(rng: random.Random, in_transaction: bool) -> list[str]:
    while True:
        template = rng.choice(TEMPLATES.strip().replace("\n", "|").split("|")).split()
        command = [rng.choice(SLOTS[word]) if word in SLOTS else word for word in template]
        if rng.random() < 0.03:
            command = command[:-1] if len(command) > 1 else [*command, "extra"]
        varies = command[0] in ("KEYS", "SCAN") or "TTL" in command[0] or "TIME" in command[0]
        # Redis counts a key that has expired until it happens to notice.
        counts_expired = command[0] == "DBSIZE"
        if not (in_transaction and (varies or counts_expired)):
            return command


def compare_with_redis(protocol: int) -> None:
    sockets = [socket.create_connection(("127.0.0.1", p), 30) for p in (FIRST_PORT, ORACLE_PORT)]
    streams = [connection.makefile("rb") for connection in sockets]

    def ask(command: list[str]) -> list[Reply]:
        words = "".join(f"${len(word)}\r\n{word}\r\n" for word in command)
        for connection in sockets:
            connection.sendall(f"*{len(command)}\r\n{words}".encode())
        return [comparable(command, read_reply(stream)) for stream in streams]

    ask(["HELLO", str(protocol)])
    ask(["FLUSHALL"])
    rng, in_transaction = random.Random(protocol), False
    for number in range(COMPARED_COMMANDS):
        command = random_command(rng, in_transaction)
        if not in_transaction:
            ask(["MGET", *KEYS])
        if command[0] in ("FLUSHALL", "FLUSHDB") and not in_transaction:
            ask(["UNWATCH"])
        ours, theirs = ask(command)
        expect(ours, theirs, f"RESP{protocol}, command {number}, {command}")
        if command[0] == "MULTI" and ours == b"+OK\r\n":
            in_transaction = True
        elif command[0] == "EXEC" or command == ["DISCARD"]:
            in_transaction = False


def main() -> None:
    cluster = [sys.argv[1], "dev", "--port", str(FIRST_PORT)]
    oracle = ["redis-server", "--bind", "127.0.0.1", "--port", str(ORACLE_PORT), "--save", ""]
    with serving(cluster, b"Ctrl-C"), serving(oracle, b"Ready to accept connections"):
        check_redis_cli()
        check_redis_benchmark()
        for protocol in (2, 3):
            check_redis_py(protocol)
            compare_with_redis(protocol)
    print("redis-cli, redis-benchmark and redis-py work, and the replies match Redis's")


if __name__ == "__main__":
    main()
