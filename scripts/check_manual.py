"""Run the commands of the manual: each page's in order, in one shell.

Usage: check_manual.py PATH/TO/hedgerow [PAGE...]

Needs redis-cli and etcdctl on the PATH. Addresses become free ones on loopback. A server that would
take a terminal goes to the background, and the commands after it wait until they succeed.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import expect

ROOT = Path(__file__).parent.parent
SECONDS_MAX = 300

# The first's commands need root, Docker or Kubernetes, and `check_packaging.py` runs what they
# would start. `check_moves.py` runs the second's.
LEFT_OUT = {"installing.md", "moving.md"}

# What installs something, takes many minutes, or is run by another check.
SKIPPED = re.compile(r"(cargo|rustup|apt-get|python3|hedgerow (bench|import)) |scripts/|HEDGEROW=")

SERVER = re.compile(r"hedgerow (ledger )?(dev|serve|proxy)\b[^&]*")
FOREIGN = re.compile(r"(\w+\.example|10\.0\.0\.\d):7000")
PORT = re.compile(r"\b(7\d{3}|6379|6380|2379|8080|18443)\b")
FUNDED = "bcrt1qw508d6qejxtdg4y5r3zarvary0c5xw7kygt080"

# What a reader would fill in, or leaves to a default port.
STAND_INS = {
    r"^cargo run --release --(?= )": "hedgerow",
    r"^hedgerow dev\b": "hedgerow dev --port 6379",
    r"^hedgerow ledger dev$": "hedgerow ledger dev --port 18443",
    r"ledger wallet (.*(pay|balance))": r"ledger wallet --rpc 127.0.0.1:18443 \1",
    r"^redis-cli (?!-)": "redis-cli -p 6379 ",
    r"^redis-cli -p": "redis-cli -e -p",
    r"^etcdctl": "etcdctl --endpoints 127.0.0.1:2379",
    r"^(hedgerow serve prod/)a$": r"for name in a b c d; do \1$name & done",
    r"\bPID\b": "$(grep -Pom1 '(?<=pid )[0-9]+' banner)",
    r"\bADDRESS\b": FUNDED,
    r"^hedgerow (ledger )?sim(?!.*--seed).*": r"\g<0> --seed 0 --runs 100",
}


def free_ports() -> Iterator[int]:
    """The first of each free run of 16. They are below those of outgoing connections, so none is
    taken while its member is down."""

    def is_free(port: int) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) != 0

    runs = range(9500, 10_000, 16)
    return (first for first in runs if all(map(is_free, range(first, first + 16))))


def until_ready(probe: str) -> str:
    return f"until {probe}; do kill -0 $! || exit; sleep 0.1; done"


def commands(page: Path) -> Iterator[str]:
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    has_server = False
    for line in "".join(blocks).replace("\\\n", "").splitlines():
        command, _, comment = (part.strip() for part in line.partition(" # "))
        for written, run in STAND_INS.items():
            command = re.sub(written, run, command)
        fails = comment.startswith("fails")
        command = command if fails else re.sub(r"--runs \d+", "--runs 2", command)
        if SKIPPED.match(command):
            continue
        if server := SERVER.fullmatch(command):
            # The next server may want the same port.
            yield 'if [ "$dev" ]; then kill $dev; wait $dev; dev=; rm banner; fi'
            yield f"{command} >banner &"
            has_server = True
            if server[2] == "dev":
                yield until_ready("grep -q Ctrl-C banner")
                yield "dev=$!"
            elif server[1]:
                yield until_ready(": </dev/tcp/127.0.0.1/18443")
        elif command.endswith("$!"):
            yield command
        elif fails:
            yield f"{command}; [ $? = 1 ] || exit"
        elif has_server:
            yield f"until {command}; do sleep 0.5; done"
        else:
            # `set -e` would overlook a failure before `&&`.
            yield f"{{ {command}; }} || exit"
    # The operator's page stops its own members.
    yield "" if has_server else "wait"


def check(binary: Path, page: Path) -> None:
    script, free = "\n".join(commands(page)), free_ports()
    ports = {written: next(free) for written in sorted(set(PORT.findall(script)))}
    ports["6380"] = ports.get("6379", 0) + 1
    script = FOREIGN.sub(lambda _: f"127.0.0.1:{next(free)}", script)
    script = PORT.sub(lambda port: str(ports[port[0]]), script)
    environment = os.environ | {
        "PATH": f"{binary.resolve().parent}{os.pathsep}{os.environ['PATH']}",
        "HEDGEROW_LOG_LEVEL": "warn",
    }
    with tempfile.TemporaryDirectory() as scratch:
        command = ["bash", "-xc", script]
        shell = subprocess.Popen(command, cwd=scratch, env=environment, start_new_session=True)
        try:
            expect(shell.wait(SECONDS_MAX), 0, page.name)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


def main(binary: str, *chosen: str) -> None:
    pages = [*map(Path, chosen)] or [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for page in pages:
        if page.name not in LEFT_OUT:
            check(Path(binary), page)


if __name__ == "__main__":
    main(*sys.argv[1:])
