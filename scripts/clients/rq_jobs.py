"""An RQ application. Usage: rq_jobs.py work | enqueue FIRST END"""

import sys

from redis.sentinel import Sentinel
from rq import Queue, Worker

SENTINELS = [("127.0.0.1", port) for port in (9380, 9381, 9379)]
connection = Sentinel(SENTINELS).master_for("mymaster")


def finish(number: int) -> None:
    connection.sadd("done", number)


if __name__ == "__main__":
    queue = Queue(connection=connection)
    if sys.argv[1] == "work":
        # The workers' children would each import this module otherwise.
        import rq_jobs  # noqa: F401

        Worker([queue], connection=connection).work(logging_level="ERROR")
    else:
        for number in range(*map(int, sys.argv[2:])):
            queue.enqueue("rq_jobs.finish", number)
