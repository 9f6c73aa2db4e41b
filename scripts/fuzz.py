"""Run the targets of `crates/fuzz` under libFuzzer, as many at a time as there are cores.

Usage: fuzz.py SECONDS [TARGET...]

The corpus stays in `target/fuzz`, so each run goes on from the last.
"""

import os
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from differential.forms import Command, Forms

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / "target" / "fuzz"
TARGETS = ["resp", "restore", "etcd", "peers", "log", "store", "copy", "backup", "ledger"]

# Naming the host as the target keeps these from the build scripts.
HOST = f"{platform.machine()}-unknown-linux-gnu"
COVERAGE = ["level=3", "inline-8bit-counters", "pc-table", "trace-compares"]
FLAGS = ["-Cpasses=sancov-module", *(f"-Cllvm-args=-sanitizer-coverage-{it}" for it in COVERAGE)]


def build() -> Path:
    command = ["cargo", "build", "--locked", "-p", "hedgerow-fuzz", "--features=link"]
    command += [f"--target={HOST}", f"--target-dir={HOME}"]
    environment = os.environ | {"RUSTFLAGS": " ".join(FLAGS), "CARGO_INCREMENTAL": "0"}
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
    return HOME / HOST / "debug" / "fuzz"


def write_redis_seeds(corpus: Path) -> None:
    """Every command and script of the comparison with Redis."""

    def encode(command: Command) -> str:
        return f"*{len(command)}\r\n" + "".join(f"${len(it)}\r\n{it}\r\n" for it in command)

    scripts = (ROOT / "scripts/differential/scripts.txt").read_text().splitlines()
    episodes = [[["EVAL", script, "1", "key", "7"]] for script in scripts]
    episodes += [list(Forms(seed).episode(25)) for seed in range(400)]
    for number, commands in enumerate(episodes):
        (corpus / f"episode-{number}").write_text("".join(map(encode, commands)))


def fuzz(program: Path, target: str, seconds: int) -> bool:
    corpus, log = HOME / "corpus" / target, HOME / f"{target}.log"
    corpus.mkdir(parents=True, exist_ok=True)
    if target == "resp":
        write_redis_seeds(corpus)
    command = [str(program), str(corpus), f"-artifact_prefix={HOME}/{target}-"]
    command += [f"-max_total_time={seconds}", "-timeout=60", "-rss_limit_mb=4096"]
    environment = os.environ | {"TARGET": target, "CORPUS": str(corpus)}
    with log.open("w") as output:
        status = subprocess.run(command, env=environment, stderr=output).returncode
    counts = re.findall(r"#(\d+)\s+\w+\s+cov: (\d+)", log.read_text(errors="replace"))
    inputs, edges = counts[-1] if counts else (0, 0)
    print(f"{target}: {inputs} inputs, {edges} edges", f"FAILED, see {log}" if status else "")
    return status == 0


def main() -> None:
    seconds, targets = int(sys.argv[1]), sys.argv[2:] or TARGETS
    program = build()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(lambda target: fuzz(program, target, seconds), targets))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
