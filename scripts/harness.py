"""What the checks share: running programs, and a local cluster."""

import contextlib
import os
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from subprocess import PIPE, STDOUT

import redis

PATIENCE_SECONDS = int(os.environ.get("PATIENCE", 120))
PORTS = [9379, 9380, 9381]
ETCD_PORTS = [9385, 9386, 9387]
SENTINEL_PORTS = [9388, 9389, 9390]
PEER_PORTS = [9391, 9392, 9393]


def run(*command: object) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    expect(done.returncode, 0, f"{words}: {done.stdout}{done.stderr}")
    expect("WARNING" in done.stderr, False, done.stderr)
    return done.stdout.strip()


def expect(actual: object, expected: object, what: str = "") -> None:
    if actual != expected:
        raise SystemExit(f"{what}: got {actual!r}, expected {expected!r}")


def fetch(url: str) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=PATIENCE_SECONDS) as page:
        return str(page.read().decode())


def wait_until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        expect(time.monotonic() < deadline, True, f"gave up waiting until {what}")
        time.sleep(0.01)


@contextlib.contextmanager
def serving(command: list[str], ready: bytes) -> Iterator[str]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(command, cwd=scratch, stdout=PIPE, stderr=STDOUT) as process,
    ):
        # Some servers come to a halt if their log is not read.
        drain = threading.Thread(target=list, args=[process.stdout])
        try:
            expect(any(ready in line for line in process.stdout or []), True, command[0])
            drain.start()
            yield scratch
        finally:
            process.terminate()
            if drain.is_alive():
                drain.join()


def serving_peer(program: str, port: int) -> contextlib.AbstractContextManager[str]:
    """A Redis or Valkey server, which notices timeouts quickly and logs only its start."""
    options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--hz", "500"]
    return serving([program, *options], b"Ready to accept connections")


def succeeds(call: Callable[[], object]) -> bool:
    with contextlib.suppress(redis.RedisError):
        call()
        return True
    return False


class Cluster(contextlib.ExitStack):
    """Up to three members on `PORTS`, each of which can be killed. `runner` starts each."""

    def __init__(
        self,
        hedgerow: str,
        serves_etcd: bool = False,
        *options: str,
        size: int = 3,
        runner: Sequence[str] = (),
        has_sentinel_ports: bool = False,
    ) -> None:
        super().__init__()
        self.size, self.runner, self.has_sentinel_ports = size, runner, has_sentinel_ports
        self.hedgerow, self.serves_etcd, self.options = hedgerow, serves_etcd, options
        self.processes: dict[int, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> "Cluster":
        self.dir = self.enter_context(tempfile.TemporaryDirectory())
        members = [f"--member=m{at}=127.0.0.1:{port}" for at, port in enumerate(PEER_PORTS)]
        run(self.hedgerow, "init", self.dir, *members[: self.size])
        self.start(*range(self.size))
        return self

    def start(self, *members: int) -> None:
        for at in members:
            command = [
                *self.runner,
                self.hedgerow,
                "serve",
                f"{self.dir}/m{at}",
                f"--redis=127.0.0.1:{PORTS[at]}",
                *self.options,
            ]
            command += [f"--etcd={ETCD_PORTS[at]}"] if self.serves_etcd else []
            command += [f"--sentinel={SENTINEL_PORTS[at]}"] if self.has_sentinel_ports else []
            environment = os.environ | {"HEDGEROW_LOG_LEVEL": "error"}
            self.processes[at] = self.enter_context(subprocess.Popen(command, env=environment))
            self.callback(self.processes[at].kill)
        for at in members:
            client = redis.Redis(port=PORTS[at])
            wait_until(f"member {at} serves", partial(succeeds, client.dbsize))

    def kill(self, member: int) -> None:
        self.processes[member].kill()
        self.processes[member].wait()
