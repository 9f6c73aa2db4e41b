"""Compare a fresh cluster with a real etcd, and use it with etcdctl and the Go client.

Usage: check_etcd.py PATH/TO/hedgerow [FIRST_SEED SEEDS]

Needs what `install-etcd` builds, grpcurl, Go and OpenSSL 3 on the PATH.
"""

import contextlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from differential import etcd_operators
from differential.etcd import Server, text
from differential.etcd_comparison import Comparison
from harness import ETCD_PORTS, PEER_PORTS, Cluster, expect, fetch, run, serving, wait_until

ORACLE_PORT, ORACLE_PEER_PORT = 9382, 9383
BRIDGE_PORTS = [9388, 9389]
# Hedgerow refuses it, since it has versions of its own.
NOT_COMPARED = {"Downgrade"}


def lone_member(
    program: list[str], port: int, peer_port: int
) -> contextlib.AbstractContextManager[str]:
    client, peer = (f"http://127.0.0.1:{it}" for it in (port, peer_port))
    flags = [f"--listen-client-urls={client}", f"--advertise-client-urls={client}"]
    flags += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
    flags += [f"--initial-cluster=default={peer}", "--bcrypt-cost=4"]
    return serving([*program, *flags], b"ready to serve client requests")


def oracle() -> contextlib.AbstractContextManager[str]:
    return lone_member(["etcd"], ORACLE_PORT, ORACLE_PEER_PORT)


@contextlib.contextmanager
def bridges() -> Iterator[None]:
    ours = ["env", "BRIDGE_COMPRESSES=1", "bridge", str(BRIDGE_PORTS[0]), str(ETCD_PORTS[0])]
    theirs = ["bridge", str(BRIDGE_PORTS[1]), str(ORACLE_PORT)]
    with serving(ours, b"listening"), serving(theirs, b"listening"):
        yield


def compare_over_grpc(hedgerow: str, seeds: range) -> None:
    with oracle(), lone_member([hedgerow, "etcd"], ETCD_PORTS[0], PEER_PORTS[0]), bridges():
        comparison = Comparison(*BRIDGE_PORTS)
        comparison.run(seeds)
        comparison.run_range_streams(seeds)
        compared = comparison.compared + etcd_operators.compare(*comparison.servers)
        counts = r'grpc_server_started_total\{grpc_method="(\w+)",grpc_service="\w+pb\..* 0$'
        unused = re.findall(counts, fetch(f"http://127.0.0.1:{ORACLE_PORT}/metrics"), re.MULTILINE)
        expect(set(unused), NOT_COMPARED, "etcd's methods that were never called")
    print(f"{compared} responses over gRPC are etcd's")


def check_reflection() -> None:
    grpcurl = ["grpcurl", "-plaintext", f"127.0.0.1:{ETCD_PORTS[0]}"]
    expect("etcdserverpb.KV" in run(*grpcurl, "list").split(), True, "the services")
    grpcurl[1:1] = ["-d", f'{{"key": "{text("greeting")}"}}']
    expect(text("hello") in run(*grpcurl, "etcdserverpb.KV/Range"), True, "a call by reflection")


def check_etcdctl(hedgerow: str) -> None:
    def etcdctl(*words: object, member: int = 0) -> str:
        return run("etcdctl", f"--endpoints=127.0.0.1:{ETCD_PORTS[member]}", *words)

    expect(etcdctl("put", "greeting", "hello"), "OK")
    expect(etcdctl("get", "greeting", member=1), "greeting\nhello")
    wait_until("all have a URL", lambda: etcdctl("member", "list").count("http://") == 3)
    etcdctl("endpoint", "health", "--cluster")
    others = "--endpoints=" + ",".join(f"127.0.0.1:{port}" for port in ETCD_PORTS[1:])
    expect(etcdctl(others, "endpoint", "status").count("true"), 1, "leaders")
    hashes = etcdctl(others, "endpoint", "hashkv").splitlines()
    expect(len({line.split()[1] for line in hashes}), 1, "different hashes")
    expect(etcdctl("lock", "mutex", "echo", "held"), "held")
    expect(etcdctl("alarm", "list") + etcdctl("defrag")[:8], "Finished")
    with tempfile.TemporaryDirectory() as scratch:
        etcdctl("snapshot", "save", f"{scratch}/snapshot.db")
        run(hedgerow, "restore", f"{scratch}/snapshot.db", f"{scratch}/new", "--member=a=[::1]:1")


def make_keys(folder: str) -> None:
    """An authority, and keys from it for a server on loopback and for the users root and ann."""
    request = ["openssl", "req", "-x509", "-newkey=rsa:2048", "-noenc"]
    issued = [f"-CA={folder}/ca.crt", f"-CAkey={folder}/ca.key"]
    issued += ["-addext=basicConstraints=CA:FALSE", "-addext=subjectAltName=IP:127.0.0.1"]
    for name in ("ca", "server", "root", "ann"):
        files = [f"-keyout={folder}/{name}.key", f"-out={folder}/{name}.crt"]
        run(*request, *files, f"-subj=/CN={name}", *(issued if name != "ca" else []))


def check_tls(hedgerow: str, folder: str) -> None:
    def keys(user: str) -> list[str]:
        own = [f"--cert={folder}/{user}.crt", f"--key={folder}/{user}.key"]
        return [f"--cacert={folder}/ca.crt", *(own if user else [])]

    def etcdctl(user: str, words: str) -> str:
        command = ["etcdctl", f"--endpoints=https://127.0.0.1:{ETCD_PORTS[0]}", *keys(user)]
        command += ["--command-timeout=1s"] if not user else []
        done = subprocess.run([*command, *words.split()], capture_output=True, text=True)
        return (done.stderr if done.returncode else done.stdout).strip().splitlines()[-1]

    make_keys(folder)
    run(hedgerow, "init", f"{folder}/cluster", f"--member=m=127.0.0.1:{PEER_PORTS[0]}")
    command = [hedgerow, "serve", f"{folder}/cluster/m", f"--etcd={ETCD_PORTS[0]}"]
    command += [f"--tls-cert={folder}/server.crt", f"--tls-key={folder}/server.key"]
    with serving([*command, f"--client-ca={folder}/ca.crt", "--require-auth"], b"running"):
        expect(etcdctl("", "get k0"), "Error: context deadline exceeded", "without a certificate")
        Server(ORACLE_PORT).call("kv/put", {"key": text("k7")})
        copy = [f"etcd://127.0.0.1:{ORACLE_PORT}", f"--into=etcds://127.0.0.1:{ETCD_PORTS[0]}"]
        run(hedgerow, "import", *copy, *keys("root"))
        for words in (
            "user add root --no-password",
            "user add ann --no-password",
            "role add reader",
            "role grant-permission reader --prefix read k",
            "user grant-role ann reader",
            "user grant-role root root",
        ):
            etcdctl("root", words)
        expect(etcdctl("root", "auth enable"), "Authentication Enabled")
        expect(etcdctl("ann", "get --keys-only k7"), "k7")
        expect(etcdctl("ann", "put k7 v"), "Error: etcdserver: permission denied")
        expect(etcdctl("root", "put k7 v"), "OK")


def main() -> None:
    first, count = map(int, sys.argv[2:] or ["0", "40"])
    compare_over_grpc(sys.argv[1], range(first, first + count))
    with oracle(), Cluster(sys.argv[1], serves_etcd=True):
        comparison = Comparison(ETCD_PORTS[0], ORACLE_PORT)
        comparison.run(range(first + count, first + count + count // 2))
        print(f"{comparison.compared} responses of the JSON gateway are etcd's")
        check_etcdctl(sys.argv[1])
        check_reflection()
        run("go", "run", "-C", Path(__file__).parent / "clients/go", "./etcd", *ETCD_PORTS)
    with oracle(), tempfile.TemporaryDirectory() as folder:
        check_tls(sys.argv[1], folder)
    print("etcdctl, the Go client and TLS work")


if __name__ == "__main__":
    main()
