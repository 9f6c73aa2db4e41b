"""Draws random commands, some of them malformed, from the forms in `commands.txt`."""

import random
import re
from collections.abc import Iterator
from pathlib import Path

Command = list[str]

MALFORMED_SHARE = 0.08
WRONG_TYPE_SHARE = 0.04
TYPED_KEYS = {"$string", "$list", "$hash", "$set", "$zset", "$stream", "$sketch"}
# None is a number that could make a command block for long.
JUNK = ["", "x", "-1", "NX", "COUNT", "LIMIT", "WITHSCORES", "STREAMS"]


class Forms:
    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self.slots: dict[str, list[str]] = {}
        self.forms: list[list[str]] = []
        for line in Path(__file__).with_name("commands.txt").read_text().splitlines():
            if " = " in line and line.startswith("$"):
                name, _, *values = re.findall(r"'[^']*'|\S+", line)
                self.slots[name] = values
            elif line and not line.startswith("#"):
                self.forms.append(re.findall(r"'[^']*'|[\[\]]|[^\s\[\]]+", line))

    def fill(self, word: str) -> str:
        if word.startswith("'"):
            return word[1:-1]
        word = self.rng.choice(word.split("|"))
        if word in TYPED_KEYS and self.rng.random() < WRONG_TYPE_SHARE:
            word = "$key"
        if bounds := re.fullmatch(r"(-?[\d.]+)\.\.(-?[\d.]+)", word):
            return f"{self.rng.uniform(float(bounds[1]), float(bounds[2])):.6f}"
        return self.fill(self.rng.choice(self.slots[word])) if word in self.slots else word

    def expand(self, words: Iterator[str]) -> Command:
        command = []
        for word in words:
            if word == "]":
                break
            if word == "[":
                optional = self.expand(words)
                command += self.rng.choice([optional, []])
            else:
                command.append(self.fill(word))
        return command

    def spoil(self, command: Command) -> Command:
        at = self.rng.randint(1, len(command))
        removed, added = self.rng.choice([(1, 0), (0, 1), (1, 1), (len(command), 0)])
        junk = self.rng.choice(JUNK)
        # Redis takes -1 as a cursor, and a cursor that no server gave has no defined answer.
        if junk == "-1" and command[0].endswith("SCAN"):
            junk = "x"
        return command[:at] + [junk] * added + command[at + removed :]

    def episode(self, length: int) -> Iterator[Command]:
        """Most commands are of neighbouring forms, so that they meet each other's effects."""
        centre = self.rng.randrange(len(self.forms))
        near = self.forms[max(0, centre - 20) : centre + 20]
        for _ in range(length):
            form = self.rng.choice(near if self.rng.random() < 0.8 else self.forms)
            command = self.expand(iter(form))
            yield self.spoil(command) if self.rng.random() < MALFORMED_SHARE else command

    def survey(self, draws: int) -> Iterator[Command]:
        """Every form in turn, that many times over."""
        for form in self.forms * draws:
            yield self.expand(iter(form))
