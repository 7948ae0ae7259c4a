#!/usr/bin/env python3
"""Have other programs convert and quantise the tiny models, and compare logits on their files.

Each program runs the file that it wrote, in f32, and Rorqual runs it at --precision exact. Prints
the largest relative error of a row for each file, and exits with status 1 if one is above 1e-4.
docs/models.md has the commands.
"""

from __future__ import annotations

import argparse
import importlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from writers import Bench, Written

LIMIT = 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "writers", nargs="+", choices=["llama_cpp", "transformers", "mlx_lm", "mlx_vlm"]
    )
    parser.add_argument("--rorqual", default="target/release/rorqual")
    parser.add_argument("--tiny", type=Path, required=True, help="the tiny models, as written")
    parser.add_argument("--tokens", type=int, default=300)
    parser.add_argument("--llama-source", type=Path, help="llama.cpp's source, with the converter")
    parser.add_argument("--llama-quantize")
    parser.add_argument("--llama-logits", help="built from tools/llama_logits.cpp")
    args = parser.parse_args()
    errors = []
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args, Path(scratch))
        for writer in args.writers:
            # Each needs large packages of its own.
            module = importlib.import_module(f"writers.by_{writer}")
            files: Callable[[Bench], Iterator[Written]] = module.files
            for written in files(bench):
                error, formats = bench.error(written)
                print(f"| {writer} | {written.title} | {formats} | {error:.1e} |", flush=True)
                errors.append(error)
    if not all(error <= LIMIT for error in errors):
        sys.exit(f"some errors are above {LIMIT}")


if __name__ == "__main__":
    main()
