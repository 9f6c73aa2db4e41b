"""Sources that can be killed and started again, and random writes for them."""

import contextlib
import itertools
import os
import random
import time
from collections.abc import Callable, Iterator

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from differential.etcd import Json, Server, text
from differential.forms import Forms
from differential.replies import Connection
from harness import succeeds, wait_until
from importing.common import SOURCE_PORT, Background

GENERATIONS = {
    "Redis 6.2": os.environ.get("OLD_REDIS", "$OLD_REDIS"),
    "Redis 7.2": "redis-server",
    "Redis 8.8": os.environ.get("NEW_REDIS", "$NEW_REDIS"),
    "Valkey 9.1": "valkey-server",
}


class Redis(Background):
    def __init__(
        self, *options: str, program: str = "valkey-server", port: int = SOURCE_PORT
    ) -> None:
        self.client = redis.Redis(port=port, retry=Retry(NoBackoff(), 1))
        usual = f"--bind 127.0.0.1 --port {port} --repl-diskless-sync-delay 0 --hz 100".split()
        super().__init__([program, *usual, "--save", "", *options])

    def __enter__(self) -> "Redis":
        return self

    def start(self) -> None:
        super().start()
        wait_until("the server answers", lambda: succeeds(self.client.dbsize))


class Etcd(Background):
    def __init__(self, *options: str, program: str = "etcd", port: int = SOURCE_PORT) -> None:
        urls = [f"--{it}-client-urls=http://127.0.0.1:{port}" for it in ("listen", "advertise")]
        urls += [f"--listen-peer-urls=http://127.0.0.1:{port + 1}", "--logger=zap"]
        timers = ["--heartbeat-interval=10", "--election-timeout=100"]
        super().__init__([program, "--data-dir=data", "--bcrypt-cost=4", *urls, *timers, *options])

    def __enter__(self) -> "Etcd":
        return self

    def start(self) -> None:
        super().start()
        self.wait_for("serving client traffic")


def redis_writes(seed: int, port: Callable[[], int] = lambda: SOURCE_PORT) -> Callable[[], bool]:
    """Sends the commands that replies are compared with, and some that no mistake would undo."""
    forms, numbers = Forms(seed), itertools.count()
    unwanted = ("FLUSH", "SWAPDB", "CLIENT", "CONFIG", "COMMAND", "MULTI", "WAIT", "BL", "BR", "BZ")

    def write() -> bool:
        number = next(numbers)
        commands = [["SELECT", forms.rng.choice("003")]]
        commands += [it for it in forms.episode(20) if not it[0].startswith(unwanted)]
        # Redis 6.2 overflows on this, and no later server can replay it.
        commands = [it for it in commands if it[::2] != ["DECRBY", str(-(2**63))]]
        # A worker's PFCOUNT caches no count, which shows once a sketch is edited as a string. So
        # only a sketch that nothing edits is counted.
        commands = [it for it in commands if it[0] != "PFCOUNT"]
        lines = f"""SELECT 0; MULTI; INCR credit; RPUSH ledger {number}; INCR debit; EXEC
            PFADD visitors {number}; PFCOUNT visitors
            SET rescued{number} 1 PX 20; PERSIST rescued{number}; SET brief{number} 1 PX 30"""
        commands += [line.split() for line in lines.replace("\n", ";").split(";")]
        with contextlib.suppress(OSError):
            connection = Connection(port())
            with connection.socket, connection.stream:
                for command in commands:
                    connection.send(command)
                return [connection.receive() for _ in commands][-1] == b"+OK\r\n"
        time.sleep(0.01)
        return False

    return write


def etcd_writes(seed: int) -> Callable[[], bool]:
    """Puts, deletions of ranges and transactions, with leases that come and go."""
    rng, numbers = random.Random(seed), itertools.count()

    def key() -> str:
        return text(f"key{rng.randrange(300):03}")

    def calls() -> Iterator[tuple[str, Json]]:
        number, lease = next(numbers), rng.randint(1, 8)
        yield "lease/grant", {"ID": lease, "TTL": 500 + lease}
        yield "kv/put", {"key": key(), "value": text(str(number)), "lease": rng.choice([0, lease])}
        puts = [{"request_put": {"key": text(it), "value": text(str(number))}} for it in "ab"]
        yield "kv/txn", {"success": [*puts, {"request_delete_range": {"key": key()}}]}
        yield "kv/put", {"key": text(f"kept{number}")}
        if number % 25 == 0:
            yield "kv/deleterange", {"key": key(), "range_end": key()}
            yield "lease/revoke", {"ID": lease}

    def write() -> bool:
        with contextlib.suppress(OSError, ValueError):
            server = Server(SOURCE_PORT)
            with contextlib.closing(server.connection):
                for route, body in calls():
                    server.call(route, body)
            return True
        time.sleep(0.01)
        return False

    return write
