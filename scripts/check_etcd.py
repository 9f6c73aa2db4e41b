"""Compare a fresh cluster with a real etcd, and use it with etcdctl and the Go client.

Usage: check_etcd.py PATH/TO/hedgerow [FIRST_SEED SEEDS]

Needs etcd, etcdctl, Go and OpenSSL 3 on the PATH.
"""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from differential.etcd import KEYS, Calls, Json, Server, plain, sighting, text
from harness import ETCD_PORTS, PEER_PORTS, Cluster, expect, run, serving, wait_until

ORACLE_PORT = 9382
ORACLE = f"http://127.0.0.1:{ORACLE_PORT}"
EVERYTHING = {"key": text("\0"), "range_end": text("\0")}


class Comparison:
    def __init__(self) -> None:
        self.servers = [Server(ETCD_PORTS[0]), Server(ORACLE_PORT)]
        self.compared = self.compacted = 0

    def check(self, route: str, body: Json, place: str = "") -> Json:
        ours, theirs = (server.call(route, body) for server in self.servers)
        self.compared += 1
        if route.startswith("auth"):
            # etcd leaves the revision out of some of these.
            ours["header"] = theirs["header"] = None
        expect(plain(ours), plain(theirs), f"{place}: {route} {json.dumps(body)[:2000]}")
        return ours

    def run_episode(self, seed: int) -> None:
        calls, place, watches = Calls(seed), f"seed {seed}", []
        calls.revision = int(self.check("kv/range", EVERYTHING)["header"]["revision"])
        revision = calls.rng.choice(calls.near())
        if "error" not in self.check("kv/compaction", {"revision": revision}, place):
            self.compacted = revision
        for number in range(100):
            if number % 30 == 0:
                terms = calls.watch()
                # etcd 3.4 loses the deletions of that very revision.
                if terms.get("start_revision") == self.compacted:
                    terms["start_revision"] += 1
                pair = [server.watch(terms) for server in self.servers]
                watches.append((terms, pair))
            header = self.check(*calls.next(), place).get("header", {})
            calls.revision = int(header.get("revision", calls.revision))
        # Twice, since a watch may start one revision ahead.
        for _ in range(2):
            last = int(self.check("kv/put", {"key": text("a")})["header"]["revision"])
        for terms, pair in watches:
            ours, theirs = (sighting(watch, last) for watch in pair)
            expect(ours, theirs, f"{place}: watch {terms}")

    def run_expiry(self) -> None:
        self.check("lease/grant", {"ID": 1, "TTL": 1})
        for key in KEYS[:3]:
            revision = self.check("kv/put", {"key": text(key), "lease": 1})["header"]["revision"]
        terms = EVERYTHING | {"start_revision": revision, "filters": ["NOPUT"]}
        watches = [server.watch(terms) for server in self.servers]
        ours, theirs = (sighting(watch, int(revision)) for watch in watches)
        expect(ours, theirs, "a lease that ends")

    def run_locks(self) -> None:
        name = text("line")
        first, second = ({"name": name, "lease": lease} for lease in (11, 12))
        for lease in (11, 12):
            self.check("lease/grant", {"ID": lease, "TTL": 900})
        self.check("lock/lock", first | {"lease": 13})
        key = self.check("lock/lock", first)["key"]
        self.check("lock/lock", first)
        self.check_wait(("lock/lock", second), ("lock/unlock", {"key": key}))
        self.check_wait(("lock/lock", first), ("lease/revoke", {"ID": 12}))
        self.check("lock/unlock", {"key": key})

        self.check("lease/grant", {"ID": 12, "TTL": 900})
        self.check("election/leader", {"name": name})
        self.check("election/resign", {})
        leader = self.check("election/campaign", first | {"value": text("a")})["leader"]
        observers = [server.stream("election/observe", {"name": name}) for server in self.servers]

        def observe() -> None:
            ours, theirs = (json.loads(it.readline())["result"]["kv"] for it in observers)
            expect(ours, theirs, "an observer")

        observe()
        self.check("election/proclaim", {"leader": leader, "value": text("b")})
        observe()
        campaign = second | {"value": text("c")}
        self.check_wait(("election/campaign", campaign), ("election/resign", {"leader": leader}))
        observe()
        self.check("election/proclaim", {"leader": leader, "value": text("d")})
        self.check("election/leader", {"name": name})
        for observer in observers:
            observer.close()

    def check_wait(self, waiting: tuple[str, Json], release: tuple[str, Json]) -> None:
        """The first call must wait in line until the second."""
        line = {"key": text("line/"), "range_end": text("line0"), "count_only": True}
        with ThreadPoolExecutor() as pool:
            waits = [pool.submit(Server(it.port).call, *waiting) for it in self.servers]
            wait_until(
                "both stand in line",
                lambda: all(it.call("kv/range", line)["count"] == "2" for it in self.servers),
            )
            expect([wait.done() for wait in waits], [False, False], waiting[0])
            self.check(*release)
            ours, theirs = (wait.result() | {"header": None} for wait in waits)
        expect(ours, theirs, waiting[0])

    def run_users(self, seeds: range) -> None:
        self.check("auth/enable", {})
        for name in ("root", "ann", "ann"):
            self.check("auth/user/add", {"name": name, "password": "secret"})
        self.check("auth/enable", {})
        self.check("auth/user/grant", {"user": "root", "role": "root"})
        self.check("auth/enable", {})
        self.check("kv/range", EVERYTHING)
        self.check("auth/authenticate", {"name": "ann", "password": "wrong"})
        tokens = {
            (server, name): server.call("auth/authenticate", {"name": name, "password": "secret"})
            for server in self.servers
            for name in ("root", "ann")
        }

        def act_as(name: str) -> None:
            for server in self.servers:
                server.token = tokens[server, name]["token"]

        for seed in seeds:
            calls = Calls(seed)
            act_as("root")
            self.check(*calls.next_of_users(), f"seed {seed}")
            act_as("ann")
            self.check("auth/user/list", {})
            for key, end in (("a", ""), ("b", "d"), ("c", "y")):
                self.check("kv/range", {"key": text(key), "range_end": text(end)}, f"seed {seed}")
                self.check("kv/put", {"key": text(key), "prev_kv": end == "d"}, f"seed {seed}")
        act_as("root")
        self.check("auth/user/delete", {"name": "root"})
        self.check("auth/disable", {})
        for server in self.servers:
            server.token = ""
        # The import over TLS would list the users and roles as missing.
        for kind, field in (("user", "name"), ("role", "role")):
            for name in self.check(f"auth/{kind}/list", {}).get(f"{kind}s", []):
                self.check(f"auth/{kind}/delete", {field: name})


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
    first, seeds = map(int, sys.argv[2:] or ["0", "60"])
    urls = [f"--{flag}-client-urls={ORACLE}" for flag in ("listen", "advertise")]
    options = ["--listen-peer-urls=http://127.0.0.1:9383", "--logger=zap", "--log-outputs=stdout"]
    with serving(["etcd", *urls, *options], b"serving client traffic"):
        with Cluster(sys.argv[1], serves_etcd=True):
            comparison = Comparison()
            for seed in range(first, first + seeds):
                comparison.run_episode(seed)
            comparison.run_expiry()
            comparison.run_locks()
            comparison.run_users(range(first, first + seeds))
            print(f"{comparison.compared} responses are etcd's")
            check_etcdctl(sys.argv[1])
            run("go", "run", "-C", Path(__file__).parent / "clients/go", "./etcd", *ETCD_PORTS)
        with tempfile.TemporaryDirectory() as folder:
            check_tls(sys.argv[1], folder)
    print("etcdctl, the Go client and TLS work")


if __name__ == "__main__":
    main()
