"""Cut off the host of Patroni's primary, whose own member then serves it stale reads.

Usage: check_patroni.py PATH/TO/hedgerow

The primary must stop taking writes before the replica starts to.
"""

import json
import shutil
import sys

from harness import expect, run, wait_until
from hosts import Host, network

KEYS = "/etc/peer"
AS_NOBODY = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
HOME = "/var/lib/patroni"


def start_members(hedgerow: str, hosts: list[Host]) -> None:
    keys = hosts[0].path(KEYS)
    names = ",".join(f"IP:{host.address}" for host in hosts)
    request = ["openssl", "req", "-x509", "-newkey=rsa:2048", "-noenc"]
    run(*request, "-subj=/CN=ca", f"-keyout={keys}-ca.key", f"-out={keys}-ca.crt")
    request += [f"-CA={keys}-ca.crt", f"-CAkey={keys}-ca.key", "-subj=/CN=peer"]
    request += ["-addext=basicConstraints=CA:FALSE", f"-addext=subjectAltName={names}"]
    run(*request, f"-keyout={keys}.key", f"-out={keys}.crt")
    for host in hosts[1:]:
        for suffix in (".key", ".crt", "-ca.crt"):
            shutil.copy(f"{keys}{suffix}", host.path(KEYS + suffix))
    founders = ",".join(f"{host.name}=https://{host.address}:2380" for host in hosts)
    for host in hosts:
        flags = f"""--name={host.name} --data-dir=/var/lib/etcd --initial-cluster={founders}
            --listen-peer-urls=https://{host.address}:2380
            --initial-advertise-peer-urls=https://{host.address}:2380
            --listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379
            --peer-cert-file={KEYS}.crt --peer-key-file={KEYS}.key
            --peer-trusted-ca-file={KEYS}-ca.crt"""
        host.spawn("etcd", [hedgerow, "etcd", *flags.split()])


def start_patroni(host: Host) -> None:
    home = host.path(HOME)
    home.mkdir()
    shutil.chown(home, "nobody")
    login = {"username": "postgres", "password": "secret"}
    settings = {
        "scope": "check",
        "name": host.name,
        "etcd3": {"host": "127.0.0.1:2379"},
        "restapi": dict.fromkeys(["listen", "connect_address"], f"{host.address}:8008"),
        "bootstrap": {"dcs": {"ttl": 20, "loop_wait": 1, "retry_timeout": 8}},
        "postgresql": {
            **dict.fromkeys(["listen", "connect_address"], f"{host.address}:5432"),
            "data_dir": f"{HOME}/data",
            "pgpass": f"{HOME}/pgpass",
            "parameters": {"unix_socket_directories": HOME},
            "pg_hba": [f"host {it} all all trust" for it in ("all", "replication")],
            "authentication": {"superuser": login, "replication": login},
        },
    }
    (home / "patroni.yml").write_text(json.dumps(settings))
    patroni = host.spawn("patroni", [*AS_NOBODY, "patroni", f"{HOME}/patroni.yml"])
    # Only then does it stop PostgreSQL.
    host.stack.callback(patroni.wait)
    host.stack.callback(patroni.terminate)


def role(host: Host) -> str:
    query = "SELECT CASE WHEN pg_is_in_recovery() THEN 'replica' ELSE 'primary' END"
    psql = ["psql", f"--host={host.address}", "--username=postgres", "-Atc", query]
    return host.attempt(*psql).stdout.strip()


def main() -> None:
    with network(3) as hosts:
        old, new = hosts[:2]
        start_members(sys.argv[1], hosts)
        start_patroni(old)
        wait_until("there is a primary", lambda: role(old) == "primary")
        start_patroni(new)
        wait_until("there is a replica", lambda: role(new) == "replica")

        def has_failed_over() -> bool:
            is_promoted = role(new) == "primary"
            expect(is_promoted and role(old) == "primary", False, "two primaries")
            return is_promoted

        def holder() -> str:
            get = ["etcdctl", "get", "--consistency=s", "--print-value-only"]
            return old.run(*get, "/service/check/leader")

        old.cut_off()
        wait_until("the replica is promoted", has_failed_over)
        expect(holder(), old.name, "the lock's holder on the member that is cut off")
        old.connect()
        wait_until("it has caught up", lambda: has_failed_over() and holder() == new.name)
        wait_until("the old primary follows", lambda: has_failed_over() and role(old) == "replica")
    print(
        "Patroni's primary steps down on a member that is cut off, before the replica is promoted"
    )


if __name__ == "__main__":
    main()
