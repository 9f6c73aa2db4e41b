"""Import the files of real servers, and load exports into real servers.

Usage: check_files.py PATH/TO/hedgerow

Needs what `check_import.py` does, etcd 3.7 and etcdutl on the PATH, Redis 6.2 at $OLD_REDIS and
Redis 8.8 at $NEW_REDIS.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import redis

from differential.etcd import Server, text
from harness import ETCD_PORTS, PORTS, Cluster, expect, run, succeeds, wait_until
from importing import from_etcd
from importing.common import SOURCE_PORT, Importer, Writer
from importing.from_redis import LIBRARY, SOURCE, compiled, do, expect_same, fill, names
from importing.servers import GENERATIONS, Etcd, Redis, etcd_writes, redis_writes

FIELDS = "HSET few a 1 b 2; HPEXPIREAT few 44444444444444 FIELDS 1 a"
FIELDS += "; HPEXPIREAT large-hash 66666666666666 FIELDS 2 1 2"
FIELDS += "; HPEXPIREAT large-hash 55555555555555 FIELDS 1 3"
FIELD_DATES = [("few", 2, "a", "b"), ("large-hash", 4, 1, 2, 3, 4)]


def fill_with_every_encoding(source: redis.Redis, name: str) -> None:
    fill(source, 700)
    do(source, "SADD numbers 1 70000 5000000000; PFADD sparse a b; SET number -129")
    source.pfadd("dense", *range(5000))
    source.set("compressed", "ab" * 50_000)
    source.set("binary", bytes(range(256)) * 20_000)
    source.rpush("long-elements", "x" * 20_000, "y")
    do(redis.Redis(port=SOURCE_PORT, db=15), "SET last 1")
    if name != "Redis 6.2":
        source.function_load(LIBRARY.format("mine", 1))
    if name in ("Redis 8.8", "Valkey 9.1"):
        do(source, FIELDS)


def field_dates(server: redis.Redis) -> list[object]:
    return [server.execute_command("HPEXPIRETIME", key, "FIELDS", *it) for key, *it in FIELD_DATES]  # type: ignore[no-untyped-call]


def compare(importer: Importer, name: str, source: redis.Redis, target: redis.Redis) -> None:
    """Only some servers' replies are the same as Hedgerow's."""
    importer.verify(SOURCE)
    expect(target.dbsize(), source.dbsize(), name)
    if name in ("Redis 7.2", "Valkey 9.1"):
        expect_same(*range(16))
    if name in ("Redis 8.8", "Valkey 9.1"):
        expect(field_dates(target), field_dates(source))


def check_generations(importer: Importer, _: Cluster, target: redis.Redis) -> None:
    for seed, (name, program) in enumerate(GENERATIONS.items()):
        preamble = "no" if name == "Redis 7.2" else "yes"
        options = ["--appendonly", "yes", "--aof-use-rdb-preamble", preamble]
        with Redis(*options, program=program) as source:
            fill_with_every_encoding(source.client, name)
            source.client.save()
            dump = f"{source.dir}/dump.rdb"
            importer.run(dump, "--replace")
            compare(importer, name, source.client, target)
            importer.verify(dump)
            importer.fail(dump, cause="give --replace")
            do(target, "SADD numbers 2; SET extra 1")
            importer.verify(dump, '"numbers"', '"extra"')

            if name == "Redis 7.2":
                # Its commands for a stream leave out the pending entries that have been deleted.
                source.client.delete("holed", "trimmed", "drained", "large-stream")
            source.client.bgrewriteaof()
            wait_until(
                "it is rewritten", lambda: source.client.info()["aof_rewrite_in_progress"] == 0
            )  # noqa: B023
            with Writer(redis_writes(seed)) as writer:
                writer.wait_for(60)
            wait_until("they have expired", lambda: "brief" not in str(names(SOURCE_PORT)))
            # What the server makes of its own file is what counts.
            source.process.terminate()
            source.process.wait()
            source.start()
            single = f"{source.dir}/appendonly.aof"
            importer.run(single if name == "Redis 6.2" else source.dir, "--replace")
            compare(importer, name, source.client, target)


def check_bad_files(importer: Importer, cluster: Cluster, target: redis.Redis) -> None:
    with (
        compiled("module.c") as module,
        Redis("--loadmodule", module, "--databases", "20") as source,
    ):
        fill(source.client, 100)
        do(source.client, "THING.MAKE thing")
        source.client.rpush("huge", b"x" * (17 << 20))
        redis.Redis(port=SOURCE_PORT, db=17).set("far", 1)
        source.client.save()
        whole, bad = Path(source.dir, "dump.rdb").read_bytes(), Path(source.dir, "bad")
        at = whole.index(b"hello")
        do(target, "SET mine 1")
        for data, cause in [
            (whole[:at], f"at byte {at}, it is cut short"),
            (whole[:-1], "it is cut short"),
            (whole.replace(b"hello", b"jello"), f"at byte {len(whole) - 8}, its checksum"),
            (b"VALKEY081" + whole[9:], "version 81"),
            (b"REDIS0015" + whole[9:], "version 15"),
            (
                whole + b"*1\r\n$5\r\nMULTI\r\n",
                f"at byte {len(whole)}, it is cut short amid a transaction",
            ),
            (b"*1\r\n$4\r\nPING\r\n*2\r\n$3\r\nDE", "at byte 14, it is cut short"),
            (b"*1\r\n$7\r\nDISCARD\r\n", "writes no data"),
            (b"", "is no RDB file"),
        ]:
            bad.write_bytes(data)
            importer.fail(str(bad), "--replace", cause=cause)
            expect(names(PORTS[1]), {"mine"})
        importer.run(
            f"{source.dir}/dump.rdb",
            "--replace",
            missing=(
                '"thing" in database 0: Hedgerow has no type thingtype',
                '"huge"',
                "database 17",
            ),
        )
        expect(names(PORTS[1]), names(SOURCE_PORT) - {"thing", "huge"})
    with Redis(program=GENERATIONS["Redis 8.8"]) as source:
        do(
            source.client,
            "ARSET array 5 hello; ARSET array 9 1.5; ARINSERT array 7; VADD vectors VALUES 2 1 2 a",
        )
        do(source.client, "XADD s 1-1 a b; XGROUP CREATE s g 0; XREADGROUP GROUP g c STREAMS s >")
        do(source.client, "XNACK s g FAIL IDS 1 1-1; XADD once IDMP producer id * a b; SAVE")
        importer.run(
            f"{source.dir}/dump.rdb", "--replace", missing=('"array"', '"vectors"', "IDMP")
        )
        expect(
            (names(PORTS[1]), target.xautoclaim("s", "g", "new", 0, justid=True)),
            ({"s", "once"}, [b"1-1"]),
        )


def check_exports(importer: Importer, cluster: Cluster, target: redis.Redis) -> None:
    dump = f"{cluster.dir}/dump.rdb"
    export = [cluster.hedgerow, "export", cluster.dir, "--redis", dump]

    def load_into(*servers: str) -> None:
        for name in servers:
            with Redis("--dir", cluster.dir, program=GENERATIONS[name]) as server:
                importer.verify(SOURCE)
                expect(server.client.dbsize(), target.dbsize())
                if name == "Valkey 9.1":
                    expect_same(0, 15)
                if target.exists("few"):
                    expect(field_dates(server.client), field_dates(target))

    with Redis() as source:
        fill_with_every_encoding(source.client, "Redis 7.2")
        source.client.save()
        importer.run(f"{source.dir}/dump.rdb", "--replace")
    run(*export)
    load_into("Redis 7.2", "Redis 8.8", "Valkey 9.1")
    for program in ("valkey-cli", Path(GENERATIONS["Redis 6.2"]).with_name("redis-cli")):
        os.remove(dump)
        run(program, "-p", PORTS[1], "--rdb", dump)
        load_into("Valkey 9.1")

    do(target, FIELDS)
    refusal = subprocess.run(export, capture_output=True, text=True)
    expect((refusal.returncode, "--for" in refusal.stderr), (1, True), refusal.stderr)
    run(*export, "--for", "redis")
    load_into("Redis 8.8")
    run(*export, "--for", "valkey")
    load_into("Valkey 9.1")
    run("valkey-cli", "-p", PORTS[1], "--functions-rdb", dump)
    with Redis("--dir", cluster.dir) as server:
        expect((server.client.dbsize(), server.client.fcall("mine", 0)), (0, 1))


def etcdctl(port: int, words: str) -> str:
    return run("etcdctl", f"--endpoints=127.0.0.1:{port}", *words.split())


def check_etcd(importer: Importer, cluster: Cluster) -> None:
    snapshot, copy = f"{cluster.dir}/snapshot.db", Server(ETCD_PORTS[1])
    for seed, program in enumerate([os.environ["OLD_ETCD"], "etcd"]):
        with Etcd("--backend-batch-interval=1h", program=program) as source:
            with Writer(etcd_writes(seed)) as writer:
                writer.wait_for(60)
            original = Server(SOURCE_PORT)
            # They make a tree of three levels, and one's number ends as a deletion's key does.
            from_etcd.put(original, [f"wide{number}" for number in range(640)], value="v" * 3000)
            from_etcd.put(original, ["long"], value="v" * 1_000_000)
            state = from_etcd.state(original)
            etcdctl(SOURCE_PORT, f"snapshot save {snapshot}")
            importer.run(snapshot, "--replace")
            expect(from_etcd.state(copy), state)
            importer.verify(snapshot)
            importer.fail(f"{source.dir}/data", "--replace", cause="etcd is running")
            from_etcd.put(original, ["late"])
            state = from_etcd.state(original)
            source.kill()
            for path in ("data", "data/member/snap/db"):
                importer.run(f"{source.dir}/{path}", "--replace", missing=("only in etcd's log",))
            source.start()
            if program == "etcd":
                source.wait_for("updated storage version")
            source.process.terminate()
            source.process.wait()
            importer.run(f"{source.dir}/data", "--replace")
            newest = Path(source.dir, "data/member/snap/db").read_bytes()
            expect(from_etcd.state(copy), state)

    whole, bad = Path(snapshot).read_bytes(), Path(cluster.dir, "bad")
    for data, cause in [
        (whole[:-1], "cut short"),
        (whole[:16384], "at byte 16384, it is cut short"),
        (whole.replace(b"wide5", b"tide5"), "its hash"),
        (re.sub(rb"(?<=storageVersion)3\.\d", b"3.9", newest), 'etcd "3.9'),
    ]:
        bad.write_bytes(data)
        importer.fail(str(bad), "--replace", cause=cause)
        expect(from_etcd.state(copy), state)

    with Etcd() as source:
        for words in (
            "user add root:pw",
            "user add ann:hers",
            "role add reader",
            "user grant-role ann reader",
            "role grant-permission reader read wide --prefix",
            "user grant-role root root",
            "auth enable",
        ):
            etcdctl(SOURCE_PORT, words)
        etcdctl(SOURCE_PORT, f"--user=root:pw snapshot save {cluster.dir}/users.db")
    importer.run(f"{cluster.dir}/users.db", "--replace")
    importer.into = importer.into.replace("//", "//root:pw@")
    importer.run(snapshot)
    etcdctl(ETCD_PORTS[0], "--user=root:pw user add bob:his")
    etcdctl(ETCD_PORTS[0], "--user=root:pw user grant-role bob reader")
    check_etcd_exports(importer, cluster)


def check_etcd_exports(importer: Importer, cluster: Cluster) -> None:
    snapshot, data = f"{cluster.dir}/exported.db", f"{cluster.dir}/restored"
    for program in (os.environ["OLD_ETCD"], "etcd"):
        if program == "etcd":
            run(cluster.hedgerow, "export", cluster.dir, "--etcd", snapshot)
            run("etcdutl", "snapshot", "status", snapshot)
        else:
            etcdctl(ETCD_PORTS[0], f"--user=root:pw snapshot save {snapshot}")
        tool = "etcdutl" if program == "etcd" else Path(program).with_name("etcdctl")
        run(tool, "snapshot", "restore", snapshot, "--data-dir", data)
        with Etcd(f"--data-dir={data}", program=program):
            servers = [Server(port) for port in (SOURCE_PORT, ETCD_PORTS[1])]
            for server in servers:
                server.token = server.call("auth/authenticate", from_etcd.ROOT)["token"]
            expect(from_etcd.state(servers[0]), from_etcd.state(servers[1]))
            expect(
                *(it.call("kv/range", {"key": text("a")})["header"]["revision"] for it in servers)
            )
            importer.verify(f"etcd://root:pw@127.0.0.1:{SOURCE_PORT}")
            for login in ("ann:hers", "bob:his"):
                expect(etcdctl(SOURCE_PORT, f"--user={login} get wide5 --keys-only"), "wide5")
            # This has bbolt merge and free the pages that Hedgerow has written.
            from_etcd.delete(servers[0], "\0", "\0")
            revision = servers[0].call("kv/put", {"key": text("a")})["header"]["revision"]
            etcdctl(SOURCE_PORT, f"--user=root:pw compact --physical {revision}")
            expect(etcdctl(SOURCE_PORT, "--user=root:pw get --from-key --keys-only a"), "a")
        shutil.rmtree(data)


def check_users(importer: Importer, cluster: Cluster) -> None:
    with Redis() as source:
        do(source.client, "ACL SETUSER app on >secret ~app:* +@all -debug -flushall; SET app:key 1")
        importer.run(SOURCE, "--replace", missing=("hedgerow user load",))
        run(cluster.hedgerow, "user", "load", cluster.dir, SOURCE)
        importer.verify(SOURCE)
        # The cluster shows a password's hash only to an administrator.
        source.client.config_set("requirepass", "pw")
        url = SOURCE.replace("//", "//:pw@")
        run(cluster.hedgerow, "user", "load", cluster.dir, url)
        Importer(cluster.hedgerow, importer.into.replace("//", "//:pw@")).verify(url)
    app = redis.Redis(port=PORTS[1], username="app", password="secret")
    expect((app.get("app:key"), succeeds(app.flushall)), (b"1", False))


def main() -> None:
    with Cluster(sys.argv[1], serves_etcd=True) as cluster:
        importer = Importer(cluster.hedgerow, f"redis://127.0.0.1:{PORTS[0]}")
        target = redis.Redis(port=PORTS[1])
        for part in (check_generations, check_bad_files, check_exports):
            part(importer, cluster, target)
            do(target, "FLUSHALL; FUNCTION FLUSH")
            print(part.__name__, "has passed", flush=True)
        check_users(importer, cluster)
        check_etcd(Importer(cluster.hedgerow, f"etcd://127.0.0.1:{ETCD_PORTS[0]}"), cluster)
    print("files import whole, and exports load")


if __name__ == "__main__":
    main()
