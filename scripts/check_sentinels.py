"""Check that clients which use Sentinel go on through the death of their member.

Usage: check_sentinels.py PATH/TO/hedgerow

Needs java and node on the PATH, and the clients that check-clients installs. Each client writes
every line of its input under the key `round`, does its other work, and then prints that line.
"""

import select
import subprocess
import sys
import tempfile
from pathlib import Path

import redis

from harness import PATIENCE_SECONDS, PORTS, SENTINEL_PORTS, Cluster, expect, run

CLIENTS = Path(__file__).parent / "clients"
JAVA_BUILD = Path(__file__).parents[1] / "target" / "java"
DEATHS = 2

# Lettuce runs as the second of these.
USERS = """
user default on nopass ~* &* +@all
user app on >secret ~round* +@all
"""


def java(name: str) -> list[str]:
    path = f"{JAVA_BUILD / 'classes'}:{(JAVA_BUILD / 'classpath').read_text()}"
    return ["java", "-XX:TieredStopAtLevel=1", "-cp", path, f"checks.{name}"]


def sets_through(port: int) -> int:
    counts = redis.Redis(port=port).info("commandstats")
    return int(counts.get("cmdstat_set", {"calls": 0})["calls"])


def check(hedgerow: str, name: str, command: list[str], ports: list[int]) -> None:
    with Cluster(hedgerow, has_sentinel_ports=True) as cluster, tempfile.TemporaryFile() as log:
        users = Path(cluster.dir, "users.acl")
        users.write_text(USERS)
        run(hedgerow, "user", "load", cluster.dir, users)
        client = subprocess.Popen(
            [*command, *map(str, ports)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
        )
        cluster.enter_context(client)
        cluster.callback(client.kill)

        def do_round(token: bytes) -> None:
            assert client.stdin and client.stdout
            client.stdin.write(token + b"\n")
            client.stdin.flush()
            has_answered = select.select([client.stdout], [], [], PATIENCE_SECONDS)[0]
            answer = client.stdout.readline().strip() if has_answered else b""
            log.seek(0)
            expect(answer, token, f"{name}: {log.read().decode()[-4000:]}")

        for death in range(DEATHS):
            before = [*map(sets_through, PORTS)]
            do_round(b"before %d" % death)
            member = next(at for at, port in enumerate(PORTS) if sets_through(port) > before[at])
            cluster.kill(member)
            do_round(b"after %d" % death)
            expect(redis.Redis(port=PORTS[member - 1]).get("round"), b"after %d" % death, name)
            cluster.start(member)
    print(f"{name} goes on through {DEATHS} deaths of its member")


def main() -> None:
    check(sys.argv[1], "Redisson", java("RedissonCheck"), PORTS)
    check(sys.argv[1], "Lettuce", java("LettuceCheck"), SENTINEL_PORTS)
    check(sys.argv[1], "Spring Session", java("SpringCheck"), PORTS)
    check(sys.argv[1], "node-redis", ["node", str(CLIENTS / "node_redis.mjs")], PORTS)


if __name__ == "__main__":
    main()
