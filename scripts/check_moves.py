"""Follow the manual's guides: move a busy Celery queue in, an etcd in, and both out again.

Usage: check_moves.py PATH/TO/hedgerow

Needs what `check_files.py` does.
"""

import itertools
import sys
from functools import partial

import redis

from check_queues import APPLICATIONS
from differential.etcd import Server, text
from harness import ETCD_PORTS, PORTS, Cluster, expect, run, succeeds, wait_until
from importing import from_etcd
from importing.common import SOURCE_PORT, Background, Writer
from importing.from_redis import expect_same
from importing.guide import Guide, cut_over
from importing.servers import Etcd, Redis, etcd_writes

JOBS_PER_CALL = 200


def celery(port: int) -> list[str]:
    return ["env", f"REDIS_URL=redis://127.0.0.1:{port}", *APPLICATIONS["Celery"]]


def move_celery(cluster: Cluster) -> None:
    guide, target, firsts = (
        Guide(cluster, "From Redis"),
        redis.Redis(port=PORTS[1]),
        itertools.count(0, JOBS_PER_CALL),
    )

    def enqueue(port: int) -> bool:
        first = next(firsts)
        run(*celery(port), "enqueue", first, first + JOBS_PER_CALL)
        return True

    with Redis() as source, Background([*celery(SOURCE_PORT), "work"]) as worker:
        with Writer(partial(enqueue, SOURCE_PORT)) as producer:
            wait_until("jobs are done", lambda: source.client.scard("done"))
            guide.run()
            follower = cluster.enter_context(guide.follow())
            follower.wait_until_in_step()
            producer.wait_for(2)
            worker.process.terminate()
            worker.process.wait()
            # These jobs wait in the queue while it moves.
            producer.wait_for(2)
        pause = cut_over(follower, partial(succeeds, partial(target.delete, "nothing")))
        waiting = target.llen("celery")
        expect(waiting >= JOBS_PER_CALL, True, "jobs wait in the queue")
        guide.run()
    guide.finish()
    with Background([*celery(PORTS[0]), "work"]):
        enqueue(PORTS[2])
        jobs = next(firsts)
        wait_until("all jobs are done", lambda: target.scard("done") == jobs)
    print(f"Celery has done all {jobs} jobs, {waiting} of which moved; writes paused {pause:.2f} s")


def move_etcd(cluster: Cluster) -> None:
    guide, copy = Guide(cluster, "From etcd under Kubernetes"), Server(ETCD_PORTS[1])
    with Etcd():
        with Writer(etcd_writes(0)) as writer:
            writer.wait_for(20)
            follower = cluster.enter_context(guide.follow())
            follower.wait_until_in_step()
            writer.wait_for(50)
        pause = cut_over(
            follower, lambda: "header" in copy.call("kv/deleterange", {"key": text("x")})
        )
        guide.run()
        expect(from_etcd.state(copy), from_etcd.state(Server(SOURCE_PORT)))
    guide.finish()
    print(f"etcd has moved; writes paused {pause:.2f} s")


def move_out(cluster: Cluster) -> None:
    guide = Guide(cluster, "Back out")
    guide.run()
    with Redis("--dir", cluster.dir, *guide.commands.pop(0)[1:]):
        expect_same(0)
    guide.run()
    with Etcd(f"--data-dir={cluster.dir}/etcd-data"):
        expect(from_etcd.state(Server(SOURCE_PORT)), from_etcd.state(Server(ETCD_PORTS[1])))
    guide.finish()


def main() -> None:
    with Cluster(sys.argv[1], serves_etcd=True) as cluster:
        move_celery(cluster)
        move_etcd(cluster)
        move_out(cluster)


if __name__ == "__main__":
    main()
