"""Compare the metrics that Prometheus's Redis exporter finds in Hedgerow and in Valkey.

Usage: check_exporter.py PATH/TO/hedgerow

Needs valkey-server and redis_exporter on the PATH.
"""

import re
import sys
import urllib.request

import redis

from harness import PATIENCE_SECONDS, PORTS, Cluster, expect, serving, serving_peer, wait_until

VALKEY_PORT, EXPORTER_PORT = 9382, 9383
LIBRARY = "#!lua name=one\nredis.register_function('one', function() return 1 end)"

# The first four kinds measure Valkey's own allocator, event loop, expiry and buffers.
LEFT_OUT = re.compile(
    r"""allocator_ | mem_fragmentation | memory_used_(overhead|startup|lua|vm) | scripting_engine
    | eventloop | _hz | main_thread | io_threads | total_(reads|writes)_processed | timeout_table
    | stale_percentage | expire_cycle | time_cap | lazyfreed | eviction_exceeded
    | buffer_limit | reply_buffer | repl_backlog_size
    | tls_(ca|client|server|certificate) | _scripts(_total)?$ | sanitizations | on_nokey""",
    re.VERBOSE,
)


def scrape(port: int) -> dict[str, float]:
    url = f"http://127.0.0.1:{EXPORTER_PORT}/scrape?target=127.0.0.1:{port}"
    try:
        with urllib.request.urlopen(url, timeout=PATIENCE_SECONDS) as page:
            lines = page.read().decode().splitlines()
    except OSError:
        return {}
    samples = (line for line in lines if line.startswith("redis_"))
    return {re.split("[{ ]", line)[0]: float(line.split()[-1]) for line in samples}


def main() -> None:
    exporter = [
        "redis_exporter",
        f"--web.listen-address=127.0.0.1:{EXPORTER_PORT}",
        "--redis.addr=",
    ]
    with (
        Cluster(sys.argv[1]),
        serving_peer("valkey-server", VALKEY_PORT),
        serving(exporter, b"Providing metrics"),
    ):
        for port in (PORTS[0], VALKEY_PORT):
            client = redis.Redis(port=port)
            client.set("brief", "v", ex=1000)
            client.mget("brief", "absent", "absent too")
            client.function_load(LIBRARY)
        wait_until("the exporter answers", lambda: scrape(VALKEY_PORT))
        ours, theirs = scrape(PORTS[0]), scrape(VALKEY_PORT)
    missing = sorted(name for name in theirs.keys() - ours.keys() if not LEFT_OUT.search(name))
    expect(missing, [], "metrics that only Valkey has")
    for name in ("up", "db_keys_expiring", "keyspace_misses_total", "number_of_functions"):
        expect(ours[f"redis_{name}"], theirs[f"redis_{name}"], name)
    print(f"The exporter finds {len(ours.keys() & theirs.keys())} of its {len(theirs)} metrics")


if __name__ == "__main__":
    main()
