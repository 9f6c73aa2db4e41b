"""Compare a fresh `hedgerow dev` cluster's replies with those of Valkey and Redis 7.2.

Usage: check_replies.py PATH/TO/hedgerow [FIRST_SEED SEEDS]

Needs valkey-server and redis-server on the PATH.
"""

import sys

from differential.compare import Comparison
from harness import Cluster, expect, serving_peer

PORTS = [9379, 9382, 9383]


def main() -> None:
    first, seeds = map(int, sys.argv[2:] or ["0", "200"])
    with (
        Cluster(sys.argv[1]),
        serving_peer("valkey-server", PORTS[1]),
        serving_peer("redis-server", PORTS[2]),
    ):
        differences = []
        for protocol in (2, 3):
            comparison = Comparison(PORTS, protocol)
            comparison.run_scripts()
            comparison.run_episodes(range(first + protocol % 2, first + 2 * seeds, 2))
            comparison.run_conversation()
            differences += comparison.differences
            changed = dict(comparison.changed_in_valkey.most_common())
            print(f"RESP{protocol}: {comparison.compared} replies; Valkey has changed {changed}")
    print(*differences, sep="\n")
    expect(len(differences), 0, "differences")


if __name__ == "__main__":
    main()
