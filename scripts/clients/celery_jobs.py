"""A Celery application. Usage: celery_jobs.py work | enqueue FIRST END

With REDIS_URL set it uses that one server, and no sentinels.
"""

import os
import sys

from celery import Celery  # type: ignore[import-untyped]
from redis import Redis
from redis.sentinel import Sentinel

SENTINELS = [("127.0.0.1", port) for port in (9380, 9381, 9379)]
URL = ";".join(f"sentinel://{host}:{port}" for host, port in SENTINELS)

connection = Sentinel(SENTINELS).master_for("mymaster")
if "REDIS_URL" in os.environ:
    URL = os.environ["REDIS_URL"]
    connection = Redis.from_url(URL)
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
