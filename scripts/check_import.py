"""Import from real servers. Each copy must equal its source, but for what the import lists.

Usage: check_import.py PATH/TO/hedgerow

Needs valkey-server, valkey-cli, redis-server, etcdctl and cc on the PATH,
and etcd 3.4 at $OLD_ETCD.
"""

import sys

from harness import Cluster
from importing import from_etcd, from_redis


def main() -> None:
    with Cluster(sys.argv[1], serves_etcd=True) as cluster:
        from_etcd.check(cluster)
        from_redis.check(cluster)
    print("an import is whole, or lists what is missing")


if __name__ == "__main__":
    main()
