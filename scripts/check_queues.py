"""Run 1,000 jobs on each of RQ, Celery and BullMQ, while members are killed.

Usage: check_queues.py PATH/TO/hedgerow

Each application in `clients` finds a member through Sentinel, and a job adds its number to the set
`done`. The first member dies amid the jobs, and the worker's own while it waits for more. Celery
would lose a job whose reply was on the wire, as it does with Redis.
"""

import subprocess
import sys
from pathlib import Path

import redis

from harness import PORTS, Cluster, expect, run, wait_until

JOBS = 1000
CLIENTS = Path(__file__).parent / "clients"
APPLICATIONS = {
    "RQ": [sys.executable, "-B", str(CLIENTS / "rq_jobs.py")],
    "Celery": [sys.executable, "-B", str(CLIENTS / "celery_jobs.py")],
    "BullMQ": ["node", str(CLIENTS / "bullmq_jobs.mjs")],
}


def check(cluster: Cluster, name: str, application: list[str]) -> None:
    own, lasting = redis.Redis(port=PORTS[1]), redis.Redis(port=PORTS[2])
    lasting.flushall()
    run(*application, "enqueue", 0, JOBS // 2)
    # Node.js makes its output non-blocking, and would leave ours so when it is killed.
    log = Path(cluster.dir, f"{name}.log")
    cluster.callback(lambda: print(log.read_text(), end=""))
    with log.open("w") as output:
        worker = subprocess.Popen([*application, "work"], stdout=output, stderr=output)
    cluster.enter_context(worker)
    cluster.callback(worker.kill)

    def wait_for_jobs(count: int) -> None:
        wait_until(f"{name} has done {count} jobs", lambda: lasting.scard("done") >= count)

    wait_for_jobs(JOBS // 10)
    cluster.kill(0)
    wait_for_jobs(JOBS // 2)
    cluster.start(0)
    wait_until(f"{name} waits", lambda: any("b" in it["flags"] for it in own.client_list()))
    cluster.kill(1)
    run(*application, "enqueue", JOBS // 2, JOBS)
    wait_for_jobs(JOBS)
    worker.kill()
    cluster.start(1)
    expect(sorted(map(int, own.smembers("done"))), list(range(JOBS)), name)
    print(f"{name} has done all {JOBS} jobs")


def main() -> None:
    with Cluster(sys.argv[1]) as cluster:
        for name, application in APPLICATIONS.items():
            check(cluster, name, application)


if __name__ == "__main__":
    main()
