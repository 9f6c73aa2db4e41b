"""Run kube-apiserver and Patroni on one cluster, while its members are killed in turn.

Usage: check_api_server.py PATH/TO/hedgerow [OBJECTS]

The API server runs without its cache, so every page and every event comes from the cluster.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness import ETCD_PORTS, Cluster, expect, run, wait_until

HOSTS = [f"127.0.0.1:{port}" for port in ETCD_PORTS]
API_PORT, PATRONI_PORTS, POSTGRES_PORTS = 9394, [9395, 9396], [9397, 9398]
OBJECTS = "/api/v1/namespaces/default/configmaps"
KUBECTL = ["kubectl", f"--server=https://127.0.0.1:{API_PORT}", "--token=secret"]
KUBECTL += ["--insecure-skip-tls-verify", f"--kubeconfig={os.devnull}"]
BATCH = 250
SECONDS_BETWEEN_KILLS = 4


def spawn(
    cluster: Cluster, name: str, command: list[str], user: str | None = None
) -> subprocess.Popen[bytes]:
    with open(f"{cluster.dir}/{name}.log", "w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, user=user, cwd=cluster.dir)
    cluster.enter_context(process)
    cluster.callback(process.terminate if name.startswith("pg") else process.kill)
    return process


def kubectl(*words: str, given: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run([*KUBECTL, *words], input=given, capture_output=True, text=True)


def start_api_server(cluster: Cluster, hosts: list[str]) -> subprocess.Popen[bytes]:
    run("openssl", "genrsa", "-out", f"{cluster.dir}/accounts.key", 2048)
    Path(cluster.dir, "tokens.csv").write_text("secret,admin,1,system:masters\n")
    flags = f"""--etcd-servers={",".join(f"http://{host}" for host in hosts)} --watch-cache=false
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={API_PORT}
        --endpoint-reconciler-type=none --cert-dir=certificates --token-auth-file=tokens.csv
        --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
        --service-account-issuer=https://localhost --service-cluster-ip-range=10.0.0.0/24"""
    server = spawn(cluster, "api", ["kube-apiserver", *flags.split()])
    wait_until("the API server is ready", lambda: kubectl("get", "ns", "default").returncode == 0)
    return server


def start_patroni(cluster: Cluster) -> None:
    user = "nobody" if os.getuid() == 0 else None
    Path(cluster.dir).chmod(0o711)
    for at, (api, port) in enumerate(zip(PATRONI_PORTS, POSTGRES_PORTS, strict=True)):
        home = Path(cluster.dir, f"pg{at}")
        home.mkdir()
        if user:
            shutil.chown(home, user)
        login = {"username": "postgres", "password": "secret"}
        settings = {
            "scope": "check",
            "name": home.name,
            "etcd3": {"hosts": HOSTS},
            "restapi": dict.fromkeys(["listen", "connect_address"], f"127.0.0.1:{api}"),
            "bootstrap": {"dcs": {"ttl": 20, "loop_wait": 1, "retry_timeout": 8}},
            "postgresql": {
                **dict.fromkeys(["listen", "connect_address"], f"127.0.0.1:{port}"),
                "data_dir": f"{home}/data",
                "pgpass": f"{home}/pgpass",
                "parameters": {"unix_socket_directories": str(home)},
                "pg_hba": [f"host {it} all 127.0.0.1/32 trust" for it in ("all", "replication")],
                "authentication": {"superuser": login, "replication": login},
            },
        }
        (home / "patroni.yml").write_text(json.dumps(settings))
        spawn(cluster, home.name, ["patroni", f"{home}/patroni.yml"], user)
    wait_until("a replica follows", lambda: {it[0] for it in roles()} == {"primary", "replica"})


def roles() -> list[tuple[Any, ...]]:
    """A demotion or a failover would change a role, a timeline or the time of a start."""
    try:
        urls = (f"http://127.0.0.1:{port}/patroni" for port in PATRONI_PORTS)
        states = [json.load(urllib.request.urlopen(url, timeout=30)) for url in urls]
        return [(it["role"], it["timeline"], it["postmaster_start_time"]) for it in states]
    except (OSError, KeyError):
        return []


def listed() -> list[str]:
    names: list[str] = []

    def lists() -> bool:
        done = kubectl("get", "configmaps", "--chunk-size=500", "--output=name")
        names[:] = done.stdout.split()
        return done.returncode == 0

    wait_until("the objects are listed", lists)
    return [name.removeprefix("configmap/") for name in names]


def insist(verb: list[str], names: list[str], done_before: str) -> None:
    """A call that was on a member as it died fails, and may have run."""
    items = [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": it}} for it in names]
    given = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})

    def is_done() -> bool:
        errors = kubectl(*verb, "--filename=-", given=given).stderr.splitlines()
        return all(done_before in line for line in errors)

    wait_until(f"{verb[0]} has worked", is_done)


def use_api_server(cluster: Cluster, count: int) -> None:
    version = json.loads(run(*KUBECTL, "get", "--raw", OBJECTS))["metadata"]["resourceVersion"]
    watch = [*KUBECTL, "get", "--raw", f"{OBJECTS}?watch=true&resourceVersion={version}"]
    spawn(cluster, "watch", watch)
    names = [f"object-{number:05}" for number in range(count)]
    batches = [names[at : at + BATCH] for at in range(0, count, BATCH)]
    create, delete = ["create", "--validate=false"], ["delete", "--wait=false"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda batch: insist(create, batch, "already exists"), batches))
        expect(listed() == names, True, "the pages hold every object")
        list(pool.map(lambda batch: insist(delete, batch, "not found"), batches))
    expect(listed(), [], "what is left")

    log = Path(cluster.dir, "watch.log")
    wait_until("every event has come", lambda: log.read_text().count("\n") >= 2 * count)
    events = [json.loads(line) for line in log.read_text().splitlines()]
    seen = Counter((it["type"], it["object"]["metadata"]["name"]) for it in events)
    expect(seen == Counter(itertools.product(["ADDED", "DELETED"], names)), True, "each event once")
    versions = [int(it["object"]["metadata"]["resourceVersion"]) for it in events]
    expect(versions == sorted(versions), True, "the events are in order")


def kill_in_turn(cluster: Cluster, is_over: threading.Event) -> int:
    kills = 0
    while not is_over.wait(SECONDS_BETWEEN_KILLS):
        cluster.kill(kills % 3)
        is_over.wait(1)
        cluster.start(kills % 3)
        kills += 1
    return kills


def main() -> None:
    count = int(sys.argv[2]) if sys.argv[2:] else 10_000
    with Cluster(sys.argv[1], serves_etcd=True) as cluster, ThreadPoolExecutor(1) as pool:
        is_over = threading.Event()
        try:
            start_patroni(cluster)
            start_api_server(cluster, HOSTS)
            before, kills = roles(), pool.submit(kill_in_turn, cluster, is_over)
            use_api_server(cluster, count)
            expect(roles(), before, "Patroni's members")
        except BaseException:
            for log in Path(cluster.dir).glob("*.log"):
                print(log.name, log.read_text()[-2000:], sep=":\n")
            raise
        finally:
            is_over.set()
        print(f"{count} objects, {2 * count} events, one primary, {kills.result()} kills")


if __name__ == "__main__":
    main()
