"""Count what each hot path costs, and compare that with the counts in costs.json.

Usage: check_costs.py PATH/TO/hedgerow [--record]

Members run under Valgrind's Callgrind, which counts the same on a busy machine as on an idle one.
The counts are for each operation, of all members and all their threads. They are kept for the build
that the tests use. After a change that is meant to move them, --record keeps the new ones.
"""

import base64
import http.client
import json
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import ETCD_PORTS, PATIENCE_SECONDS, PORTS, Cluster, expect, run

BASELINE = Path(__file__).with_name("costs.json")

# Heartbeats and scrubbing go by the clock, so their share differs from run to run.
TOLERANCE = {"instructions": 1.15, "allocations": 1.15, "system calls": 1.25}
NOISE = {"instructions": 0.0, "allocations": 0.2, "system calls": 0.1}
TRIES = 3

# How many messages share a turn depends on timing, among members and within one HTTP request.
SLACK_FOR_TIMING = 1.4

ALLOCATING = re.compile(r"mi_(malloc|zalloc|realloc|calloc|wmalloc|wzalloc)\w*")
LIMITER = (
    "local n=redis.call('incr',KEYS[1]) if n==1 then redis.call('expire',KEYS[1],600) end return n"
)
READER = "return redis.call('exists',KEYS[1])"

Costs = dict[str, float]


@dataclass
class HotPath:
    """A command, in which `{}` stands for the operation's number."""

    words: list[str]
    depth: int = 1
    operations: int = 300
    # The lines of each reply.
    lines: int = 1

    def send(self, first: int) -> None:
        with socket.create_connection(("127.0.0.1", PORTS[0]), PATIENCE_SECONDS) as connection:
            replies = connection.makefile("rb")
            for start in range(first, first + self.operations, self.depth):
                connection.sendall(b"".join(map(self.encode, range(start, start + self.depth))))
                for _ in range(self.depth * self.lines):
                    line = replies.readline()
                    expect(line[:1] in (b"", b"-"), False, f"{self.words[0]}: {line!r}")

    def encode(self, number: int) -> bytes:
        words = [word.replace("{}", f"{number:08}").encode() for word in self.words]
        return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(w), w) for w in words)


class EtcdPuts(HotPath):
    """Puts through the JSON gateway, which shares all but the framing with gRPC."""

    def send(self, first: int) -> None:
        connection = http.client.HTTPConnection("127.0.0.1", ETCD_PORTS[0], PATIENCE_SECONDS)
        for number in range(first, first + self.operations):
            key = base64.b64encode(b"k:%08d" % number).decode()
            connection.request("POST", "/v3/kv/put", json.dumps({"key": key, "value": key}))
            response = connection.getresponse()
            expect(response.status, 200, response.read().decode())
        connection.close()


def pipelined(*words: str, lines: int = 1) -> HotPath:
    return HotPath(list(words), depth=64, operations=6400, lines=lines)


LONE = {"SET": HotPath(["SET", "k:{}", "v"]), "GET": HotPath(["GET", "k:{}"], lines=2)}

# In this order, so that reads and pops find what they ask for.
PATHS = {
    1: LONE
    | {
        "SET, pipelined": pipelined("SET", "k:{}", "v"),
        "GET, pipelined": pipelined("GET", "k:{}", lines=2),
        "SET with EX, pipelined": pipelined("SET", "e:{}", "v", "EX", "6000"),
        "A script, pipelined": pipelined("EVAL", LIMITER, "1", "r:{}"),
        "A read-only script, pipelined": pipelined("EVAL_RO", READER, "1", "k:{}"),
        "PUBLISH, pipelined": pipelined("PUBLISH", "news", "hello"),
        "ZADD, pipelined": pipelined("ZADD", "z", "{}", "m:{}"),
        "ZPOPMIN, pipelined": pipelined("ZPOPMIN", "z", lines=5),
        "etcd's Put": EtcdPuts([]),
    },
    3: LONE,
}


def read_dump(text: str) -> Costs:
    """The totals of one of Callgrind's files. The allocator's calls of itself do not count."""
    events = re.findall("^events: (.*)", text, re.M)[0].split()
    costs = dict.fromkeys(TOLERANCE, 0.0)
    caller, callee, lines = "", "", iter(text.splitlines())
    for line in lines:
        key, _, value = line.partition("=")
        if key == "fn":
            caller = value
        elif key == "cfn":
            callee = value
        elif key == "calls":
            # The next line has what the callee has cost, which is listed under that too.
            next(lines)
            if ALLOCATING.match(callee) and not caller.startswith(("mi_", "_mi_")):
                costs["allocations"] += int(value.split()[0])
        elif line[:1].isdigit():
            counts = dict(zip(events, map(int, line.split()[1:]), strict=False))
            costs["instructions"] += counts.get("Ir", 0)
            # Only under Valgrind does reading a clock take a system call.
            costs["system calls"] += 0 if "clock_gettime" in caller else counts.get("sysCount", 0)
    return costs


def measure(cluster: Cluster, dumps: Path, work: Callable[[], None]) -> Costs:
    members = [process.pid for process in cluster.processes.values()]
    for member in members:
        run("vgdb", f"--pid={member}", "--max-invoke-ms=0", "zero")
    work()
    total = dict.fromkeys(TOLERANCE, 0.0)
    for member in members:
        run("vgdb", f"--pid={member}", "--max-invoke-ms=0", "dump")
        [dump] = dumps.glob(f"{member}.*")
        for kind, count in read_dump(dump.read_text()).items():
            total[kind] += count
        dump.unlink()
    return total


def excesses(costs: Costs, kept: Costs, kinds: list[str], slack: float) -> list[str]:
    over = [it for it in kinds if costs[it] > kept[it] * TOLERANCE[it] * slack + NOISE[it]]
    return [f"{costs[kind]} {kind}, where it took {kept[kind]}" for kind in over]


def main(hedgerow: str, records: bool) -> None:
    compiler = subprocess.check_output(["rustc", "--version"], text=True).split()[1]
    kept = {} if records else json.loads(BASELINE.read_text())
    # Another compiler makes other instructions of the same source.
    kinds = [it for it in TOLERANCE if it != "instructions" or kept.get("compiler") == compiler]
    found: dict[str, object] = {"compiler": compiler}
    failures = []
    for size, paths in PATHS.items():
        with tempfile.TemporaryDirectory() as dumps:
            callgrind = ["valgrind", "-q", "--tool=callgrind", f"--callgrind-out-file={dumps}/%p"]
            callgrind += ["--collect-systime=yes", "--vgdb-poll=100"]
            callgrind += ["--compress-strings=no", "--compress-pos=no"]
            with Cluster(hedgerow, True, size=size, runner=callgrind) as cluster:
                for name, path in paths.items():
                    title = f"{name}, {size} member{'s' * (size > 1)}"
                    costs = least_costs(cluster, Path(dumps), path)
                    found[title] = costs
                    print(title, costs, flush=True)
                    if not records:
                        slack = SLACK_FOR_TIMING if size > 1 or isinstance(path, EtcdPuts) else 1
                        over = excesses(costs, kept[title], kinds, slack)
                        failures += [f"{title}: {it}" for it in over]
    if records:
        BASELINE.write_text(json.dumps(found, indent=2) + "\n")
    expect(failures, [], "costs have risen")


def least_costs(cluster: Cluster, dumps: Path, path: HotPath) -> Costs:
    """Of several tries, so that a checkpoint or a first use in one of them does not count."""
    starts = range(0, TRIES * path.operations, path.operations)
    tries = [measure(cluster, dumps, partial(path.send, first)) for first in starts]
    return {kind: round(min(it[kind] for it in tries) / path.operations, 2) for kind in TOLERANCE}


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:] == ["--record"])
