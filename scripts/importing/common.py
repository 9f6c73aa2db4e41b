"""Running an import, and stopping one part way."""

import contextlib
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from harness import PATIENCE_SECONDS, expect

SOURCE_PORT = 9382


@dataclass
class Importer:
    hedgerow: str
    into: str

    def attempt(self, source: str, *flags: str) -> subprocess.CompletedProcess[str]:
        command = [self.hedgerow, "import", source, f"--into={self.into}", *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)

    def run(self, source: str, *flags: str, missing: tuple[str, ...] = ()) -> str:
        """It must list one thing for each of `missing` and nothing else, and exit 1 if it does."""
        done = self.attempt(source, *flags)
        output = done.stdout + done.stderr
        listed = [line for line in done.stdout.splitlines() if line.startswith("Not copied: ")]
        expect(len(listed), len(missing), output)
        for words in missing:
            expect(any(words in line for line in listed), True, f"{words} in {output}")
        verdict = (1, "error: not everything was copied\n") if missing else (0, "")
        expect((done.returncode, done.stderr), verdict, output)
        return done.stdout

    def fail(self, source: str, *flags: str, cause: str) -> None:
        done = self.attempt(source, *flags)
        expect((done.returncode, cause in done.stderr), (1, True), done.stdout + done.stderr)


Edit = Callable[[bytes], bytes]


@contextlib.contextmanager
def relaying(edit_request: Edit = bytes, edit_reply: Edit = bytes) -> Iterator[int]:
    """A port that leads to the source, and edits what passes."""

    def forward(reader: socket.socket, writer: socket.socket, edit: Edit) -> None:
        with contextlib.suppress(OSError):
            while data := reader.recv(1 << 16):
                writer.sendall(edit(data))
        with contextlib.suppress(OSError):
            writer.shutdown(socket.SHUT_RDWR)

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                client = listener.accept()[0]
                source = socket.create_connection(("127.0.0.1", SOURCE_PORT))
                for ends in ((client, source, edit_request), (source, client, edit_reply)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                    threading.Thread(target=forward, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def interrupting(is_due: Callable[[bytes], bool], act: Callable[[], object]) -> Iterator[int]:
    """A port that leads to the source. The first request that `is_due` waits until `act` is done.

    If that raises `ConnectionError`, the connection is cut.
    """
    has_acted = threading.Event()

    def hold(request: bytes) -> bytes:
        if not has_acted.is_set() and is_due(request):
            has_acted.set()
            act()
        return request

    with relaying(edit_request=hold) as port:
        yield port
    expect(has_acted.is_set(), True, "the import was interrupted")
