"""Check a fresh `hedgerow dev` cluster with real clients.

Usage: check_clients.py PATH/TO/hedgerow

Needs redis-cli, valkey-benchmark, go and node on the PATH.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import redis

from harness import PORTS, expect, run, serving, wait_until

CLIENTS = Path(__file__).parent / "clients"


def check_redis_cli() -> None:
    expect(run("redis-cli", "-p", PORTS[0], "SET", "greeting", "hello"), "OK")
    expect(run("redis-cli", "-p", PORTS[1], "GET", "greeting"), "hello")
    expect(run("redis-cli", "-3", "-p", PORTS[2], "--scan"), "greeting")


def check_benchmark() -> None:
    for depth in (1, 16):
        table = run("valkey-benchmark", "-p", PORTS[0], "-n", 4000, "-P", depth, "--csv")
        expect("FCALL" in table, True, table)
    counted = run("redis-cli", "-p", PORTS[1], "GET", "counter:__rand_int__")
    expect(int(counted) >= 8000, True, f"the counter is at {counted}")


def check_redis_py(protocol: int) -> None:
    clients = [redis.Redis(port=port, protocol=protocol, client_name="check") for port in PORTS]
    clients[0].flushall()
    transaction = clients[0].pipeline()
    transaction.set("n", 0)
    transaction.set("brief", 1, px=50)
    expect(transaction.execute(), [True, True])

    def increment(pipe: redis.client.Pipeline) -> None:
        value = int(pipe.get("n") or 0)
        pipe.multi()
        pipe.set("n", value + 1)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda client: client.transaction(increment, "n"), clients * 50))
    expect(clients[1].get("n"), b"150", "optimistic increments from three members")
    wait_until("a key expires", lambda: not clients[2].exists("brief"))
    expect(list(clients[2].scan_iter()), [b"n"])
    expect(clients[2].ping(), True)


def check_lock() -> None:
    clients = [redis.Redis(port=port) for port in PORTS]

    def increment(client: redis.Redis) -> None:
        with client.lock("lock", timeout=60, sleep=0.001) as lock:
            lock.extend(60)
            client.set("guarded", int(client.get("guarded") or 0) + 1)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(increment, clients * 50))
    expect(clients[0].get("guarded"), b"150", "increments under a lock from three members")


def main() -> None:
    with serving([sys.argv[1], "dev", "--port", str(PORTS[0])], b"Ctrl-C"):
        check_redis_cli()
        check_benchmark()
        for protocol in (2, 3):
            check_redis_py(protocol)
        check_lock()
        run("go", "run", "-C", CLIENTS / "go", ".", *PORTS)
        run("node", CLIENTS / "ioredis.mjs", *PORTS)
    print("redis-cli, valkey-benchmark, redis-py, go-redis and ioredis work")


if __name__ == "__main__":
    main()
