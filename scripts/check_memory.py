"""Set every kind of greedy client at once on all members, beside a modest client of each.

Usage: check_memory.py PATH/TO/hedgerow [KIND...]

No member may take over a quarter more than its budget, and no modest client may get an error.
If CGROUP names a memory cgroup, each member runs in one of that size within it.
"""

import base64
import json
import os
import re
import resource
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

import greedy_clients
from greedy_clients import ETCD_VALUE, LARGE_VALUE, MIB, PREFIX
from harness import ETCD_PORTS, PATIENCE_SECONDS, PORTS, Cluster, expect, run, wait_until

BUDGET_MIB = 512
LIMIT_MIB = BUDGET_MIB * 5 // 4
SAMPLE_SECONDS = 0.005
ROUNDS_AFTER_ALL_IS_SENT = 50


def call_etcd(member: int, method: str, **fields: bytes) -> dict[str, object]:
    body = json.dumps({name: base64.b64encode(it).decode() for name, it in fields.items()})
    url = f"http://127.0.0.1:{ETCD_PORTS[member]}/v3/kv/{method}"
    with urllib.request.urlopen(url, body.encode(), PATIENCE_SECONDS) as response:
        return dict(json.load(response))


class ModestClient(threading.Thread):
    """Writes and reads a value of 20 KB on both ports, and never sends a command again."""

    def __init__(self, member: int) -> None:
        super().__init__(daemon=True)
        self.member, self.rounds, self.is_stopped = member, 0, False
        self.errors: list[str] = []
        self.slowest = 0.0

    def run(self) -> None:
        never = Retry(NoBackoff(), 0)
        port = PORTS[self.member]
        client = redis.Redis("127.0.0.1", port, socket_timeout=PATIENCE_SECONDS, retry=never)
        key = b"modest%d" % self.member
        while not self.is_stopped and not self.errors:
            value, began = b"%10d" % self.rounds * 2000, time.monotonic()
            try:
                client.set(key, value)
                call_etcd(self.member, "put", key=key, value=value)
                if client.get(key) != value or "kvs" not in call_etcd(
                    self.member, "range", key=key
                ):
                    self.errors.append("a wrong value")
            except (redis.RedisError, OSError) as error:
                self.errors.append(repr(error))
            self.rounds += 1
            self.slowest = max(self.slowest, time.monotonic() - began)
            time.sleep(0.02)

    def await_round(self, goal: int) -> None:
        wait_until("a modest client goes on", lambda: self.rounds >= goal or self.errors)


class Gauge(threading.Thread):
    """Follows the members' memory, without the page cache, which the kernel can take back."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(daemon=True)
        self.files = [Path(f"/proc/{it.pid}/status") for it in cluster.processes.values()]
        self.peaks = [0] * len(self.files)
        self.is_stopped = False

    def run(self) -> None:
        while not self.is_stopped:
            for at, file in enumerate(self.files):
                found = re.search(r"RssAnon:\s*(\d+)", file.read_text())
                self.peaks[at] = max(self.peaks[at], int(found[1]) >> 10 if found else 0)
            time.sleep(SAMPLE_SECONDS)


def confine(cluster: Cluster, parent: Path) -> None:
    for member, process in cluster.processes.items():
        group = parent / f"member{member}"
        group.mkdir()
        limit = "memory.max" if (group / "memory.max").exists() else "memory.limit_in_bytes"
        (group / limit).write_text(str(LIMIT_MIB * MIB))
        (group / "cgroup.procs").write_text(str(process.pid))
        cluster.callback(group.rmdir)
        cluster.callback(cluster.kill, member)


def fill() -> None:
    client = redis.Redis(port=PORTS[0], socket_timeout=PATIENCE_SECONDS)
    client.set("large", LARGE_VALUE)
    for first in range(0, 300_000, 1000):
        client.sadd("set", *range(first, first + 1000))
    for number in range(60):
        call_etcd(0, "put", key=PREFIX + b"%d" % number, value=ETCD_VALUE)


def main() -> None:
    hedgerow, *names = sys.argv[1:]
    kinds = [it for it in greedy_clients.ALL if it.__name__ in names or not names]
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    members = range(len(PORTS))
    with Cluster(hedgerow, True, f"--memory={BUDGET_MIB}MiB", "--threads=2") as cluster:
        if "CGROUP" in os.environ:
            confine(cluster, Path(os.environ["CGROUP"]))
        fill()
        gauge, modest = Gauge(cluster), [ModestClient(it) for it in members]
        for thread in [gauge, *modest]:
            thread.start()
        with ThreadPoolExecutor(len(kinds) * len(members)) as pool:
            sent = [pool.submit(kind, member) for kind in kinds for member in members]
        connections = [connection for it in sent for connection in it.result()]

        def statuses() -> list[dict[str, dict[str, int]]]:
            return list(json.loads(run(hedgerow, "status", cluster.dir, "--json"))["members"])

        goals = [it.rounds + ROUNDS_AFTER_ALL_IS_SENT for it in modest]
        for client, goal in zip(modest, goals, strict=True):
            client.await_round(goal)
        wait_until(
            "the workers are idle", lambda: not any(it["large_commands"] for it in statuses())
        )
        cut_off = [it["memory"]["clients_cut_off"] for it in statuses()]
        for client in modest:
            client.is_stopped = True
            client.join()
        gauge.is_stopped = True
        gauge.join()
        rounds, slowest = sum(it.rounds for it in modest), max(it.slowest for it in modest)
        print(f"peaks of {gauge.peaks} MiB; {cut_off} of {len(connections)} connections cut off")
        print(f"the modest clients made {rounds} rounds, the slowest in {slowest:.2f} s")
        expect([error for it in modest for error in it.errors], [], "the modest clients' errors")
        expect(max(gauge.peaks) <= LIMIT_MIB, True, f"every member stays within {LIMIT_MIB} MiB")

        for connection in connections:
            connection.close()
        wait_until(
            "all that the clients held is given back",
            lambda: all(it["memory"]["client_bytes"] < MIB for it in statuses()),
        )


if __name__ == "__main__":
    main()
