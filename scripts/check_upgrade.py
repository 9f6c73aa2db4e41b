"""Roll a trial of the next release through a cluster under load, back, and forward again.

Usage: check_upgrade.py PATH/TO/hedgerow

The trial is built with the release profile if the binary is in a directory called `release`.
The longest gap between one client's writes is printed, and not checked, since it is a timing.
"""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

import trial_release
from harness import PATIENCE_SECONDS, PORTS, Cluster, expect, run, wait_until

WRITERS = 6
WRITES_BETWEEN_STEPS = 200


def connect(member: int) -> redis.Redis:
    """A client that never sends a command again by itself."""
    never = Retry(NoBackoff(), 0)
    return redis.Redis("127.0.0.1", PORTS[member], socket_timeout=PATIENCE_SECONDS, retry=never)


class Writer(threading.Thread):
    """Appends numbers to a list of its own, and moves on when its connection closes."""

    def __init__(self, number: int) -> None:
        super().__init__(daemon=True)
        self.key, self.member = f"list:{number}", number % len(PORTS)
        self.acknowledged: list[int] = []
        self.errors: list[str] = []
        self.closed_connections = 0
        self.longest_gap = 0.0
        self.is_stopped = False

    def run(self) -> None:
        client, number, last = connect(self.member), 0, time.monotonic()
        while not self.is_stopped:
            number += 1
            try:
                client.rpush(self.key, number)
            except redis.ConnectionError:
                self.closed_connections += 1
                self.member = (self.member + 1) % len(PORTS)
                client = connect(self.member)
            except redis.RedisError as error:
                self.errors.append(str(error))
            else:
                self.acknowledged.append(number)
                now = time.monotonic()
                self.longest_gap, last = max(self.longest_gap, now - last), now

    def await_progress(self) -> None:
        goal = len(self.acknowledged) + WRITES_BETWEEN_STEPS
        wait_until("writes go on", lambda: len(self.acknowledged) >= goal)

    def check(self, client: redis.Redis) -> None:
        expect(self.errors, [], "errors")
        stored = [int(number) for number in client.lrange(self.key, 0, -1)]
        expect(len(set(stored)), len(stored), "writes that ran once")
        acknowledged = set(self.acknowledged)
        expect(
            [it for it in stored if it in acknowledged] == self.acknowledged, True, "none is lost"
        )


def roll(cluster: Cluster, binary: str, writers: list[Writer]) -> None:
    """Restarts each member with that binary, as the manual says."""
    cluster.hedgerow = binary
    for member in range(len(PORTS)):
        cluster.processes[member].terminate()
        expect(cluster.processes[member].wait(), 0, "the exit code")
        cluster.start(member)
        run(binary, "status", cluster.dir, "--wait", 60)
        for writer in writers:
            writer.await_progress()


def count(member: int) -> int | None:
    """What the trial's command answers, unless it is unknown."""
    try:
        return int(connect(member).execute_command(trial_release.COMMAND))  # type: ignore
    except redis.ResponseError as error:
        expect(str(error).startswith("unknown command"), True, str(error))
        return None


def main() -> None:
    this = sys.argv[1]
    trial = str(trial_release.build("release" if Path(this).parent.name == "release" else "dev"))
    # The members share a disk with the build, whose unwritten files would slow all their syncs.
    os.sync()
    members = range(len(PORTS))
    with Cluster(this) as cluster:
        writers = [Writer(number) for number in range(WRITERS)]
        for writer in writers:
            writer.start()
        held = run(this, "upgrade", cluster.dir, "--hold").splitlines()[-1]
        for binary in [trial, this, trial]:
            roll(cluster, binary, writers)
            # A backup makes a member save a checkpoint, which the other release must then read.
            run(binary, "backup", cluster.dir, f"{cluster.dir}/held.backup")
            expect([count(it) for it in members], [None] * len(PORTS), "while the version is held")
            expect(run(this, "upgrade", cluster.dir).splitlines()[-1], held)
        print(run(trial, "upgrade", cluster.dir, "--release"))
        expect([count(it) for it in members], [1, 2, 3], "after the release")
        run(trial, "backup", cluster.dir, f"{cluster.dir}/released.backup")
        roll(cluster, trial, writers)
        expect(count(0), 4, "after a restart")

        for writer in writers:
            writer.is_stopped = True
            writer.join()
            writer.check(connect(0))
        writes = sum(len(writer.acknowledged) for writer in writers)
        closed = sum(writer.closed_connections for writer in writers)
        gap = max(writer.longest_gap for writer in writers)
        print(f"{writes} writes, {closed} closed connections, longest gap {1000 * gap:.0f} ms")

        for member in members:
            cluster.kill(member)
            command = [this, "serve", f"{cluster.dir}/m{member}"]
            late = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
            advice = f"install release {trial_release.releases()[1]}"
            expect((late.returncode, advice in late.stderr), (1, True), late.stderr)


if __name__ == "__main__":
    main()
