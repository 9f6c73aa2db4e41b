"""Running the commands of one section of the manual's page on moving."""

import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from harness import ETCD_PORTS, PATIENCE_SECONDS, PORTS, Cluster, expect, wait_until
from importing.common import SOURCE_PORT, Follower

PAGE = Path(__file__).parents[2] / "docs/moving.md"


class Guide:
    """Hands out the commands in their order, with this machine's names and ports in them."""

    def __init__(self, cluster: Cluster, heading: str) -> None:
        section = PAGE.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
        script = "".join(re.findall(r"(?s)```sh\n(.*?)```", section)).replace("\\\n", "")
        script = re.sub(r"old-host:\d+", f"127.0.0.1:{SOURCE_PORT}", script)
        for usual, ports in ((6379, PORTS), (2379, ETCD_PORTS)):
            for host, port in zip("abc", ports, strict=True):
                script = re.sub(rf"\b{host}:{usual}", f"127.0.0.1:{port}", script)
        script = re.sub(r"\bprod\b", cluster.dir, script)
        script = re.sub(r"(?m)^ *hedgerow", os.path.abspath(cluster.hedgerow), script)
        self.commands = [line.split() for line in script.splitlines() if line.strip()]
        self.dir = cluster.dir

    def run(self) -> str:
        done = subprocess.run(
            self.commands.pop(0),
            cwd=self.dir,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        expect(done.returncode, 0, done.stdout + done.stderr)
        return done.stdout

    def follow(self) -> Follower:
        return Follower(self.commands.pop(0))

    def finish(self) -> None:
        expect(self.commands, [], "the commands that are left")


def cut_over(follower: Follower, is_open: Callable[[], object]) -> float:
    """Returns the seconds for which nobody could write."""
    start = monotonic()
    follower.stop()
    wait_until("the cluster takes writes", is_open)
    pause = monotonic() - start
    follower.expect_end()
    return pause
