"""Times Rorqual and llama.cpp on one GGUF file, in alternating runs, and prints a Markdown table.

python tools/side_by_side.py MODEL.gguf --llama $LLAMA/build/bin --device cuda \\
    -p 512,2048,4096 -n 128 -d 0,32768 --sequences 8,32

Each engine loads the model once for all prompts and decodes at all depths, and once more for
--sequences. To compare a card that is too small, give --memory and --n-cpu-moe. Each figure goes
to standard error as soon as it is known, and a run that fails leaves its cells empty.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import timing

# The prompt of each of several sequences that decode together.
BATCH_DEPTH = 256


class Case(NamedTuple):
    test: str
    depth: int
    sequences: int


Speeds = Iterator[tuple[Case, float]]


def rorqual(args: argparse.Namespace, *sizes: object) -> Speeds:
    line = timing.command(args, "bench", args.model, "--json", "-n", args.n, "-r", args.r, *sizes)
    for row in timing.records(line):
        case = Case(f"{row['test']}{row['tokens']}", row["depth"], row["sequences"])
        yield case, row["tokens_per_second"]


def llama_command(args: argparse.Namespace, program: str, *flags: object) -> list[str]:
    # Its default batch is slower on a GPU, and with no layers there it would still use one.
    # Each batch copies the CPU's experts to the card, so with those the longest is best.
    on_gpu = ["-ngl", 99, "-b", 4096, "-ub", 4096 if args.n_cpu_moe else 2048]
    place = ["-ngl", 0, "-dev", "none"] if args.device == "cpu" else on_gpu
    limits = timing.optional("-t", args.threads) + timing.optional("-ncmoe", args.n_cpu_moe)
    path = args.llama.absolute() / program
    return timing.words(path, "-m", args.model, "-fa", "on", *place, *limits, *flags)


def llama_single(args: argparse.Namespace) -> Speeds:
    flags = ["-o", "jsonl", "-p", args.p, "-n", args.n, "-d", args.d, "-r", args.r]
    for row in timing.records(llama_command(args, "llama-bench", *flags)):
        name = f"tg{row['n_gen']}" if row["n_gen"] else f"pp{row['n_prompt']}"
        yield Case(name, row["n_depth"], 1), row["avg_ts"]


def llama_batched(args: argparse.Namespace) -> Speeds:
    """This program has no repeats, and silently skips what its context cannot hold."""
    flags = ["--output-format", "jsonl", "-fit", "off", "-npp", BATCH_DEPTH, "-ntg", args.n]
    flags += ["-npl", args.sequences, "-c", max(args.sequences) * (BATCH_DEPTH + max(args.n))]
    for row in timing.records(llama_command(args, "llama-batched-bench", *flags)):
        yield Case(f"tg{row['tg']}", row["pp"], row["pl"]), row["speed_tg"]


def runs(args: argparse.Namespace) -> Iterator[tuple[str, Speeds]]:
    for _ in range(args.passes):
        yield "Rorqual", rorqual(args, "-p", args.p, "-d", args.d)
        yield "llama.cpp", llama_single(args)
        if args.sequences:
            yield (
                "Rorqual",
                rorqual(args, "-p", 0, "-d", BATCH_DEPTH, "--sequences", args.sequences),
            )
            yield "llama.cpp", llama_batched(args)


def print_table(file: str, speeds: dict[Case, dict[str, list[float]]]) -> None:
    timing.heading("File", "Test", "Depth", "Sequences", "Rorqual", "llama.cpp", "Ratio")
    for index, (case, sides) in enumerate(speeds.items()):
        medians = {engine: statistics.median(passes) for engine, passes in sides.items()}
        ours, theirs = medians.get("Rorqual"), medians.get("llama.cpp")
        ratio = f"{ours / theirs:.2f}" if ours and theirs else ""
        cells = [case.test, f"{case.depth:,}", case.sequences, *map(timing.figure, [ours, theirs])]
        timing.row("" if index else file, *cells, ratio)


def arguments() -> argparse.Namespace:
    parser = timing.parser(__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--llama", type=Path, required=True, help="the folder of llama-bench, built for the device")
    add(
        "--n-cpu-moe", type=int, metavar="N", help="layers whose experts llama.cpp keeps on the CPU"
    )
    add("-p", type=timing.counts, default="512", help="prompt lengths (default 512; 0: none)")
    add("-n", type=timing.counts, default="128", help="decode steps (default 128; 0: none)")
    add("-d", type=timing.counts, default="0", help="depths at which to time both (default 0)")
    add(
        "--sequences", type=timing.counts, help=f"counts to decode together, at depth {BATCH_DEPTH}"
    )
    add("-r", type=int, default=3, help="repeats in a run; their mean counts (default 3)")
    add("--passes", type=int, default=1, help="runs of each engine; the median is shown")
    add("--name", help="for the table (default: the file's)")
    add("--jsonl", type=Path, default=os.devnull, help="a file to append each figure to")
    args = parser.parse_args()
    if args.sequences and not all(args.n):
        parser.error("--sequences needs decode steps; give -n above 0")
    return args


def main() -> None:
    args = arguments()
    file, failed = args.name or args.model.name, False
    settings = {key: vars(args)[key] for key in ["device", "threads", "memory", "n_cpu_moe"]}
    speeds: dict[Case, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with args.jsonl.open("a") as log:
        for engine, results in runs(args):
            try:
                for case, speed in results:
                    speeds[case][engine].append(speed)
                    record = {"file": file, "engine": engine, **case._asdict(), **settings}
                    print(json.dumps(record | {"tokens_per_second": speed}), file=log, flush=True)
                    where = f"{case.test} at {case.depth} x {case.sequences}"
                    print(f"{engine} {where}: {speed:.1f}", file=sys.stderr)
            except OSError as failure:
                print(f"{engine} failed: {failure}", file=sys.stderr)
                failed = True
    print_table(file, speeds)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
