"""Run a binary as `hedgerow dev`, and with the command lines that the files in packaging/ give it.

Usage: check_packaging.py /PATH/TO/hedgerow [dev] [systemd] [docker] [kubernetes]

Absolute paths move below a temporary directory, and addresses to free ports on loopback.
"""

import contextlib
import http.client
import json
import os
import random
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import yaml

PACKAGING = Path(__file__).resolve().parent.parent / "packaging"
MEMBER_FILES = ["member.toml", "authority.crt", "member.crt", "member.key"]
GUARDS = {"--require-auth", "--client-ca", "--allow-anonymous"}
REDIS, PEERS, HTTP = 6379, 7000, 8080
START_SECONDS, STOP_SECONDS = 30, 5
# Nothing is read-only to root.
USER = os.getuid() or 65534


@dataclass
class Launch:
    """One member, as its supervisor would start it."""

    name: str
    arguments: list[str]
    writable: str
    # The file of `init` that appears at each path.
    mounts: dict[str, str]
    mode: int = 0o440
    probes: list[str] = field(default_factory=lambda: ["/readyz"])
    serve_toml: str = ""


def find(pattern: str, text: str) -> str:
    match = re.search(pattern, text, re.MULTILINE)
    assert match, f"nothing matches {pattern}"
    return match[1]


def systemd() -> list[Launch]:
    unit = (PACKAGING / "hedgerow@.service").read_text().replace("%i", "a")
    arguments = shlex.split(find(r"^ExecStart=(.*)", unit))[1:]
    state = "/var/lib/" + find(r"^StateDirectory=(.*)", unit)
    mounts = {f"/etc/hedgerow/a/{file}": f"a/{file}" for file in MEMBER_FILES}
    settings = f'redis = "0.0.0.0:{REDIS}"\nhttp = "0.0.0.0:{HTTP}"\nrequire_auth = true\n'
    return [Launch("a", arguments, state, mounts, serve_toml=settings)]


def docker() -> list[Launch]:
    image = (PACKAGING / "Dockerfile").read_text().replace("\\\n", "")
    mounts = {f"/etc/hedgerow/{file}": f"a/{file}" for file in MEMBER_FILES}
    return [
        Launch("a", json.loads(find(r"^CMD (.*)", image)), find(r"^VOLUME (.*)", image), mounts)
    ]


def kubernetes() -> list[Launch]:
    resources = yaml.safe_load_all((PACKAGING / "statefulset.yaml").read_text())
    (statefulset,) = (each for each in resources if each["kind"] == "StatefulSet")
    pod = statefulset["spec"]["template"]["spec"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    places = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    mounts = {
        f"{places[volume['name']]}/{item['path']}": f"{source['secret']['name']}/{item['key']}"
        for source in volume["projected"]["sources"]
        for item in source["secret"]["items"]
    }
    mode = volume["projected"]["defaultMode"]
    probes = [value["httpGet"]["path"] for key, value in container.items() if key.endswith("Probe")]

    def launch(index: int) -> Launch:
        name = f"{statefulset['metadata']['name']}-{index}"
        arguments = [argument.replace("$(POD_NAME)", name) for argument in container["args"]]
        return Launch(name, arguments, places["data"], mounts, mode, probes)

    return [launch(index) for index in range(statefulset["spec"]["replicas"])]


def free_ports(count: int) -> range:
    """Consecutive ones, below those that the kernel hands out."""
    while True:
        first = random.randrange(20_000, 30_000)
        with contextlib.suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return range(first, first + count)


def ping(port: int) -> bytes:
    with socket.create_connection(("127.0.0.1", port), START_SECONDS) as connection:
        connection.sendall(b"*1\r\n$4\r\nPING\r\n")
        return connection.makefile("rb").readline()


def is_ok(port: int, path: str) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=1)) as connection:
        try:
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except OSError:
            return False


@contextlib.contextmanager
def running(command: list[str], directory: Path) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        command, cwd=directory, user=USER, stdout=subprocess.PIPE, text=True
    ) as process:
        # Ends any wait for a process that hangs.
        watchdog = threading.Timer(START_SECONDS, process.kill)
        watchdog.start()
        try:
            yield process
            process.terminate()
            assert process.wait(STOP_SECONDS) == 0, f"{command} did not stop cleanly"
        finally:
            watchdog.cancel()
            process.kill()


def install(binary: str, scratch: Path) -> str:
    """Gives `scratch` to the user, with a copy of the binary that it can reach."""
    copy = shutil.copy(binary, str(scratch))
    for path in [scratch, *scratch.rglob("*")]:
        shutil.chown(path, USER)
    return copy


def check_dev(binary: str, scratch: Path) -> None:
    port = free_ports(3)[0]
    with running([install(binary, scratch), "dev", "--port", str(port)], scratch) as dev:
        assert dev.stdout and any("is ready" in line for line in dev.stdout), "dev did not start"
        assert ping(port) == b"+PONG\r\n"


def stage(launch: Launch, cluster: Path, root: Path, ports: dict[int, int]) -> list[str]:
    """Lays out the member's files below `root`, and returns its arguments."""

    def relocate(text: str) -> str:
        text = re.sub(r"0\.0\.0\.0:(\d+)", lambda match: f"127.0.0.1:{ports[int(match[1])]}", text)
        return re.sub(r"(^|=)/", rf"\1{root}/", text)

    # On loopback the binary would let this pass.
    flags = {argument.partition("=")[0] for argument in launch.arguments}
    assert "--redis" not in flags or flags & GUARDS, f"--redis needs one of {GUARDS}"
    data = find(r"--data[ =](\S+)", " ".join(launch.arguments))
    assert Path(data).parent == Path(launch.writable), f"{data} is not just below {launch.writable}"

    Path(relocate(launch.writable)).mkdir(parents=True)
    for place, source in launch.mounts.items():
        # Links, as in a Kubernetes volume.
        link = Path(relocate(place))
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(cluster / source)
        link.chmod(launch.mode)
    if launch.serve_toml:
        Path(relocate(launch.arguments[1]), "serve.toml").write_text(relocate(launch.serve_toml))
    return [relocate(argument) for argument in launch.arguments]


def check_serve(binary: str, scratch: Path, launches: list[Launch]) -> None:
    free = iter(free_ports(3 * len(launches)))
    ports = {each.name: {port: next(free) for port in (REDIS, PEERS, HTTP)} for each in launches}
    cluster = scratch / "cluster"
    members = [f"--member={name}=127.0.0.1:{own[PEERS]}" for name, own in ports.items()]
    subprocess.run([binary, "init", cluster, *members], check=True, stdout=subprocess.DEVNULL)
    lines = [stage(each, cluster, scratch / each.name, ports[each.name]) for each in launches]
    for mount in scratch.glob("*/etc/**/"):
        mount.chmod(0o555)
    binary = install(binary, scratch)

    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(running([binary, *line], scratch)) for line in lines]
        subprocess.run([binary, "found", cluster], check=True, stdout=subprocess.DEVNULL)
        for launch in launches:
            own = ports[launch.name]
            for path in launch.probes:
                while not is_ok(own[HTTP], path):
                    assert all(each.poll() is None for each in processes), f"{path} never passed"
                    time.sleep(0.05)
            assert ping(own[REDIS]).startswith((b"+PONG", b"-NOAUTH"))


def main() -> None:
    binary, *checks = sys.argv[1:]
    supervisors = {"systemd": systemd, "docker": docker, "kubernetes": kubernetes}
    for check in checks:
        with tempfile.TemporaryDirectory() as scratch:
            if check == "dev":
                check_dev(binary, Path(scratch))
            else:
                check_serve(binary, Path(scratch), supervisors[check]())
        print(f"ok: {check}")


if __name__ == "__main__":
    main()
