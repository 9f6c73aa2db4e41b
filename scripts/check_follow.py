"""Follow real servers under random writes, while the follower, the source and a member are killed.

Usage: check_follow.py PATH/TO/hedgerow [SEED]

Needs what `check_files.py` does.
"""

import contextlib
import os
import re
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import redis

from differential.etcd import Server, text
from harness import ETCD_PORTS, PORTS, Cluster, expect, run, succeeds, wait_until
from importing import from_etcd
from importing.common import SOURCE_PORT, Background, Follower, Importer, Writer, relaying
from importing.from_redis import LIBRARY, SOURCE, compiled, do, expect_same, fill, names
from importing.servers import GENERATIONS, Etcd, Redis, etcd_writes, redis_writes

SEED = int(sys.argv[2]) if sys.argv[2:] else 0
ROUNDS = 150
REPLICA_OF_SOURCE = ["--replicaof", "127.0.0.1", str(SOURCE_PORT)]


def is_closed(target: redis.Redis) -> bool:
    try:
        target.delete("nothing")
    except redis.ReadOnlyError:
        return True
    return False


def kill_each(follower: Follower, cluster: Cluster, writer: Writer) -> None:
    """The follower and two members, each of which stays down while the source takes writes."""
    follower.wait_until_in_step()
    for _ in range(3):
        writer.wait_for(ROUNDS // 5)
        follower.kill()
        writer.wait_for(ROUNDS // 5)
        follower.start()
        follower.wait_until_in_step()
        expect("Copying all keys" in follower.output(), False, "a restart copies nothing again")
    for member in (0, 1):
        cluster.kill(member)
        writer.wait_for(ROUNDS // 2)
        cluster.start(member)
    expect("Copying all keys" in follower.output(), False, "nor does a member's death")


def wait_for_brief_keys(port: int = SOURCE_PORT) -> None:
    wait_until("they have expired", lambda: "brief" not in str(names(port)))


def check_valkey(importer: Importer, cluster: Cluster, target: redis.Redis) -> None:
    options = ["--appendonly", "yes", "--repl-backlog-size", "100mb"]
    with Redis(*options) as source, contextlib.ExitStack() as stack:
        fill(source.client, 2000)
        source.client.function_load(LIBRARY.format("first", 1))
        with Writer(redis_writes(SEED)) as writer:
            follower = stack.enter_context(importer.follow(SOURCE))
            kill_each(follower, cluster, writer)
            expect(is_closed(redis.Redis(port=PORTS[2])), True)
            for _ in range(200):
                credit, debit = redis.Redis(port=PORTS[2]).mget("credit", "debit")
                expect(credit, debit, "a transaction is whole")
            source.kill()
            source.start()
            follower.wait_for("Copying all keys")
            # What follows has no copy after it that would mend a mistake.
            follower.wait_for("In step", 2)
            source.client.function_load(LIBRARY.format("second", 2))
            kill_each(follower, cluster, writer)
        wait_for_brief_keys()
        follower.cut_over()
        expect(is_closed(target), False)
        expect_same(*range(16), is_replica=True)
        importer.verify(SOURCE)

        do(
            target,
            "LSET large-list 7 x; PERSIST sorted; DEL hash; SET extra 1; XACK stream group 1-1",
        )
        target.function_delete("first")
        changed = ('"large-list"', '"sorted"', '"hash"', '"extra"', '"stream"', 'library "first"')
        importer.verify(SOURCE, *changed)


def check_generations(importer: Importer, _: Cluster, target: redis.Redis) -> None:
    """Their streams spell the same writes differently. One sends its file with a length."""
    for seed, (name, program) in enumerate(GENERATIONS.items(), SEED + 1):
        diskless = "no" if name == "Redis 7.2" else "yes"
        with Redis("--repl-diskless-sync", diskless, program=program) as source:
            fill(source.client, 300)
            with importer.follow(SOURCE, "--replace") as follower:
                follower.wait_until_in_step()
                with Writer(redis_writes(seed)) as writer:
                    writer.wait_for(3 * ROUNDS)
                source.client.restore("restored", 0, source.client.dump("large-stream"))  # type: ignore[arg-type]
                wait_for_brief_keys()
                follower.cut_over()
            importer.verify(SOURCE)
            expect(target.get("credit"), source.client.get("credit"), name)


def check_expiry(importer: Importer, _: Cluster, target: redis.Redis) -> None:
    """The source keeps a key by a command that reaches the copy only after the key's date."""
    with Redis() as source, importer.follow(SOURCE) as follower:
        follower.wait_until_in_step()
        do(source.client, "SET timer 1 PX 2000; RPUSH kept a; PEXPIRE kept 1500")
        do(source.client, "HSETEX hash PX 1500 FIELDS 1 a 1; WAIT 1 60000")
        expect(target.exists("timer", "kept", "hash"), 3, "WAIT counts the copy")
        follower.process.send_signal(signal.SIGSTOP)
        do(source.client, "RPUSH kept b; PERSIST kept; HPERSIST hash FIELDS 1 a")
        wait_until("the dates have passed", lambda: not source.client.exists("timer"))
        expect(target.exists("timer", "kept", "hash"), 3)
        do(source.client, "SWAPDB 0 5")
        follower.process.send_signal(signal.SIGCONT)
        follower.cut_over()
        expect(names(PORTS[1], 5), {"kept", "hash"})
        expect_same(0, 5)


def check_what_cannot_be_followed(importer: Importer, _: Cluster, target: redis.Redis) -> None:
    with Redis("--rename-command", "PSYNC", "") as source:
        do(target, "SET mine 1")
        importer.fail(SOURCE, "--follow", cause="give --replace")
        importer.fail(SOURCE, "--follow", "--replace", cause="without --follow")
        expect((is_closed(target), names(PORTS[1])), (False, {"mine"}))
    with (
        compiled("module.c") as module,
        Redis("--loadmodule", module, "--databases", "20") as source,
    ):
        do(source.client, "THING.MAKE early")
        with importer.follow(SOURCE, "--replace") as follower:
            follower.wait_until_in_step()
            do(source.client, "THING.MAKE late; SET fine 1; RENAME late renamed; WAIT 1 60000")
            redis.Redis(port=SOURCE_PORT, db=17).set("far", 1)
            follower.kill()
            follower.start()
            follower.wait_until_in_step()
            follower.cut_over('"early"', '"renamed"', "database 17", 'index "products"')
        expect(names(PORTS[1]), {"fine"})
    # Hedgerow lacks this command, so its key is copied at the cut-over.
    with Redis(program=GENERATIONS["Redis 8.8"]) as source:
        do(source.client, "SET a abc; SET b xyz")
        with importer.follow(SOURCE, "--replace") as follower:
            follower.wait_until_in_step()
            do(source.client, "BITOP DIFF c a b; APPEND c more; COPY c d DB 3")
            follower.cut_over()
        importer.verify(SOURCE)
        with importer.follow(SOURCE, "--replace") as follower:
            follower.wait_until_in_step()
            source.kill()
            follower.wait_for("Trying again")
            follower.stop()
            follower.wait_for("--end")
        expect(is_closed(target), True)
        expect(
            "up to offset" in run(importer.hedgerow, "import", "--end", "--into", importer.into),
            True,
        )
        expect((is_closed(target), target.get("a")), (False, b"abc"))


def check_sentinel(importer: Importer, _: Cluster, target: redis.Redis) -> None:
    second_port, sentinel_port, port = SOURCE_PORT + 1, SOURCE_PORT + 2, [SOURCE_PORT]
    with (
        Redis() as first,
        Redis(*REPLICA_OF_SOURCE, port=second_port) as second,
        contextlib.ExitStack() as stack,
    ):
        wait_until("the replica is in step", lambda: "master_link_status:up" in info(second_port))
        settings = Path(first.dir, "sentinel.conf")
        watch = f"sentinel monitor main 127.0.0.1 {SOURCE_PORT} 1\n"
        watch += "sentinel down-after-milliseconds main 500"
        settings.write_text(f"bind 127.0.0.1\nport {sentinel_port}\nrequirepass own\n{watch}\n")
        sentinel = stack.enter_context(Background(["valkey-server", str(settings), "--sentinel"]))
        sentinel.wait_for("+slave")
        url = f"valkey://127.0.0.1:{sentinel_port}"
        follower = stack.enter_context(importer.follow(url, "--sentinel-login=own"))
        follower.wait_until_in_step()
        with Writer(redis_writes(SEED, lambda: port[0])) as writer:
            writer.wait_for(ROUNDS)
            first.kill()
            sentinel.wait_for("+switch-master")
            port[0] = second_port
            writer.wait_for(ROUNDS)
        follower.wait_for("In step", 2)
        wait_for_brief_keys(second_port)
        follower.cut_over()
        importer.verify(f"redis://127.0.0.1:{second_port}")
        expect(target.get("credit"), second.client.get("credit"))


def info(port: int, section: str = "replication") -> str:
    return run("valkey-cli", "-p", port, "INFO", section)


@contextlib.contextmanager
def valkey_cluster(ports: list[int]) -> Iterator[list[Redis]]:
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(Redis("--cluster-enabled", "yes", port=it)) for it in ports]
        run(
            "valkey-cli",
            "--cluster",
            "create",
            *(f"127.0.0.1:{it}" for it in ports),
            "--cluster-yes",
        )
        states = [partial(run, "valkey-cli", "-p", port, "CLUSTER", "INFO") for port in ports]
        wait_until("the Cluster is up", lambda: all("cluster_state:ok" in it() for it in states))
        yield servers


def check_cluster(importer: Importer, _: Cluster, target: redis.Redis) -> None:
    ports = [SOURCE_PORT, SOURCE_PORT + 1, SOURCE_PORT + 2]
    with valkey_cluster(ports) as servers, importer.follow(SOURCE) as follower:
        client, counts = redis.RedisCluster("127.0.0.1", SOURCE_PORT), iter(range(10**9))
        follower.wait_until_in_step()
        with Writer(
            lambda: succeeds(lambda: client.rpush(f"list{next(counts) % 500}", "x"))
        ) as writer:
            writer.wait_for(2000)
            follower.kill()
            follower.start()
            follower.wait_until_in_step()
            expect("Copying all keys" in follower.output(), False)
            ids = [run("valkey-cli", "-p", port, "CLUSTER", "MYID") for port in ports]
            move = (
                f"--cluster-from {ids[2]} --cluster-to {ids[0]} --cluster-slots 300 --cluster-yes"
            )
            run("valkey-cli", "--cluster", "reshard", f"127.0.0.1:{ports[0]}", *move.split())
            writer.wait_for(1000)
        servers[1].client.flushall()
        for server in servers:
            server.client.function_load(LIBRARY.format("shared", 1))
        wait_until(
            "the copy is equal", lambda: importer.attempt(SOURCE, "--verify").returncode == 0
        )
        wait_until(
            "it is in step",
            lambda: follower.output().rfind("In step") > follower.output().rfind("Trying again"),
        )
        follower.cut_over()
        lengths = {
            key: server.client.llen(key) for server in servers for key in server.client.scan_iter()
        }
        expect({key: target.llen(key) for key in target.scan_iter()}, lengths)


def check_etcd(importer: Importer, cluster: Cluster) -> None:
    url, copy = from_etcd.SOURCE, partial(Server, ETCD_PORTS[2])
    with Etcd() as source, contextlib.ExitStack() as stack:
        with Writer(etcd_writes(SEED)) as writer:
            writer.wait_for(ROUNDS // 3)
            follower = stack.enter_context(importer.follow(url))
            kill_each(follower, cluster, writer)
            expect(
                "writes are refused" in copy().call("kv/put", {"key": text("x")})["message"], True
            )
            # The follower misses revisions that are then compacted.
            follower.kill()
            writer.wait_for(10)
            latest = Server(SOURCE_PORT).call("kv/range", {"key": text("a")})["header"]["revision"]
            Server(SOURCE_PORT).call("kv/compaction", {"revision": latest})
            follower.start()
            follower.wait_for("Copying all keys")
            follower.wait_until_in_step()
            source.kill()
            source.start()
            follower.wait_for("In step", 2)
            kill_each(follower, cluster, writer)
        original = Server(SOURCE_PORT)
        original.call("lease/grant", {"ID": 99, "TTL": 2})
        with from_etcd.refreshing(99):
            from_etcd.put(original, ["refreshed"], 99)
            timer = int(original.call("lease/grant", {"TTL": 4})["ID"])
            wait_until("that lease's TTL has passed", lambda: from_etcd.has_ended(original, timer))
            expect(copy().call("kv/range", {"key": text("refreshed")}).get("count"), "1")
        original.call("lease/revoke", {"ID": 99})
        original.call("lease/grant", {"ID": 100, "TTL": 700})
        follower.cut_over()
        expect(from_etcd.state(copy()), from_etcd.state(original))
        importer.verify(url)
        from_etcd.put(copy(), ["a", "extra"])
        from_etcd.delete(copy(), "b")
        copy().call("lease/revoke", {"ID": 100})
        importer.verify(url, '"a": its value', '"extra": only', '"b": the copy lacks', "lease 64")


def check_cut_streams(importer: Importer, cluster: Cluster, target: redis.Redis) -> None:
    """The connection breaks within a line, and a replica that is the source loses its primary."""
    cuts = [b"$5\r\nfirst"]

    def cut(reply: bytes) -> bytes:
        if not cuts:
            return reply
        if cuts[0] == b"":
            cuts.clear()
            raise ConnectionError
        if cuts[0] in reply:
            reply, cuts[0] = reply.partition(cuts[0])[0] + b"$5", b""
            do(source.client, "INCR second")
        return reply

    with Redis() as source:
        with (
            relaying(edit_reply=cut) as port,
            importer.follow(f"redis://127.0.0.1:{port}") as follower,
        ):
            follower.wait_until_in_step()
            do(source.client, "INCR first")
            follower.wait_for("In step", 2)
            # It is longer than any transaction can be, and a member dies before the cut-over.
            source.client.set("long", b"x" * (70 << 20), ex=1000)
            wait_until("it has come", lambda: target.strlen("long") == 70 << 20)
            do(source.client, "WAIT 1 60000")
            cluster.kill(0)
            follower.cut_over()
            cluster.start(0)
        expect(target.ttl("long") > 0, True)
        source.client.delete("long")
        expect(target.mget("first", "second"), [b"1", b"1"])
        with Redis(*REPLICA_OF_SOURCE, port=SOURCE_PORT + 1) as replica:
            replica.wait_for("Finished with success")
            with importer.follow(f"redis://127.0.0.1:{SOURCE_PORT + 1}", "--replace") as follower:
                follower.wait_until_in_step()
                source.kill()
                follower.wait_for("has lost its primary")
                follower.stop()
                follower.wait_for("cannot drain")
    run(importer.hedgerow, "import", "--end", "--into", importer.into)


def check_another_history(importer: Importer, _: Cluster, target: redis.Redis) -> None:
    """Another server seems to answer at the address, while the stream's connection looks whole."""
    is_another = threading.Event()

    def rename(reply: bytes) -> bytes:
        name = rb"master_replid:\w{40}"
        return re.sub(name, b"master_replid:" + b"f" * 40, reply) if is_another.is_set() else reply

    with (
        Redis() as source,
        relaying(edit_reply=rename) as port,
        importer.follow(f"redis://127.0.0.1:{port}") as follower,
    ):
        follower.wait_until_in_step()
        is_another.set()
        follower.wait_for("another history")
        is_another.clear()
        do(source.client, "INCR count")
        wait_until("it follows again", lambda: target.get("count") == b"1")
        follower.cut_over()


def check_sources_that_lose_data(importer: Importer, _: Cluster, target: redis.Redis) -> None:
    with Redis() as source, importer.follow(SOURCE) as follower:
        follower.wait_until_in_step()
        do(source.client, "MSET a 1 b 2; WAIT 1 60000")
        source.kill()
        source.start()
        follower.wait_for("has lost data")
        # A supervisor that starts it again must not undo that.
        importer.fail(SOURCE, "--follow", "--replace", cause="has lost data")
        expect((is_closed(target), names(PORTS[1])), (True, {"a", "b"}))
        run(importer.hedgerow, "import", "--end", "--into", importer.into)
        with importer.follow(SOURCE, "--replace") as replacing:
            replacing.wait_until_in_step()
            replacing.cut_over()
        expect(names(PORTS[1]), set())


def check_etcd_that_forgets(importer: Importer) -> None:
    url, copy = from_etcd.SOURCE, Server(ETCD_PORTS[2])

    def original() -> Server:
        return Server(SOURCE_PORT)

    def restart_empty() -> None:
        source.kill()
        shutil.rmtree(f"{source.dir}/data")
        source.start()

    with Etcd(program=os.environ["OLD_ETCD"]) as source:
        from_etcd.put(original(), ["a", "b"])
        with importer.follow(url, "--replace") as follower:
            follower.wait_until_in_step()
            # This etcd forgets a deletion at the revision of a compaction.
            follower.kill()
            from_etcd.delete(original(), "a")
            from_etcd.put(original(), ["c"])
            original().call("kv/compaction", {"revision": 3, "physical": True})
            follower.start()
            follower.wait_until_in_step()
            importer.verify(url)
            # It makes the same revisions again, with other keys.
            follower.kill()
            restart_empty()
            for key in "wxyz":
                from_etcd.put(original(), [key])
            follower.start()
            follower.wait_until_in_step()
            importer.verify(url)
            restart_empty()
            follower.wait_for("has lost data")
        run(importer.hedgerow, "import", "--end", "--into", importer.into)
        expect(len(from_etcd.state(copy)[0]), 4)
        with importer.follow(url, "--replace") as follower:
            follower.wait_until_in_step()
            original().call("auth/role/add", {"name": "late"})
            follower.cut_over('role "late"')


def main() -> None:
    with Cluster(sys.argv[1], serves_etcd=True) as cluster:
        importer = Importer(cluster.hedgerow, ",".join(f"redis://127.0.0.1:{it}" for it in PORTS))
        target = redis.Redis(port=PORTS[2])
        for part in (
            check_valkey,
            check_generations,
            check_expiry,
            check_what_cannot_be_followed,
            check_cut_streams,
            check_another_history,
            check_sources_that_lose_data,
            check_sentinel,
            check_cluster,
        ):
            part(importer, cluster, target)
            do(target, "FLUSHALL; FUNCTION FLUSH")
            print(part.__name__, "has passed", flush=True)
        importer.into = ",".join(f"http://127.0.0.1:{it}" for it in ETCD_PORTS)
        check_etcd(importer, cluster)
        check_etcd_that_forgets(importer)
    print("a copy that has followed its source through kills equals it")


if __name__ == "__main__":
    main()
