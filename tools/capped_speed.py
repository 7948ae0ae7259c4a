"""Times decode in Rorqual and llama.cpp on a GGUF file that is larger than the memory allowed.

python tools/capped_speed.py MODEL.gguf --llama $LLAMA/build/bin --cap-gib 7 -- --repack 0

Each run has a memory cgroup of its own, below this process's, and starts with none of the file in
the page cache. The peak is the cgroup's, so it includes cached pages. It needs cgroup v1 and the
right to make a group. What follows `--` goes to llama-bench.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import side_by_side
import timing


@contextmanager
def capped_group(limit: int) -> Iterator[Path]:
    own = re.search(r"^\d+:memory:/(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    if not own:
        sys.exit("this process is in no memory cgroup of version 1")
    group = Path("/sys/fs/cgroup/memory", own[1], f"capped-speed-{os.getpid()}")
    group.mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(limit))
        yield group
    finally:
        group.rmdir()


def drop_from_cache(path: Path) -> None:
    with path.open("rb") as file:
        # Pages that are not yet written back would stay.
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(args: argparse.Namespace, engine: str, line: list[str], speed: str) -> None:
    """Prints a row with the field `speed` of the one result that `line` gives."""
    drop_from_cache(args.model)
    with capped_group(int(args.cap_gib * 2**30)) as group:
        enter = timing.words("sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs")
        [result] = timing.records(enter + line)
        peak = int((group / "memory.max_usage_in_bytes").read_text())
    timing.row(engine, f"{result[speed]:.2f}", f"{peak / 2**30:.2f}", f"{os.getloadavg()[0]:.1f}")


def main() -> None:
    parser = timing.parser(__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("flags", nargs="*", help="for llama-bench")
    add("--llama", type=Path, required=True, help="the folder of llama-bench")
    add("--cap-gib", type=float, required=True, help="the cgroup's limit")
    add("-n", type=int, default=64, help="decode steps (default 64)")
    add("-r", type=int, default=1, help="repeats in a run; their mean counts (default 1)")
    add("--passes", type=int, default=2, help="runs of each engine (default 2)")
    parser.set_defaults(n_cpu_moe=None)
    args = parser.parse_intermixed_args()
    sizes = ["-p", 0, "-n", args.n, "-r", args.r]
    ours = timing.command(args, "bench", args.model, "--json", *sizes)
    theirs = side_by_side.llama_command(args, "llama-bench", "-o", "jsonl", *sizes, *args.flags)
    timing.heading("Engine", f"tg{args.n}", "Peak, GiB", "Load")
    for _ in range(args.passes):
        measure(args, "Rorqual", ours, "tokens_per_second")
        measure(args, "llama.cpp", theirs, "avg_ts")


if __name__ == "__main__":
    main()
