"""Imports from Valkey and Redis."""

import contextlib
import difflib
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from pprint import pformat

import redis

from differential.catalogue import as_list
from differential.replies import Connection, Reply, bulk, comparable
from harness import PORTS, Cluster, expect, run, serving, serving_peer, wait_until
from importing.common import SOURCE_PORT, Importer, interrupting, relaying

SOURCE = f"redis://127.0.0.1:{SOURCE_PORT}"
LARGE = 5000
LIBRARY = "#!lua name={0}\nredis.register_function('{0}', function() return {1} end)"
FILLING = """
    SET text hello PXAT 99999999999999; HSET hash a 1 b 2; SADD set a b; RPUSH list a b a
    ZADD sorted 0.1 a inf b -3 c; PEXPIREAT sorted 88888888888888; SET lookalike HYLL-is-just-a-word
    XADD stream 1-1 a 1; XADD stream 2-1 b 2 c 3; XADD stream 3-1 d 4; XADD stream 4-1 e 5
    XGROUP CREATE stream group 0; XREADGROUP GROUP group reader COUNT 2 STREAMS stream >
    XGROUP CREATECONSUMER stream group idler; XDEL stream 4-1; XGROUP CREATE empty group $ MKSTREAM
"""
# Each of these streams has five pending entries, and then loses some of them.
LOSSES = {
    "holed": "XDEL holed 1-1 3-1 5-1",
    "trimmed": "XTRIM trimmed MAXLEN 2",
    "drained": "XTRIM drained MAXLEN 0",
}
READS = {
    b"+string\r\n": "GET {}",
    b"+hash\r\n": "HGETALL {}",
    b"+set\r\n": "SMEMBERS {}",
    b"+list\r\n": "LRANGE {} 0 -1",
    b"+zset\r\n": "ZRANGE {} 0 -1 WITHSCORES",
    b"+stream\r\n": "XINFO STREAM {} FULL COUNT 0",
}


def do(server: redis.Redis, commands: str) -> None:
    """Runs commands that are separated by semicolons or lines."""
    pipeline = server.pipeline(transaction=False)
    for command in commands.strip().replace("\n", ";").split(";"):
        pipeline.execute_command(*command.split())  # type: ignore[no-untyped-call]
    pipeline.execute()


def names(port: int, db: int = 0) -> set[str]:
    return set(redis.Redis(port=port, db=db, decode_responses=True).scan_iter(count=1000))


def contents(port: int, db: int, is_replica: bool) -> dict[str, list[Reply]]:
    connection = Connection(port)

    def ask(line: str) -> Reply:
        connection.send(line.split(" "))
        reply = connection.receive()
        return reply if line.startswith("PEXPIRETIME") else comparable(line.split(), reply)

    def replicated_part(stream: str) -> Iterator[Reply]:
        """A primary does not tell its replicas all that reading does to a consumer group."""
        yield ask(f"XRANGE {stream} - +")
        for group in as_list(ask(f"XINFO GROUPS {stream}"))[1:]:
            name, position = as_list(group)[2], as_list(group)[8]
            pending = as_list(ask(f"XPENDING {stream} {bulk(name)} - + 1000000"))[1:]
            yield [name, position, *(as_list(entry)[:3] for entry in pending)]

    def describe(key: str) -> list[Reply]:
        kind = ask(f"TYPE {key}")
        assert isinstance(kind, bytes)
        if is_replica and kind == b"+stream\r\n":
            return [*replicated_part(key), ask(f"PEXPIRETIME {key}")]
        value = ask(READS[kind].format(key))
        if isinstance(value, bytes):
            # The count that a HyperLogLog has cached depends on who has read it.
            value = re.sub(rb"(?s)(?<=\r\nHYLL....).{8}", b"", value)
        return [value, ask(f"PEXPIRETIME {key}")]

    ask(f"SELECT {db}")
    return {key: describe(key) for key in names(port, db)}


def expect_same(*databases: int, is_replica: bool = False) -> None:
    for db in databases:
        ours, theirs = (contents(port, db, is_replica) for port in (PORTS[1], SOURCE_PORT))
        expect(ours.keys(), theirs.keys())
        for key, value in theirs.items():
            if ours[key] != value:
                lines = difflib.unified_diff(
                    pformat(value).split("\n"), pformat(ours[key]).split("\n")
                )
                raise SystemExit("\n".join([f"{key} in database {db}", *islice(lines, 40)]))


def fill(source: redis.Redis, size: int) -> None:
    do(source, FILLING)
    for key, loss in LOSSES.items():
        do(source, ";".join(f"XADD {key} {number}-1 n {number}" for number in range(1, 6)))
        do(source, f"XGROUP CREATE {key} g 0; XREADGROUP GROUP g reader STREAMS {key} >; {loss}")
    pipeline = source.pipeline(transaction=False)
    for number in range(size):
        pipeline.set(f"key{number % 1500}", number)
        pipeline.hset("large-hash", str(number), "x")
        pipeline.sadd("large-set", number)
        pipeline.rpush("large-list", number)
        pipeline.zadd("large-sorted", {str(number): number / 7})
        pipeline.xadd("large-stream", {"n": number}, id=f"{number + 1}-0")
    pipeline.execute()
    do(source, "XGROUP CREATE large-stream g 0; XREADGROUP GROUP g reader STREAMS large-stream >")
    do(source, "XDEL large-stream 255-0 256-0 257-0 258-0 259-0")


@contextlib.contextmanager
def valkey(*options: str, port: int = SOURCE_PORT, preload: str = "") -> Iterator[redis.Redis]:
    command = ["env", f"LD_PRELOAD={preload}", "valkey-server", "--bind", "127.0.0.1"]
    with serving([*command, "--port", str(port), "--save", "", *options], b"Ready to accept"):
        yield redis.Redis(port=port)


@contextlib.contextmanager
def compiled(name: str, *options: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/library.so"
        run("cc", "-shared", "-fPIC", *options, Path(__file__).parent / name, "-o", library)
        yield library


def check_every_type(importer: Importer, target: redis.Redis) -> None:
    with valkey() as source:
        fill(source, LARGE)
        fill(redis.Redis(port=SOURCE_PORT, db=5), 300)
        source.function_load(LIBRARY.format("one", 1))
        importer.run(SOURCE)
        expect_same(0, 5)
        expect(target.fcall("one", 0), 1)
        importer.fail(SOURCE, cause="--replace")


def check_redis_7(importer: Importer, _: redis.Redis) -> None:
    with serving_peer("redis-server", SOURCE_PORT):
        fill(redis.Redis(port=SOURCE_PORT), 300)
        importer.run(SOURCE)
        expect_same(0)


def check_what_cannot_be_copied(importer: Importer, target: redis.Redis) -> None:
    with (
        compiled("module.c") as module,
        valkey("--loadmodule", module, "--databases", "20") as source,
    ):
        do(source, "HSET tokens code 1 kind mail; HEXPIRE tokens 900 FIELDS 1 code; PFADD sketch a")
        do(source, "THING.MAKE thing; SET plain 1")
        source.hset("wide", mapping={str(number): "x" * 100 for number in range(1000)})
        do(source, "HEXPIRE wide 900 FIELDS 2 7 777")
        source.rpush("oversized", "x", "y" * (17 << 20))
        redis.Redis(port=SOURCE_PORT, db=17).set("far", 1)
        do(target, "MSET thing old oversized old")
        keys = ("no type thingtype", '"oversized"')
        importer.run(SOURCE, "--replace", missing=(*keys, "database 17", 'index "products"'))
        expect(names(PORTS[1]), {"tokens", "wide", "sketch", "plain"})
        expect((target.hlen("tokens"), target.hlen("wide"), target.pfcount("sketch")), (2, 1000, 1))
        for key, expiring, lasting in (("tokens", "code", "kind"), ("wide", "777", "778")):
            left = target.execute_command("HTTL", key, "FIELDS", 2, expiring, lasting)  # type: ignore[no-untyped-call]
            expect((0 < left[0] <= 900, left[1]), (True, -1), key)


def check_replace(importer: Importer, target: redis.Redis) -> None:
    with valkey("--databases", "8") as source:
        do(source, ";".join(f"SET key{number} old" for number in range(1000)))
        do(source, "HSET hash a 1 b 2; SET lasting 1 EX 900")
        do(redis.Redis(port=SOURCE_PORT, db=3), "SET emptied 1")
        for name in ("kept", "dropped"):
            source.function_load(LIBRARY.format(name, 1))
        target.function_load(LIBRARY.format("kept", 0))
        importer.fail(SOURCE, cause='another library named "kept"')
        expect(target.dbsize(), 0)
        target.function_flush()
        do(redis.Redis(port=PORTS[1], db=12), "SET foreign 1")
        importer.run(SOURCE)
        expect(names(PORTS[1], 12), {"foreign"})

        source.delete(*(f"key{number}" for number in range(0, 1000, 2)))
        do(source, "HDEL hash a; PERSIST lasting; FUNCTION DELETE dropped")
        redis.Redis(port=SOURCE_PORT, db=3).flushdb()
        importer.fail(f"{SOURCE}/9", "--replace", cause="out of range")
        importer.run(f"{SOURCE}/0", "--replace")
        expect_same(0)
        expect((names(PORTS[1], 3), target.fcall("dropped", 0)), ({"emptied"}, 1))
        importer.run(SOURCE, "--replace")
        expect_same(0, 3)
        expect((names(PORTS[1], 12), len(target.function_list())), (set(), 1))

        # A function moves to a library that is loaded before its old one.
        source.function_load(LIBRARY.format("kept", 2).replace("'kept'", "'new'"), replace=True)
        source.function_load(LIBRARY.format("kept", 3).replace("name=kept", "name=first"))
        importer.run(SOURCE, "--replace")
        expect((target.fcall("new", 0), target.fcall("kept", 0)), (2, 3))


def check_interruptions(importer: Importer, target: redis.Redis) -> None:
    def cut() -> None:
        raise ConnectionError

    with valkey() as source:
        source.rpush("list", *range(1000))
        do(source, "EXPIRE list 900; SET doomed 1")
        with interrupting(lambda request: b"\r\n512\r\n" in request, cut) as port:
            importer.fail(f"redis://127.0.0.1:{port}", cause="stopped part way")
        expect(names(PORTS[1]), {"doomed"}, "without half a list")

        # The key goes after the import has first seen that the source has it.
        has_seen = False

        def is_scan(request: bytes) -> bool:
            nonlocal has_seen
            has_seen |= b"doomed" in request
            return has_seen and b"SCAN" in request

        with interrupting(is_scan, partial(source.delete, "doomed")) as port:
            importer.run(f"redis://127.0.0.1:{port}", "--replace", missing=("stop its writers",))
        expect_same(0)


def check_wrong_counts(importer: Importer, target: redis.Redis) -> None:
    """INFO shows no keys at all, or none in the databases that were filled last."""

    def hide(prefix: bytes, reply: bytes) -> bytes:
        return reply.replace(b"\r\n" + prefix, b"\r\n" + prefix.upper())

    with valkey("--databases", "20") as source:
        for db in (0, 1, 18):
            do(redis.Redis(port=SOURCE_PORT, db=db), f"SET key {db}")
        for hidden in (b"db", b"db1"):
            with relaying(edit_reply=partial(hide, hidden)) as port:
                url = f"redis://127.0.0.1:{port}"
                expect("db1" in redis.Redis(port=port).info(), False, "the count is shown")
                target.flushall()
                importer.run(url, missing=("database 18",))
                expect_same(0, 1)
                importer.fail(url, cause="has keys")
                importer.run(url, "--replace", missing=("database 18",))
                importer.run(f"{url}/1", "--replace")
                expect_same(0, 1)

        # A database that the login may not select is not known to be empty.
        do(source, "ACL SETUSER default -select")
        unread = tuple(f"any keys of database {db}:" for db in range(1, 19))
        importer.run(SOURCE, "--replace", missing=(*unread, 'user "default"'))
        expect(names(PORTS[1], 1), {"key"})

    def accept_any(reply: bytes) -> bytes:
        return reply.replace(b"-ERR DB index is out of range", b"+OK")

    with valkey(), relaying(edit_reply=accept_any) as port:
        importer.fail(f"redis://127.0.0.1:{port}", "--replace", cause="accepts any number")


def check_wrong_clocks(importer: Importer, target: redis.Redis) -> None:
    for skew in (-86_400, 86_400):
        with compiled("wrong_clock.c", f"-DSKEW={skew}") as clock, valkey(preload=clock) as source:
            expect(abs(source.time()[0] - time.time() - skew) < 60, True, "the source's clock")
            do(source, "SET lock 1 EX 900; RPUSH list a; EXPIRE list 900")
            importer.run(SOURCE, "--replace")
            for key in ("lock", "list"):
                most, ours, least = source.pttl(key), target.pttl(key), source.pttl(key)
                expect(least - 100 <= ours <= most + 10_000, True, f"{key}: {ours} ms, not {most}")


def check_sources_without_the_data(importer: Importer, target: redis.Redis) -> None:
    do(target, "SET precious 1")
    target.function_load(LIBRARY.format("precious", 1))
    with tempfile.NamedTemporaryFile() as settings:
        options = ["--sentinel", "--bind", "127.0.0.1", "--port", str(SOURCE_PORT)]
        with serving(["valkey-server", settings.name, *options], b"Sentinel ID"):
            importer.fail(SOURCE, "--replace", cause="is a sentinel")
    importer.fail(importer.into, "--replace", cause="is Hedgerow")
    # Nothing listens on its primary's port.
    with valkey("--replicaof", "127.0.0.1", str(SOURCE_PORT + 1)):
        importer.run(SOURCE, missing=("is its replica",))
        importer.fail(SOURCE, "--replace", cause="promote the replica")
    expect((names(PORTS[1]), target.fcall("precious", 0)), ({"precious"}, 1))


def check_cluster(importer: Importer, target: redis.Redis) -> None:
    ports = [SOURCE_PORT, SOURCE_PORT + 1]
    urls = [f"redis://127.0.0.1:{port}" for port in ports]
    others = [(f"the slots of 127.0.0.1:{port}",) for port in reversed(ports)]
    options = ["--cluster-enabled", "yes", "--cluster-databases", "2"]
    with valkey(*options, port=ports[0]) as first, valkey(*options, port=ports[1]) as second:
        do(first, "CLUSTER SET-CONFIG-EPOCH 1; CLUSTER ADDSLOTSRANGE 0 4000 9000 9000 9002 12000")
        do(second, "CLUSTER SET-CONFIG-EPOCH 2; CLUSTER ADDSLOTSRANGE 4001 8999 9001 9001")
        do(second, f"CLUSTER ADDSLOTSRANGE 12001 16383; CLUSTER MEET 127.0.0.1 {ports[0]}")
        states = [partial(run, "valkey-cli", "-p", port, "CLUSTER", "INFO") for port in ports]
        wait_until("the Cluster is up", lambda: all("cluster_state:ok" in it() for it in states))
        forms = ["key#", "{tag#}a", "a{}{#}", "a{{#}}", "a{#"]
        keys = {form.replace("#", str(number)) for form in forms for number in range(100)}
        for primary in (first, second):
            pipeline = primary.pipeline(transaction=False)
            for key in keys:
                pipeline.set(key, 1)
            pipeline.execute(raise_on_error=False)
        for url, missing in zip(urls, others, strict=True):
            importer.run(url, missing=missing)
        expect(names(PORTS[1]), keys)
        importer.fail(urls[0], cause="in this primary's slots")

        # Both primaries lose keys, and the copy has some in a database that neither uses.
        kept, second_had = {key for key in names(ports[0]) if "7" in key}, names(ports[1])
        do(first, ";".join(f"DEL {key}" for key in names(ports[0]) - kept))
        second.flushall()
        redis.Redis(port=PORTS[1], db=1).mset(dict.fromkeys(keys, 1))
        importer.run(urls[0], "--replace", missing=others[0])
        expect((names(PORTS[1]), names(PORTS[1], 1)), (kept | second_had, second_had))
        importer.run(urls[1], "--replace", missing=others[1])
        expect((names(PORTS[1]), names(PORTS[1], 1)), (kept, set()))

        receiver = run("valkey-cli", "-p", ports[1], "CLUSTER", "MYID")
        do(first, f"CLUSTER SETSLOT 5 MIGRATING {receiver}")
        importer.fail(urls[0], "--replace", cause="finish the resharding")


def check_users(importer: Importer, cluster: Cluster) -> None:
    with valkey() as source:
        do(source, "MSET app:a 1 secret 2; ACL SETUSER app on >pw ~app:* +@read +@connection +info")
        rights = "~* +@read +@connection +info +time +acl|list +function|list"
        do(source, f"ACL SETUSER mover on >pw {rights}; ACL SETUSER retired off")
        as_app, as_mover = (SOURCE.replace("//", f"//{user}:pw@") for user in ("app", "mover"))
        output = importer.run(as_mover, missing=('user "app"', 'user "mover"'))
        expect("#" in output, False, "a password's hash")

        # A login that may not read a key costs the copy nothing.
        unread = ('"secret"', "whether 1 keys", "any users", "any functions")
        importer.run(as_app, "--replace", missing=unread)
        expect_same(0)

        do(source, "CONFIG SET requirepass pw")
        for user in ("app", "mover"):
            command = [importer.hedgerow, "user", "add", cluster.dir, user]
            subprocess.run(command, input=b"pw\n", check=True, capture_output=True)
        importer = Importer(importer.hedgerow, importer.into.replace("//", "//mover:pw@"))
        importer.run(as_mover, "--replace", missing=('user "default"',))
        do(source, "ACL SETUSER default off")
        importer.run(as_mover, "--replace")


def check(cluster: Cluster) -> None:
    importer = Importer(cluster.hedgerow, f"redis://127.0.0.1:{PORTS[0]}")
    target = redis.Redis(port=PORTS[1])
    for part in (
        check_every_type,
        check_redis_7,
        check_what_cannot_be_copied,
        check_replace,
        check_interruptions,
        check_wrong_counts,
        check_wrong_clocks,
        check_sources_without_the_data,
        check_cluster,
    ):
        part(importer, target)
        do(target, "FLUSHALL; FUNCTION FLUSH")
    check_users(importer, cluster)
