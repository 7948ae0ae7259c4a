"""Measure how far Rorqual's logits are from a baseline, beside llama.cpp's on the same file.

Prints a Markdown table of mean KL divergences, and exits with status 1 if Rorqual's is more
than the allowed multiple of llama.cpp's. docs/accuracy.md has the method and the commands.
"""

import argparse
import hashlib
import json
import pydoc_data.topics
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.floating]

RANDOM_TOKENS = 129_280  # DeepSeek's vocabulary. Qwen's is larger.


def log_softmax(row: Logits) -> NDArray[np.float64]:
    shifted = row.astype(np.float64) - float(row.max())
    return shifted - float(np.log(np.exp(shifted).sum()))


def divergence(baseline: Logits, logits: Logits) -> float:
    """The mean over positions of KL(baseline || logits), in nats."""
    pairs = zip(map(log_softmax, baseline), map(log_softmax, logits), strict=True)
    return float(np.mean([np.exp(p) @ (p - q) for p, q in pairs]))


@dataclass
class Sources:
    """Gets the logits of one list of tokens from each program."""

    args: argparse.Namespace
    tokens: list[int]

    def cached(self, key: list[object], compute: Callable[[], Logits]) -> Logits:
        """Keeps slow results. A file in the key stands for its path and its last change."""
        key = [(p.resolve(), p.stat().st_mtime) if isinstance(p, Path) else p for p in key]
        digest = hashlib.sha256(repr([key, self.tokens]).encode()).hexdigest()
        path: Path = self.args.cache / f"logits-{digest[:16]}.npy"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial.npy")
            np.save(partial, compute())
            partial.rename(path)
        logits: Logits = np.load(path, mmap_mode="r")
        return logits

    def piped(self, *command: object) -> Logits:
        ids = " ".join(map(str, self.tokens)).encode()
        output = run(list(command), ids)
        return np.frombuffer(output, np.float32).reshape(len(self.tokens), -1)

    def transformers(self, name: str) -> Logits:
        def compute() -> Logits:
            import torch
            from transformers import AutoModelForCausalLM

            model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            with torch.no_grad():
                return np.asarray(model(torch.tensor([self.tokens])).logits[0].numpy())

        return self.cached(["transformers", name], compute)

    def reference(self, model: Path, caches: str) -> Logits:
        key = ["reference", model, caches]
        return self.cached(key, lambda: self.piped(self.args.reference, model, caches))

    def llama(self, model: Path, chunk: int) -> Logits:
        command = [self.args.llama, model, chunk]
        return self.cached(command, lambda: self.piped(*command))

    def rorqual(self, model: Path | str, chunk: int, precision: str = "fast") -> Logits:
        with tempfile.TemporaryDirectory() as folder:
            ids, out = Path(folder, "ids.json"), Path(folder, "logits.npy")
            ids.write_text(json.dumps(self.tokens))
            options = ["--device", self.args.device, "--precision", precision, "--chunks", chunk]
            run([self.args.rorqual, "logits", model, "--tokens", ids, "--out", out, *options])
            logits: Logits = np.load(out)
            return logits

    def phases(self) -> list[tuple[str, int]]:
        return [("prompt", len(self.tokens)), ("decode", 1)]


def run(command: list[object], given: bytes = b"") -> bytes:
    words = [str(word) for word in command]
    done = subprocess.run(words, input=given, capture_output=True, check=False)
    if done.returncode:
        log = done.stderr.decode(errors="replace")[-2000:]
        sys.exit(f"{' '.join(words)} ended with status {done.returncode}:\n{log}")
    return done.stdout


@dataclass
class Row:
    weights: str
    path: str
    ours: float
    theirs: float | None = None


def compare(
    sources: Sources, file: Path, ours: Logits, theirs: Callable[[], Logits]
) -> Iterator[Row]:
    """Both engines on one file, each against its own baseline."""
    for phase, chunk in sources.phases():
        row = Row(file.name, phase, divergence(ours, sources.rorqual(file, chunk)))
        if sources.args.llama:
            row.theirs = divergence(theirs(), sources.llama(file, chunk))
        yield row


def real_text(name: str, count: int) -> list[int]:
    """The start of the execution model in Python's language reference, which Python carries."""
    from transformers import AutoTokenizer

    paragraphs = pydoc_data.topics.topics["execmodel"].split("\n\n")
    text = "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    return list(AutoTokenizer.from_pretrained(name).encode(text)[:count])


def against_transformers(args: argparse.Namespace) -> Iterator[Row]:
    sources = Sources(args, real_text(args.name, args.tokens))
    baseline = sources.transformers(args.name)
    exact = sources.rorqual(args.name, args.tokens, "exact")
    yield Row("safetensors", "exact", divergence(baseline, exact))
    for phase, chunk in sources.phases():
        yield Row("safetensors", phase, divergence(baseline, sources.rorqual(args.name, chunk)))
    for file in args.files:
        yield from compare(sources, file, baseline, lambda: baseline)


def against_reference(args: argparse.Namespace) -> Iterator[Row]:
    sources = Sources(args, random.Random(0).choices(range(RANDOM_TOKENS), k=args.tokens))
    # llama.cpp does not round its caches as DeepSeek does, so its baseline must not either.
    rounded, exact = (sources.reference(args.file, caches) for caches in ("fast", "exact"))
    ours = sources.rorqual(args.file, args.tokens, "exact")
    yield Row(args.file.name, "exact", divergence(exact, ours))
    yield from compare(sources, args.file, rounded, lambda: exact)


def arguments() -> argparse.Namespace:
    release = Path("target/release")
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--device", default="cpu")
    shared.add_argument("--tokens", type=int, default=512)
    shared.add_argument("--rorqual", default=release / "rorqual")
    shared.add_argument("--llama", help="llama_logits; without it, nothing is judged")
    shared.add_argument("--cache", type=Path, default=Path("target/agreement"))

    parser = argparse.ArgumentParser(description=__doc__)
    baselines = parser.add_subparsers(required=True)
    real = baselines.add_parser("transformers", parents=[shared], help="a trained model, real text")
    real.add_argument("name", help="its Hugging Face name")
    real.add_argument("files", type=Path, nargs="*", help="GGUF files of the same model")
    real.set_defaults(rows=against_transformers, allowed=1.5)
    own = baselines.add_parser("reference", parents=[shared], help="a GGUF file, random tokens")
    own.add_argument("file", type=Path)
    own.add_argument("--reference", type=Path, default=release / "examples/reference_logits")
    own.set_defaults(rows=against_reference, allowed=2.0)
    return parser.parse_args()


def main() -> None:
    args = arguments()
    print("| Weights | Path | Rorqual | llama.cpp | Ratio |\n|---|---|---|---|---|")
    passed = True
    for row in args.rows(args):
        peer = " | "
        if row.theirs is not None:
            peer = f"{row.theirs:.2e} | {row.ours / row.theirs:.2f}"
            passed &= row.ours <= args.allowed * row.theirs
        print(f"| {row.weights} | {row.path} | {row.ours:.2e} | {peer} |", flush=True)
    if not passed:
        sys.exit(f"Rorqual is more than {args.allowed} times as far off as llama.cpp")


if __name__ == "__main__":
    main()
