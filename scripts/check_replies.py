"""Compare a fresh `hedgerow dev` cluster's replies with those of Valkey.

Usage: check_replies.py PATH/TO/hedgerow [FIRST_SEED SEEDS]

Needs valkey-server on the PATH.
"""

import sys

from differential.catalogue import compare_catalogues, never_compared
from differential.compare import Comparison
from differential.forms import Command
from differential.replies import Reply
from differential.rights import compare_rights
from differential.server import compare_server_commands
from harness import Cluster, expect, run, serving_peer

PORTS = [9379, 9382]


class PlantedBug(Comparison):
    """Hedgerow pushes at the wrong end, which no reply to the push itself gives away."""

    def ask(self, command: Command) -> list[Reply]:
        wrong = ["LPUSH", *command[1:]] if command[0] == "RPUSH" else command
        for connection, sent in zip(self.connections, [wrong, command], strict=True):
            connection.send(sent)
        return [connection.receive() for connection in self.connections]


def main() -> None:
    first, seeds = map(int, sys.argv[2:] or ["0", "200"])
    with Cluster(sys.argv[1]) as cluster, serving_peer("valkey-server", PORTS[1]):
        run(sys.argv[1], "user", "grant", cluster.dir, "default")
        differences = []
        for protocol in (2, 3):
            comparison = Comparison(PORTS, protocol)
            comparison.run_scripts()
            comparison.run_episodes(range(first + protocol % 2, first + 2 * seeds, 2))
            comparison.run_every_form()
            comparison.run_awkward_dumps()
            comparison.run_libraries()
            compare_rights(comparison, range(first + protocol % 2, first + seeds // 2, 2))
            if protocol == 3:
                comparison.run_tracking()
                compare_catalogues(comparison)
            comparison.run_conversation()
            compare_server_commands(comparison)
            # Other seeds, or fewer, may draw no command of some form.
            if protocol == 3 and not sys.argv[2:]:
                differences += [f"never compared: {it}" for it in never_compared(comparison)]
            differences += comparison.differences
            print(f"RESP{protocol}: {comparison.compared} replies")
        planted = PlantedBug(PORTS, 2)
        planted.run_every_form()
        expect(len(planted.differences) > 0, True, "the planted bug is found")
    print(*differences, sep="\n")
    expect(len(differences), 0, "differences")


if __name__ == "__main__":
    main()
