"""A Celery application. Usage: celery_jobs.py work | enqueue FIRST END"""

import sys

from celery import Celery  # type: ignore[import-untyped]
from redis.sentinel import Sentinel

SENTINELS = [("127.0.0.1", port) for port in (9380, 9381, 9379)]
URL = ";".join(f"sentinel://{host}:{port}" for host, port in SENTINELS)

connection = Sentinel(SENTINELS).master_for("mymaster")
app = Celery(broker=URL, backend=URL)
app.conf.broker_transport_options = {"master_name": "mymaster"}
app.conf.result_backend_transport_options = {"master_name": "mymaster"}
app.conf.task_acks_late = True


@app.task(name="finish")  # type: ignore[untyped-decorator]
def finish(number: int) -> None:
    connection.sadd("done", number)


if __name__ == "__main__":
    if sys.argv[1] == "work":
        app.worker_main(["--quiet", "worker", "--pool=threads", "--loglevel=ERROR"])
    else:
        for number in range(*map(int, sys.argv[2:])):
            finish.delay(number)
