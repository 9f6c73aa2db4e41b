"""Imports from etcd."""

import contextlib
import os
import threading
import urllib.request
from collections.abc import Iterator

from differential.etcd import Json, Server, text
from harness import ETCD_PORTS, Cluster, expect, run, serving, wait_until
from importing.common import SOURCE_PORT, Importer, interrupting

SOURCE = f"etcd://127.0.0.1:{SOURCE_PORT}"
ROOT = {"name": "root", "password": "pw"}
EVERYTHING = {"key": text("\0"), "range_end": text("\0")}


def put(server: Server, keys: list[str], lease: int = 0, value: str = "value") -> None:
    for first in range(0, len(keys), 128):
        puts = [
            {"key": text(key), "value": text(value), "lease": lease} for key in keys[first:][:128]
        ]
        reply = server.call("kv/txn", {"success": [{"request_put": it} for it in puts]})
        expect(reply.get("error"), None)


def delete(server: Server, first: str, end: str = "") -> None:
    server.call("kv/deleterange", {"key": text(first), "range_end": text(end)})


def lease(server: Server, number: int) -> Json:
    return server.call("lease/timetolive", {"ID": number})


def has_ended(server: Server, number: int) -> bool:
    return "grantedTTL" not in lease(server, number)


def state(server: Server) -> tuple[list[Json], dict[str, str]]:
    """The keys, and each lease's TTL."""
    keys = server.call("kv/range", EVERYTHING).get("kvs", [])
    ids = [it["ID"] for it in server.call("lease/leases", {}).get("leases", [])]
    return keys, {number: lease(server, number)["grantedTTL"] for number in ids}


@contextlib.contextmanager
def refreshing(number: int) -> Iterator[None]:
    """Keeps a lease alive at the source."""
    is_done = threading.Event()

    def refresh() -> None:
        while not is_done.wait(0.1):
            Server(SOURCE_PORT).call("lease/keepalive", {"ID": number})

    thread = threading.Thread(target=refresh)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


def check_slow_import(importer: Importer, source: Server, copy: Server) -> None:
    """The import stands still after its first page, for longer than a lease's TTL."""
    refreshed, revoked, keyless = 1, 2, 3
    put(source, [f"m{number % 200}" for number in range(128, 384)])
    for number, ttl in ((revoked, 900), (keyless, 800), (refreshed, 3)):
        source.call("lease/grant", {"ID": number, "TTL": ttl})

    def outlast() -> None:
        source.call("lease/revoke", {"ID": revoked})
        timer = int(copy.call("lease/grant", {"TTL": 3})["ID"])
        wait_until("a lease's TTL has passed", lambda: has_ended(copy, timer))

    def has_keys(_: bytes) -> bool:
        return "kvs" in Server(copy.port).call("kv/range", EVERYTHING)

    with refreshing(refreshed), interrupting(has_keys, outlast) as port:
        put(source, ["a/leader", "z/leader"], refreshed)
        put(source, ["a/gone", "z/gone"], revoked)
        output = importer.run(f"etcd://127.0.0.1:{port}")
        expect(state(copy), state(source), "the copy")
    expect("Copied 202 keys and 2 leases" in output, True, output)
    old, new = (int(it.call("kv/range", EVERYTHING)["header"]["revision"]) for it in (source, copy))
    expect(new >= old, True, "its revision")
    wait_until(
        "the lease ends", lambda: has_ended(source, refreshed) and has_ended(copy, refreshed)
    )

    # That took two TTLs of the short lease, which the long one must not get back.
    importer.run(SOURCE, "--replace")
    least, ours = (int(lease(server, keyless)["TTL"]) for server in (source, copy))
    expect(least - 1 <= ours < 798, True, f"{ours} s are left, not {least}")


def check_replace(importer: Importer, source: Server, copy: Server) -> None:
    importer.fail(SOURCE, cause="has keys")
    for number in (4, 5):
        source.call("lease/grant", {"ID": number, "TTL": 900})
    put(source, [f"n{number:04}" for number in range(3000)], lease=4)
    importer.run(SOURCE, "--replace")
    expect(state(copy), state(source), "the copy")

    put(copy, ["\0", "m5x", "zz"])
    put(source, ["m7", "n0001"], value="changed")
    delete(source, "m1", "m2")
    delete(source, "n0100", "n2900")
    source.call("lease/revoke", {"ID": 5})
    source.call("lease/revoke", {"ID": 3})
    source.call("lease/grant", {"ID": 3, "TTL": 700})
    importer.run(SOURCE, "--replace")
    expect(state(copy), state(source), "the second copy")

    delete(source, "\0", "\0")
    importer.run(SOURCE, "--replace")
    expect(state(copy), state(source), "the copy of nothing")


def check_writes_meanwhile(importer: Importer, source: Server, copy: Server) -> None:
    ending, successor, lasting = 6, 7, 8
    for number in (ending, successor, lasting):
        source.call("lease/grant", {"ID": number, "TTL": 900})
    many = [f"n{number:03}" for number in range(250)]
    put(source, ["changed", "deleted", *many])
    put(source, ["expired", "leader"], ending)
    put(source, ["released"], lasting)

    def write() -> None:
        put(source, ["changed", "z/new"], value="later")
        delete(source, "deleted")
        delete(source, "released")
        source.call("lease/revoke", {"ID": ending})
        put(source, ["leader"], successor)

    # The import asks for the keys of the v2 API once it has chosen its revision.
    def has_begun(request: bytes) -> bool:
        return b"GET /v2" in request

    puts = [f'"{key}": it was put' for key in ("changed", "z/new", "leader")]
    deletions = [f'"{key}": it was deleted' for key in ("deleted", "released")]
    with interrupting(has_begun, write) as port:
        importer.run(f"etcd://127.0.0.1:{port}", "--replace", missing=(*puts, *deletions))
    with interrupting(has_begun, lambda: put(source, many)) as port:
        importer.run(f"etcd://127.0.0.1:{port}", "--replace", missing=(*many[:100], "150 more"))
    importer.run(SOURCE, "--replace")
    expect(state(copy), state(source), "the copy")


def check_what_cannot_be_copied(importer: Importer, source: Server, copy: Server) -> None:
    def call_version_2(method: str) -> None:
        url = f"http://127.0.0.1:{SOURCE_PORT}/v2/keys/flannel?value=1"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(url, method=method)).close()

    call_version_2("PUT")
    put(copy, ["huge"])
    put(source, ["huge"], value="x" * (2 << 20))
    put(source, ["large"], value="x" * (1 << 20))
    importer.run(SOURCE, "--replace", missing=('"huge"', '"/flannel" of the v2 API'))
    delete(source, "huge")
    expect(state(copy), state(source), "the rest")
    call_version_2("DELETE")


def check_users(importer: Importer) -> None:
    def etcdctl(port: int, commands: str) -> None:
        for command in commands.split(";"):
            run("etcdctl", f"--endpoints=127.0.0.1:{port}", *command.split())

    users = "user add root:pw; user grant-role root root; user add ann:pw; role add reader"
    grants = "user grant-role ann reader; role grant-permission reader --from-key read \x01"
    etcdctl(SOURCE_PORT, f"{users}; {grants}")
    rights = ('user "ann", with the role "reader"', 'role "reader", with read from')
    importer.run(SOURCE, "--replace", missing=(*rights, 'user "root"'))
    etcdctl(SOURCE_PORT, "auth enable")
    etcdctl(ETCD_PORTS[0], users)
    as_root = SOURCE.replace("//", "//root:pw@")
    importer.run(as_root, "--replace", missing=(*rights, "auth enable"))
    etcdctl(ETCD_PORTS[0], f"{grants}; auth enable")
    importer = Importer(importer.hedgerow, importer.into.replace("//", "//root:pw@"))
    importer.run(as_root, "--replace")

    # Setting a password, even the same one, ends the user's tokens.
    def end_tokens() -> None:
        source = Server(SOURCE_PORT)
        source.token = source.call("auth/authenticate", ROOT)["token"]
        expect(source.call("auth/user/changepw", ROOT).get("error"), None)

    with interrupting(lambda request: b"GET /v2" in request, end_tokens) as port:
        importer.run(f"etcd://root:pw@127.0.0.1:{port}", "--replace")
    importer.fail(SOURCE.replace("//", "//ann:pw@"), "--replace", cause="permission denied")


def check(cluster: Cluster) -> None:
    url = f"http://127.0.0.1:{SOURCE_PORT}"
    options = [f"--{flag}-client-urls={url}" for flag in ("listen", "advertise")]
    options += ["--listen-peer-urls=http://127.0.0.1:9383", "--logger=zap", "--log-outputs=stdout"]
    options += ["--enable-v2", "--max-request-bytes=4000000", "--bcrypt-cost=4"]
    importer = Importer(cluster.hedgerow, f"etcd://127.0.0.1:{ETCD_PORTS[0]}")
    with serving([os.environ["OLD_ETCD"], *options], b"serving client traffic"):
        for part in (
            check_slow_import,
            check_replace,
            check_writes_meanwhile,
            check_what_cannot_be_copied,
        ):
            part(importer, Server(SOURCE_PORT), Server(ETCD_PORTS[1]))
        check_users(importer)
