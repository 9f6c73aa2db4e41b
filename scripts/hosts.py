"""Hosts on a private network, each with its own loopback, /etc and /var/lib.

A program that uses them must be root, in a network namespace of its own: see `check-kubernetes`.
"""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import expect, run

BRIDGE, GATEWAY = "switch", "10.9.0.254"


class Host:
    """Its programs and their logs last as long as `stack`."""

    def __init__(self, stack: contextlib.ExitStack, scratch: Path, number: int) -> None:
        self.stack, self.name, self.address = stack, f"node{number}", f"10.9.0.{number}"
        self.root = scratch / self.name
        (self.root / "var/lib").mkdir(parents=True)
        run("cp", "-a", "/etc", self.root)
        script = f"""hostname {self.name} && ip link set lo up &&
            mount --bind {self.root}/etc /etc && mount --bind {self.root}/var/lib /var/lib &&
            echo ready && exec cat"""
        command = ["unshare", "--net", "--mount", "--uts", "sh", "-c", script]
        # It keeps the namespaces until its input is closed.
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(holder)
        expect(holder.stdout and holder.stdout.readline(), b"ready\n", f"starting {self.name}")
        self.enter = ["nsenter", f"--target={holder.pid}", "--net", "--mount", "--uts"]
        run(*f"ip link add {self.name} type veth peer name eth0 netns {holder.pid}".split())
        run(*f"ip link set {self.name} up".split())
        self.connect()
        self.run(*f"ip address add {self.address}/24 dev eth0".split())
        self.run("ip", "link", "set", "eth0", "up")
        self.run(*f"ip route add default via {GATEWAY}".split())

    def connect(self) -> None:
        run("ip", "link", "set", self.name, "master", BRIDGE)

    def cut_off(self) -> None:
        """Its packets vanish, and neither end is told."""
        run("ip", "link", "set", self.name, "nomaster")

    def path(self, inside: str) -> Path:
        return self.root / inside.lstrip("/")

    def run(self, *command: object) -> str:
        return run(*self.enter, *command)

    def attempt(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([*self.enter, *command], capture_output=True, text=True)

    def spawn(self, name: str, command: list[str]) -> subprocess.Popen[bytes]:
        with (self.root / f"{name}.log").open("a") as log:
            process = subprocess.Popen([*self.enter, *command], stdout=log, stderr=log)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process


@contextlib.contextmanager
def network(count: int) -> Iterator[list[Host]]:
    """If the block fails, the end of every log is printed."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        run("ip", "link", "add", BRIDGE, "up", "type", "bridge")
        stack.callback(run, "ip", "link", "delete", BRIDGE)
        run("ip", "address", "add", f"{GATEWAY}/24", "dev", BRIDGE)
        hosts = [Host(stack, Path(scratch), number + 1) for number in range(count)]
        for host in hosts:
            stack.callback(run, "ip", "link", "delete", host.name)
        try:
            yield hosts
        except BaseException:
            for log in sorted(Path(scratch).glob("*/*.log")):
                print(log, log.read_text()[-2500:], sep=":\n")
            raise
