"""Running an import, stopping one part way, and running one that follows."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import PATIENCE_SECONDS, expect, wait_until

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

    def verify(self, source: str, *differences: str) -> None:
        """It must list one thing for each of `differences`, and nothing else."""
        done = self.attempt(source, "--verify")
        listed = [line for line in done.stdout.splitlines() if line.startswith("Differs: ")]
        verdict = (int(bool(differences)), len(differences))
        expect((done.returncode, len(listed)), verdict, done.stdout + done.stderr)
        for words in differences:
            expect(any(words in line for line in listed), True, f"{words} in {done.stdout}")

    def follow(self, source: str, *flags: str) -> "Follower":
        return Follower(
            [self.hedgerow, "import", source, f"--into={self.into}", "--follow", *flags]
        )


class Background(contextlib.ExitStack):
    """A program that is killed at the end, and whose output is shown if the check fails."""

    def __init__(self, command: list[str], cwd: str | None = None) -> None:
        super().__init__()
        self.command, self.cwd = command, cwd
        self.dir = self.enter_context(tempfile.TemporaryDirectory())
        self.log = Path(self.dir, "log")
        self.push(lambda failure, *_: print(self.output()[-1500:]) if failure else None)
        # A start that fails must leave no process behind.
        with contextlib.ExitStack() as unless_started:
            unless_started.push(self)
            self.start()
            unless_started.pop_all()

    def start(self) -> None:
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.cwd or self.dir, stdout=log, stderr=log
            )
        self.enter_context(self.process)
        self.callback(self.process.kill)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def wait_for(self, words: str, count: int = 1) -> None:
        def has_said() -> bool:
            is_over = self.process.poll() is not None
            has_words = self.output().count(words) >= count
            expect(has_words or not is_over, True, f"{self.command[0]} ended before {words!r}")
            return has_words

        wait_until(f"{os.path.basename(self.command[0])} says {words!r}", has_said)


class Follower(Background):
    def __enter__(self) -> "Follower":
        return self

    def wait_until_in_step(self) -> None:
        self.wait_for("In step")

    def stop(self) -> None:
        self.process.send_signal(signal.SIGINT)

    def cut_over(self, *missing: str) -> None:
        self.stop()
        self.expect_end(*missing)

    def expect_end(self, *missing: str) -> None:
        """It must list one thing for each of `missing`, and nothing else."""
        code, output = self.process.wait(PATIENCE_SECONDS), self.output()
        listed = [line for line in output.splitlines() if line.startswith("Not copied: ")]
        expect((code, len(listed), "Ended at" in output), (int(bool(missing)), len(missing), True))
        for words in missing:
            expect(any(words in line for line in listed), True, words)


class Writer(contextlib.AbstractContextManager["Writer"]):
    """Calls `write` again and again on a thread, and counts the calls that it says have worked."""

    def __init__(self, write: Callable[[], bool]) -> None:
        self.write, self.count, self.is_done = write, 0, threading.Event()
        self.thread = threading.Thread(target=self.repeat)
        self.thread.start()

    def repeat(self) -> None:
        while not self.is_done.is_set():
            self.count += self.write()

    def wait_for(self, more: int) -> None:
        goal = self.count + more
        wait_until(f"{more} writes work", lambda: self.count >= goal or not self.thread.is_alive())
        expect(self.thread.is_alive(), True, "the writer goes on")

    def __exit__(self, *_: object) -> None:
        self.is_done.set()
        self.thread.join()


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
