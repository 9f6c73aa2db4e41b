"""Run the commands of the operator's page, in order and in one shell.

Usage: check_manual.py PATH/TO/hedgerow

Needs redis-cli on the PATH. Only the ports are changed, to free ones.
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

PAGE = Path(__file__).parent.parent / "docs" / "operating.md"
PORT = re.compile(r"\b7\d{3}\b")
SECONDS_MAX = 300


def free_ports() -> Iterator[int]:
    """Below those of outgoing connections, so none is taken while its member is down."""
    for port in range(9500, 10_000):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) != 0:
                yield port


def main(binary: Path) -> int:
    blocks = re.findall(r"^```sh\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    script = "".join(blocks)
    ports = dict(zip(sorted(set(PORT.findall(script))), free_ports(), strict=False))
    # `set -e` would overlook a failure before `&&`.
    lines = (
        line if line.endswith("$!") else f"{{ {line}; }} || exit" for line in script.splitlines()
    )
    script = PORT.sub(lambda port: str(ports[port[0]]), "\n".join(lines))
    environment = os.environ | {
        "PATH": f"{binary.resolve().parent}{os.pathsep}{os.environ['PATH']}",
        "HEDGEROW_LOG_LEVEL": "warn",
    }
    with tempfile.TemporaryDirectory() as scratch:
        command = ["bash", "-xc", f"{script}\nwait"]
        shell = subprocess.Popen(command, cwd=scratch, env=environment, start_new_session=True)
        try:
            return shell.wait(SECONDS_MAX) if blocks else 1
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
