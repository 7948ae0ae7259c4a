"""Times Rorqual and llama.cpp on one GGUF file, in alternating runs, and prints a Markdown table."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

# The kind of test ("pp" or "tg"), its tokens and its depth.
Test = tuple[str, int, int]


def records(command: list[object]) -> list[dict[str, Any]]:
    words = [str(word) for word in command]
    done = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(words)} ended with status {done.returncode}")
    return [json.loads(line) for line in done.stdout.splitlines()]


def sizes(args: argparse.Namespace) -> list[object]:
    threads = ["-t", args.threads] if args.threads else []
    return ["-p", args.p, "-n", args.n, "-d", args.d, "-r", args.r, *threads]


def rorqual(args: argparse.Namespace) -> dict[Test, float]:
    command = [args.rorqual, "bench", args.model, "--device", args.device, "--json", *sizes(args)]
    return {
        (row["test"], row["tokens"], row["depth"]): row["tokens_per_second"]
        for row in records(command)
    }


def llama(args: argparse.Namespace) -> dict[Test, float]:
    # Its default batch is slower on a GPU.
    place = ["-ngl", 0] if args.device == "cpu" else ["-ngl", 99, "-b", 4096, "-ub", 2048]
    command = [args.llama_bench, "-m", args.model, "-fa", "on", "-o", "jsonl", *place, *sizes(args)]
    return {
        ("tg" if row["n_gen"] else "pp", row["n_gen"] or row["n_prompt"], row["n_depth"]): row["avg_ts"]
        for row in records(command)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-bench", type=Path, required=True, help="built for the same device")
    parser.add_argument("--rorqual", type=Path, default=Path("target/release/rorqual"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--passes", type=int, default=1, help="runs of each; the median is shown")
    for flag, default in [("-p", "512"), ("-n", "128"), ("-d", "0"), ("-r", "3")]:
        parser.add_argument(flag, default=default, help=f"as in both programs (default {default})")
    args = parser.parse_args()

    speeds: dict[Test, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for _ in range(args.passes):
        for side, engine in enumerate([rorqual, llama]):
            for test, speed in engine(args).items():
                speeds[test][side].append(speed)

    print("| Test | Depth | Rorqual | llama.cpp | Ratio |\n|---|---|---|---|---|")
    for (kind, tokens, depth), sides in speeds.items():
        ours, theirs = map(statistics.median, sides)
        print(f"| {kind}{tokens} | {depth} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
