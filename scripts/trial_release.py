"""Builds a trial of the next release, to upgrade to. Its cluster version adds the command
`TRIALCOUNT`, and a stored field that the command counts in.

It is also the pattern for a real one: each edit below is a step that a new version needs.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COPY = ROOT / "target" / "trial-release"

COMMAND = "TRIALCOUNT"

# Each is a file, a pattern that it has once, and what replaces that.
EDITS = [
    ("machine/src/version.rs", r"(pub const LATEST: Self = Self::V\d+);", r"\1.successor();"),
    # The command is unknown until the cluster is at the new version.
    (
        "redis/src/commands/table/list.rs",
        r'(write_all\("flushall",)',
        r"""Command {
            since: Version::LATEST,
            ..write_all("trialcount", 1, Keys::None, Effect::Grow, |keyspace, _, reply| {
                keyspace.metadata.trial_count += 1;
                reply.integer(keyspace.metadata.trial_count);
                Ok(())
            })
        }, \1""",
    ),
    (
        "redis/src/keyspace/metadata.rs",
        r"(pub\(crate\) script_bytes: u64,)",
        r"\1 #[serde(skip)] pub(crate) trial_count: i64,",
    ),
    ("redis/src/keyspace/metadata.rs", r"(script_bytes: 0,)", r"\1 trial_count: 0,"),
    # The new format is written only once the field is in use, so that a member can go back.
    (
        "redis/src/keyspace/metadata.rs",
        r"(postcard::to_extend\(&state, vec!\[FORMAT\]\))",
        r"""match self.metadata.trial_count {
            0 => \1,
            count => postcard::to_extend(&(state, count), vec![FORMAT + 1]),
        }""",
    ),
    ("redis/src/keyspace/metadata.rs", r"(format != \[FORMAT\])", r"\1 && format != [FORMAT + 1]"),
    (
        "redis/src/keyspace/metadata.rs",
        r"postcard::from_bytes\(rest\)",
        r"""postcard::take_from_bytes(rest).and_then(|(known, rest)| {
            if format != [FORMAT] {
                self.metadata.trial_count = postcard::from_bytes(rest)?;
            }
            Ok(known)
        })""",
    ),
    # The two binaries share a build directory.
    ("cli/Cargo.toml", r'default-run = "hedgerow"', r'default-run = "hedgerow-trial"'),
    ("cli/Cargo.toml", r'name = "hedgerow"\n', r'name = "hedgerow-trial"\n'),
]


def releases() -> tuple[str, str]:
    """This release's number, and the trial's."""
    found = re.search(r'^version = "((\d+)\.(\d+)\.\d+)"', (ROOT / "Cargo.toml").read_text(), re.M)
    assert found, "the workspace has no version"
    return found[1], f"{found[2]}.{int(found[3]) + 1}.0"


def build(profile: str) -> Path:
    """Builds the trial under that Cargo profile, and returns its binary."""
    shutil.rmtree(COPY, ignore_errors=True)
    shutil.copytree(ROOT / "crates", COPY / "crates")
    for name in ["Cargo.lock", "README.md"]:
        shutil.copy(ROOT / name, COPY)
    this, trial = releases()
    manifest = (ROOT / "Cargo.toml").read_text()
    own_versions = rf'^((?:version|hedgerow\S*) = .*?"=?){re.escape(this)}"'
    (COPY / "Cargo.toml").write_text(re.sub(own_versions, rf'\g<1>{trial}"', manifest, flags=re.M))
    for file, pattern, replacement in EDITS:
        path = COPY / "crates" / file
        text, count = re.subn(pattern, replacement, path.read_text())
        assert count == 1, f"{file} has changed, and has {pattern} {count} times"
        path.write_text(text)
    command = ["cargo", "build", "--quiet", "--offline", f"--profile={profile}"]
    command += ["--package=hedgerow-cli", "--no-default-features"]
    # Only a release build is timed, so the other takes longer to optimise than to run.
    environment = os.environ | {
        "CARGO_TARGET_DIR": str(ROOT / "target"),
        "CARGO_PROFILE_DEV_OPT_LEVEL": "0",
    }
    subprocess.run(command, cwd=COPY, env=environment, check=True)
    return ROOT / "target" / ("debug" if profile == "dev" else profile) / "hedgerow-trial"
