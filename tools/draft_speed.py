"""Times plain against drafted replies, in alternating runs, and prints a Markdown table."""

from __future__ import annotations

import argparse
import statistics
import sys
from pathlib import Path

import timing

MODULE = '''class Shelf:
    """Books that a small library lends."""

    def __init__(self):
        self.books = {}
        self.loans = {}

    def add(self, title, copies=1):
        self.books[title] = self.books.get(title, 0) + copies

    def lend(self, title, reader):
        if self.books.get(title, 0) == 0:
            raise ValueError(f"no copy of {title} is left")
        self.books[title] -= 1
        self.loans.setdefault(reader, []).append(title)

    def take_back(self, title, reader):
        self.loans[reader].remove(title)
        self.books[title] += 1

    def report(self):
        for reader, titles in sorted(self.loans.items()):
            print(reader, "has", ", ".join(titles) or "nothing")
'''

# The choice of depth must never be tuned on these.
PROMPTS = {
    "Rewriting a file": (
        f"Here is shelf.py:\n\n```python\n{MODULE}```\n\n"
        "Rename the class Shelf to Library, and write out the whole file again."
    ),
    "Free prose": "Write a long story about a lighthouse keeper who finds a letter on the beach.",
}


def run(args: argparse.Namespace, model: Path, prompt: str, draft: str) -> timing.Run:
    flags = ["--draft", draft, "--max-tokens", args.max_tokens]
    flags += ["--temperature", args.temperature, "--seed", 1]
    return timing.run(timing.command(args, "run", model, *flags), prompt)


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--passes", type=int, default=7, help="pairs of runs; medians are shown")
    args = parser.parse_args()

    timing.heading("Model", "Task", "Tokens", "Plain", "Drafted", "Tokens a round", "Ratio")
    for model in args.models:
        for task, prompt in PROMPTS.items():
            runs: dict[str, list[timing.Run]] = {"off": [], "auto": []}
            for index in range(args.passes):
                for draft in sorted(runs, reverse=index % 2 == 0):
                    runs[draft].append(run(args, model, prompt, draft))
            plain, drafted = runs["off"], runs["auto"]
            if len({one.text for one in plain + drafted}) > 1:
                sys.exit(f"{model}: the replies differ")
            # Neighbouring runs share the machine's mood, so their ratio is steadier than either.
            ratios = [b.speed / a.speed for a, b in zip(plain, drafted, strict=True)]
            speeds = [statistics.median(one.speed for one in side) for side in (plain, drafted)]
            per_round = statistics.median(one.per_round for one in drafted)
            figures = [*map(timing.figure, speeds), f"{per_round:.2f}"]
            timing.row(
                model.name, task, plain[0].tokens, *figures, f"{statistics.median(ratios):.2f}"
            )


if __name__ == "__main__":
    main()
