"""Write the fixtures that pin a release: data that it left behind, and what it said of that data.

Usage: pin_release.py PATH/TO/RELEASED/hedgerow NEW_FOLDER

Each archive has the files of one run, and an `expected.json` with questions and the release's
answers. `crates/cli/tests/releases.rs` asks a later binary the same questions. Needs tar and xz.
"""

import contextlib
import http.client
import json
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from differential.etcd import Json, Server, text
from differential.replies import Connection, Reply
from harness import expect, run, wait_until
from releases import contents

PEER_PORT, REDIS_PORT, ETCD_PORT, HTTP_PORT = 9410, 9420, 9430, 9440
LOAD_WRITES_MIN = 40

READS = {
    "string": "GET {}",
    "hash": "HGETALL {}",
    "set": "SMEMBERS {}",
    "list": "LRANGE {} 0 -1",
    "zset": "ZRANGE {} 0 -1 WITHSCORES",
    "stream": "XINFO STREAM {} FULL COUNT 0",
}
# How many elements belong together, in replies whose order is not promised.
UNORDERED = {"KEYS": 1, "SMEMBERS": 1, "HGETALL": 2, "FUNCTION": 1}


def plain(reply: Reply) -> object:
    """A reply as JSON. Each byte is one character, and an error keeps only its first word."""
    if isinstance(reply, list):
        return [plain(it) for it in reply[1:]]
    head, _, body = reply.decode("latin-1").partition("\r\n")
    match head[0]:
        case ":":
            return int(head[1:])
        case "-":
            return {"error": head[1:].split()[0]}
        case "+":
            return head[1:]
        case _:
            return body[:-2] if body else None


class Redis:
    """One user's connection, which keeps what it was told."""

    def __init__(self, port: int, user: str | None = None) -> None:
        self.connection = Connection(port)
        self.transcript: list[Json] = []
        if user:
            expect(self.ask("AUTH", user, contents.password(user)), "OK", user)

    def call(self, *command: str) -> Any:  # noqa: ANN401
        self.connection.send(list(command))
        return plain(self.connection.receive())

    def write(self, *command: str) -> Any:  # noqa: ANN401
        reply = self.call(*command)
        expect(isinstance(reply, dict), False, f"{command[:3]} gave {reply}")
        return reply

    def ask(self, *command: str) -> Any:  # noqa: ANN401
        reply = self.call(*command)
        unordered = UNORDERED.get(command[0])
        self.transcript.append({"command": command, "reply": reply, "unordered": unordered})
        return reply


class Etcd:
    """Likewise, through the JSON gateway."""

    def __init__(self, port: int, user: str | None = None) -> None:
        self.server = Server(port)
        self.login = user and {"name": user, "password": contents.password(user)}
        self.transcript: list[Json] = []
        if self.login:
            self.server.token = self.write("auth/authenticate", self.login)["token"]

    def write(self, route: str, request: Json) -> Json:
        response = self.server.call(route, request)
        expect(response.get("error"), None, f"{route} {request}")
        return response

    def ask(self, route: str, request: Json) -> Json:
        response = self.server.call(route, request)
        lasting = {name: it for name, it in response.items() if name not in ("header", "TTL")}
        self.transcript.append({"route": route, "request": request, "response": lasting})
        return response


def http_json(port: int, method: str, path: str, body: object = None) -> Any:  # noqa: ANN401
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as link:
        link.request(method, path, None if body is None else json.dumps(body))
        return json.load(link.getresponse())


def answers(probe: Callable[[], object]) -> bool:
    with contextlib.suppress(OSError):
        return bool(probe())
    return False


class Processes(contextlib.ExitStack):
    """Runs the release. Leaving kills all that it has started."""

    def __init__(self, hedgerow: str) -> None:
        super().__init__()
        self.hedgerow = hedgerow

    def spawn(self, *arguments: object) -> subprocess.Popen[bytes]:
        command = [self.hedgerow, *map(str, arguments), "--log-level=error"]
        process = self.enter_context(subprocess.Popen(command))
        self.callback(process.kill)
        return process


class Cluster(Processes):
    def __init__(self, hedgerow: str, folder: Path, engine: str, size: int) -> None:
        super().__init__(hedgerow)
        self.dir, self.size = folder / "cluster", size
        self.is_hotstuff = engine == "hotstuff"
        self.members: dict[int, subprocess.Popen[bytes]] = {}
        members = [f"--member=m{at}=127.0.0.1:{PEER_PORT + at}" for at in range(size)]
        run(hedgerow, "init", self.dir, f"--engine={engine}", *members)

    def start(self) -> None:
        for at in range(self.size):
            self.serve(at)
        self.settle()
        if self.is_hotstuff:
            self.spawn("proxy", self.dir, f"--redis={REDIS_PORT}")
        wait_until("Redis's port is open", partial(answers, lambda: Connection(REDIS_PORT)))

    def serve(self, at: int) -> None:
        ports = [f"--http={HTTP_PORT + at}"]
        if not self.is_hotstuff:
            ports += [f"--redis={REDIS_PORT + at}", f"--etcd={ETCD_PORT + at}"]
        self.members[at] = self.spawn("serve", self.dir / f"m{at}", *ports)

    def settle(self) -> None:
        run(self.hedgerow, "status", self.dir, "--wait=60")

    def status(self, at: int) -> Json:
        status: Json = http_json(HTTP_PORT + at, "GET", "/status")
        return status

    def replace(self, at: int) -> None:
        self.members[at].kill()
        self.members[at].wait()
        run("rm", "-r", self.dir / f"m{at}/data")
        run(self.hedgerow, "member", "replace", self.dir, f"m{at}")
        self.serve(at)
        self.settle()

    def add_user(self, name: str, *rights: str) -> None:
        command = [self.hedgerow, "user", "add", str(self.dir), name, *rights]
        password = contents.password(name).encode()
        subprocess.run(command, input=password, check=True, capture_output=True)

    def back_up(self, file: Path) -> int:
        """Returns the member that served it, which has saved a checkpoint for that."""
        said = run(self.hedgerow, "backup", self.dir, file)
        return int(said.split("from member m")[1][0])

    @contextlib.contextmanager
    def frozen(self, at: int) -> Iterator[None]:
        self.members[at].send_signal(signal.SIGSTOP)
        yield
        self.members[at].send_signal(signal.SIGCONT)
        self.settle()


def fill(cluster: Cluster, change: Callable[[], object], checkpoint: Callable[[], object]) -> Json:
    """Writes everything, and returns what only the writer knows of it."""
    has_etcd = not cluster.is_hotstuff
    contents.write_redis_types(Redis(REDIS_PORT).write)
    if has_etcd:
        contents.write_etcd_history(Etcd(ETCD_PORT).write, "old")
        contents.write_etcd_users(Etcd(ETCD_PORT).write)
    cluster.add_user("default")
    cluster.add_user("app", "--prefix=app:", "--prefix=small-")
    change()
    checkpoint()

    last = 0 if cluster.is_hotstuff else cluster.size - 1
    writer = Redis(REDIS_PORT + last, "default")
    contents.change_redis_types(writer.write)
    if has_etcd:
        contents.write_etcd_history(Etcd(ETCD_PORT + last, "root").write, "middle")
    checkpoint()

    tail_start = max(cluster.status(at)["applied"] for at in range(cluster.size))
    cluster.add_user("audit", "--read-only")
    run(cluster.hedgerow, "quota", cluster.dir, "1GiB")
    contents.write_what_must_replay(writer.write)
    loaders = [writer, Redis(REDIS_PORT, "audit")]
    scripts = [it.write("SCRIPT", "LOAD", f"return 'loaded {n}'") for n, it in enumerate(loaders)]
    known: Json = {"scripts": [*scripts, contents.EARLY_SCRIPT_SHA], "tail_start": tail_start}
    if has_etcd:
        root = Etcd(ETCD_PORT, "root")
        known["compacted"] = int(root.write("kv/put", {"key": text("mark")})["header"]["revision"])
        contents.write_etcd_history(root.write, "new")
        Etcd(ETCD_PORT + last, "nobody").write("kv/compaction", {"revision": known["compacted"]})
    return known


def ask_redis(scripts: list[str]) -> list[list[Json]]:
    owner, app, audit = (Redis(REDIS_PORT, user) for user in ("default", "app", "audit"))
    for db in range(16):
        owner.ask("SELECT", str(db))
        for key in owner.ask("KEYS", "[^+]*"):
            owner.ask(*READS[owner.ask("TYPE", key)].format(key).split())
            owner.ask("PEXPIRETIME", key)
    owner.ask("FUNCTION", "LIST", "WITHCODE")
    for function in ("early", "late"):
        owner.ask("FCALL_RO", function, "0")
    for script in scripts:
        owner.ask("EVALSHA_RO", script, "0")
    for command in ("GET small-string", "GET long-string", "DEL small-absent"):
        app.ask(*command.split())
        audit.ask(*command.split())
    stranger = Redis(REDIS_PORT)
    stranger.ask("GET", "small-string")
    stranger.ask("AUTH", "app", "wrong")
    return [it.transcript for it in (owner, app, audit, stranger)]


def ask_etcd(compacted: int | None) -> list[Json]:
    """Asks for the history too, if given the revision at which it was compacted."""
    root, *others = (Etcd(ETCD_PORT, user) for user in ("root", "reader", "nobody", None))
    everything = {"key": text(","), "range_end": text("\0")}
    latest = int(root.ask("kv/range", everything)["header"]["revision"])
    for revision in range(compacted - 1, latest + 1) if compacted else []:
        root.ask("kv/range", everything | {"revision": revision})
    for lease in root.write("lease/leases", {})["leases"] + contents.REVOKED_LEASES:
        root.ask("lease/timetolive", lease | {"keys": True})
    for user in root.ask("auth/user/list", {})["users"]:
        root.ask("auth/user/get", {"name": user})
    for role in root.ask("auth/role/list", {})["roles"]:
        root.ask("auth/role/get", {"role": role})
    for other in others:
        other.ask("kv/range", {"key": text("old/kept")})
        other.ask("kv/range", {"key": text("new/kept")})
    return [{"login": it.login, "calls": it.transcript} for it in (root, *others)]


class Writer(threading.Thread):
    """Writes 1, 2, 3 and so on, one at a time, until the cluster is gone."""

    def __init__(self, write: Callable[[str], object]) -> None:
        super().__init__(daemon=True)
        self.write, self.acknowledged = write, 0
        self.start()

    def run(self) -> None:
        with contextlib.suppress(OSError, http.client.HTTPException, SystemExit):
            while True:
                self.write(str(self.acknowledged + 1))
                self.acknowledged += 1


def put(client: Etcd, key: str, value: str) -> None:
    client.write("kv/put", {"key": text(key), "value": text(value)})


def kill_under_load(cluster: Cluster) -> Json:
    """Returns how many writes to each key were acknowledged. These keys start with a plus."""
    lists, counters = {}, {}
    for at in range(cluster.size):
        key = f"+load{at}"
        client = Redis(REDIS_PORT + (0 if cluster.is_hotstuff else at), "default")
        lists[key] = Writer(partial(client.write, "RPUSH", key))
        if not cluster.is_hotstuff:
            counters[key] = Writer(partial(put, Etcd(ETCD_PORT + at, "root"), key))
    # Waiters and subscribers are part of the replicated state.
    guests = [Redis(REDIS_PORT, "default") for _ in range(2)]
    guests[0].connection.send(["BLPOP", "+jobs", "0"])
    guests[1].connection.send(["SUBSCRIBE", "news"])
    writers = [*lists.values(), *counters.values()]
    wait_until("there is load", lambda: min(it.acknowledged for it in writers) >= LOAD_WRITES_MIN)
    statuses = [cluster.status(at) for at in range(cluster.size)]
    expect(all(it.is_alive() for it in writers), True, "the load goes on")
    for member in cluster.members.values():
        member.kill()
    cluster.close()
    for writer in writers:
        writer.join()
    return {
        "members": [{it: s[it] for it in ("epoch", "checkpointed", "applied")} for s in statuses],
        "redis_load": {key: it.acknowledged for key, it in lists.items()},
        "etcd_load": {key: it.acknowledged for key, it in counters.items()},
    }


def pin_cluster(engine: str, hedgerow: str, folder: Path) -> Json:
    """Rabia's cluster stays in its first epoch, and QuePaxa's was founded under RACS."""
    size = 4 if engine == "hotstuff" else 3
    with (
        Cluster(hedgerow, folder, "racs" if engine == "quepaxa" else engine, size) as cluster,
        tempfile.TemporaryDirectory() as scratch,
    ):
        donors: list[int] = []

        def change() -> None:
            if engine == "quepaxa":
                run(hedgerow, "engine", "set", cluster.dir, engine)
                cluster.settle()
            elif engine != "rabia":
                cluster.replace(1)

        def checkpoint() -> None:
            with cluster.frozen(donors[-1]) if donors else contextlib.nullcontext():
                donors.append(cluster.back_up(Path(scratch, "backup")))

        cluster.start()
        known = fill(cluster, change, checkpoint)
        if engine == "quepaxa":
            stopped = Redis(REDIS_PORT, "default").call("EVAL", contents.ENDLESS_SCRIPT, "0")
            expect(stopped, {"error": "ERR"}, "a script that is stopped")
        expected: Json = {"redis": ask_redis(known["scripts"])}
        expected["etcd"] = [] if cluster.is_hotstuff else ask_etcd(known["compacted"])
        expected |= kill_under_load(cluster)
    # An audit may have come in between. Another run will then do better.
    places = {it["checkpointed"] for it in expected["members"]}
    expect(len(places) > 1, True, "the members have checkpoints at different places")
    expect(max(places) <= known["tail_start"], True, "the last commands are in no checkpoint")
    return expected


def pin_backup(hedgerow: str, folder: Path) -> Json:
    with (
        tempfile.TemporaryDirectory() as scratch,
        Cluster(hedgerow, Path(scratch), "quepaxa", 1) as cluster,
    ):
        cluster.start()
        known = fill(cluster, lambda: None, lambda: None)
        cluster.back_up(folder / "backup")
        return {"redis": ask_redis(known["scripts"]), "etcd": ask_etcd(None)}


def pin_ledger(hedgerow: str, folder: Path) -> Json:
    """One validator, so that it has no peer from which to make up for data that it cannot read."""

    def wallet(name: str, *words: object) -> str:
        file = folder / f"{name}.toml"
        return run(hedgerow, "ledger", "wallet", f"--file={file}", f"--rpc={REDIS_PORT}", *words)

    def call(method: str, *parameters: object) -> Json:
        request = {"method": method, "params": parameters}
        return request | {"result": http_json(REDIS_PORT, "POST", "/", request)["result"]}

    mine = [wallet("mine", "new"), wallet("mine", "new", "--taproot")]
    yours = wallet("yours", "new")
    funds = [f"--fund={address}=1000000" for address in mine]
    run(hedgerow, "ledger", "init", folder / "net", f"--validator=a=127.0.0.1:{PEER_PORT}", *funds)
    with Processes(hedgerow) as processes:
        processes.spawn("ledger", "serve", folder / "net/a", f"--rpc={REDIS_PORT}")
        wait_until("it serves", partial(answers, lambda: call("getledgerinfo")["result"]))
        payments = [("mine", yours, 1200000), ("yours", mine[1], 300000), ("mine", yours, 5000)]
        ids = [wallet(who, "pay", *terms).split("\n")[0].split()[-1] for who, *terms in payments]
        calls = [call("getrawtransaction", it) for it in ids]
        calls += [call("gettxout", it, output) for it in ids for output in range(2)]
        wallets = {
            f"{name}.toml": {it: wallet(name, it) for it in ("addresses", "balance")}
            for name in ("mine", "yours")
        }
    return {"calls": calls, "wallets": wallets}


def main() -> None:
    hedgerow, target = sys.argv[1], Path(sys.argv[2])
    target.mkdir(parents=True)
    pins: dict[str, Callable[[str, Path], Json]] = {"backup": pin_backup, "ledger": pin_ledger}
    pins |= {it: partial(pin_cluster, it) for it in ("quepaxa", "racs", "rabia", "hotstuff")}
    for name, pin in pins.items():
        with tempfile.TemporaryDirectory() as scratch:
            expected = pin(hedgerow, Path(scratch))
            Path(scratch, "expected.json").write_text(json.dumps(expected))
            archive = target / f"{name}.tar.xz"
            # The members hold much the same bytes, which only a large dictionary finds.
            run("tar", "-Ixz -9", "--numeric-owner", "-cf", archive, "-C", scratch, ".")
            print(f"{archive}: {archive.stat().st_size} bytes", expected.get("members", ""))


if __name__ == "__main__":
    main()
