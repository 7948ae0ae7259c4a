"""What the timing tools share: Rorqual's commands, and rows of Markdown."""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

CLOSING_LINE = re.compile(
    r"prompt (\d+) tokens at ([\d.]+) tokens/s,"
    r" reply (\d+) tokens(?: at ([\d.]+) tokens/s)?(?:, ([\d.]+) tokens a round)?"
)


class Run(NamedTuple):
    """One `rorqual run`. A reply of one token has no speed, and gives 0."""

    text: str
    seconds_to_text: float
    prompt_tokens: int
    prompt_speed: float
    tokens: int
    speed: float
    per_round: float


def parser(description: str | None) -> argparse.ArgumentParser:
    """With the flags that `command` reads."""
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    # Programs stay text: a Path drops a leading "./", and the rest would be sought on PATH.
    made.add_argument("--rorqual", default="target/release/rorqual")
    made.add_argument("--device", default="cpu", help="as Rorqual's (default cpu)")
    made.add_argument("--threads", type=int)
    made.add_argument("--memory", metavar="SIZE", help="Rorqual's budget, such as 24G")
    return made


def counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",")]


def words(*parts: object) -> list[str]:
    """A command line. A list becomes one word, with commas."""
    return [",".join(map(str, part)) if isinstance(part, list) else str(part) for part in parts]


def optional(flag: str, value: object) -> list[str]:
    return [] if value is None else words(flag, value)


def command(args: argparse.Namespace, verb: str, model: Path, *flags: object) -> list[str]:
    limits = optional("--threads", args.threads) + optional("--memory", args.memory)
    return words(args.rorqual, verb, model, "--device", args.device, *limits, *flags)


def records(line: list[str]) -> Iterator[dict[str, Any]]:
    """The lines of JSON that a program prints, as they come."""
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        yield from (json.loads(text) for text in process.stdout if text.startswith("{"))
    if process.returncode:
        raise ChildProcessError(f"{' '.join(line)} ended with status {process.returncode}")


def run(line: list[str], prompt: str) -> Run:
    with TemporaryFile("w+") as question, TemporaryFile("w+") as log:
        question.write(prompt)
        question.seek(0)
        began = time.perf_counter()
        with subprocess.Popen(line, stdin=question, stdout=subprocess.PIPE, stderr=log) as process:
            assert process.stdout
            first, waited = process.stdout.read(1), time.perf_counter() - began
            text = (first + process.stdout.read()).decode()
        log.seek(0)
        said = log.read()
    if process.returncode or not (closing := CLOSING_LINE.search(said)):
        sys.exit(f"{' '.join(line)} gave no speed:\n{said}")
    asked, reading, tokens, speed, per_round = map(float, closing.groups("0"))
    return Run(text, waited, int(asked), reading, int(tokens), speed, per_round)


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.{1 if value < 1000 else 0}f}"


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*names: str) -> None:
    row(*names)
    print("|---" * len(names) + "|", flush=True)
