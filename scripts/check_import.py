"""Import a Valkey that holds every type, and compare the two.

Usage: check_import.py PATH/TO/hedgerow

Needs valkey-server on the PATH.
"""

import subprocess
import sys

import redis

from differential.replies import Connection, Reply, comparable
from harness import PORTS, Cluster, expect, run, serving_peer

SOURCE_PORT = 9382
LARGE = 5000
FILLING = """
    SET text hello PXAT 99999999999999; HSET hash a 1 b 2; SADD set a b; RPUSH list a b a
    ZADD sorted 0.1 a inf b -3 c; PEXPIREAT sorted 88888888888888; PFADD sketch a
    XADD stream 1-1 a 1; XADD stream 2-1 b 2 c 3; XADD stream 3-1 d 4; XADD stream 4-1 e 5
    XGROUP CREATE stream group 0; XREADGROUP GROUP group reader COUNT 2 STREAMS stream >
    XGROUP CREATECONSUMER stream group idler; XDEL stream 4-1; XGROUP CREATE empty group $ MKSTREAM
"""
READS = {
    b"+string\r\n": "GET {}",
    b"+hash\r\n": "HGETALL {}",
    b"+set\r\n": "SMEMBERS {}",
    b"+list\r\n": "LRANGE {} 0 -1",
    b"+zset\r\n": "ZRANGE {} 0 -1 WITHSCORES",
    b"+stream\r\n": "XINFO STREAM {} FULL COUNT 0",
}


def fill(source: redis.Redis) -> None:
    pipeline = source.pipeline(transaction=False)
    for command in FILLING.strip().replace("\n", ";").split(";"):
        pipeline.execute_command(*command.split())  # type: ignore[no-untyped-call]
    for number in range(LARGE):
        pipeline.set(f"key{number % 1500}", number)
        pipeline.hset("large-hash", str(number), "x")
        pipeline.sadd("large-set", number)
        pipeline.rpush("large-list", number)
        pipeline.zadd("large-sorted", {str(number): number / 7})
        pipeline.xadd("large-stream", {"n": number})
    pipeline.execute()


def contents(port: int, db: int) -> dict[str, list[Reply]]:
    connection = Connection(port)

    def ask(line: str) -> Reply:
        connection.send(line.split())
        reply = connection.receive()
        return reply if line.startswith("PEXPIRETIME") else comparable(line.split(), reply)

    def describe(key: str) -> list[Reply]:
        kind = ask(f"TYPE {key}")
        assert isinstance(kind, bytes)
        return [ask(READS[kind].format(key)), ask(f"PEXPIRETIME {key}")]

    ask(f"SELECT {db}")
    keys = redis.Redis(port=port, db=db, decode_responses=True).scan_iter(count=1000)
    return {key: describe(key) for key in keys}


def main() -> None:
    command = [sys.argv[1], "import", f"redis://127.0.0.1:{SOURCE_PORT}"]
    command += ["--into", f"redis://127.0.0.1:{PORTS[0]}"]
    with Cluster(sys.argv[1]), serving_peer("valkey-server", SOURCE_PORT):
        source, target = redis.Redis(port=SOURCE_PORT), redis.Redis(port=PORTS[1])
        for db in (0, 5):
            fill(redis.Redis(port=SOURCE_PORT, db=db))
        source.function_load(
            "#!lua name=one\nredis.register_function('one', function() return 1 end)"
        )
        run(*command)
        for db in (0, 5):
            ours, theirs = contents(PORTS[1], db), contents(SOURCE_PORT, db)
            expect(ours.keys(), theirs.keys())
            for key, value in theirs.items():
                expect(ours[key], value, key)
        expect(target.fcall("one", 0), 1)

        again = subprocess.run(command, capture_output=True, text=True)
        expect((again.returncode, "--replace" in again.stderr), (1, True), again.stderr)
        source.rpush("oversized", "x", "y" * (17 << 20))
        partly = subprocess.run([*command, "--replace"], capture_output=True, text=True)
        report = partly.stdout + partly.stderr
        expect((partly.returncode, '"oversized"' in report), (1, True), report)
        expect((target.exists("oversized"), target.llen("large-list")), (0, LARGE))
    print("an import copies every type, and reports what it cannot")


if __name__ == "__main__":
    main()
