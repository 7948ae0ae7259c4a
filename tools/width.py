"""Times a model through the engine, `serve` and `run`, at sizes that nothing was tuned for.

python tools/width.py MODEL --device cuda

It prints rows of Markdown as they are measured: start-up, prompts, several sequences, replies held
to a grammar, and tokenising. Drafting is off. The model needs a chat format and its real
tokenizer, but its weights may be random: see random_checkpoint.py.
"""

from __future__ import annotations

import argparse
import bisect
import contextlib
import json
import random
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import timing
from server_speed import FIRST_ID, Server, speeds

PAGES = sorted(Path(__file__).parent.parent.glob("docs/*.md"))
WORDS = sorted({word for page in PAGES for word in page.read_text().split()})
# Room for a chat's format and its tools.
FRAME_TOKENS = 1024

RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "kind": {"enum": ["file", "folder", "link"]},
        "size": {"type": "integer", "minimum": 0, "maximum": 99999},
    },
    "required": ["name", "kind", "size"],
    "additionalProperties": False,
}
# Too long to finish, and with no value that random weights could stay in for ever.
RECORDS = {"type": "array", "items": RECORD, "minItems": 100}
TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
GRAMMARS: dict[str, dict[str, Any]] = {
    "free": {"ignore_eos": True},
    "JSON schema": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": RECORDS}}
    },
    "tool call": {
        "tools": [{"type": "function", "function": {"name": "write", "parameters": TEXT}}],
        "tool_choice": "required",
    },
}


def report(through: str, case: str, value: float, unit: str = "tokens/s") -> None:
    timing.row(through, case, f"{value:.2f}" if unit == "s" else timing.figure(value), unit)


def chat(text: str) -> dict[str, Any]:
    messages = [{"role": "user", "content": text}]
    return {"model": "any", "messages": messages, "thinking": {"type": "disabled"}}


def count(server: Server, text: str) -> int:
    return int(json.load(server.post("/v1/messages/count_tokens", chat(text)))["input_tokens"])


def question(server: Server, tokens: int) -> str:
    """Words that no cache has seen, which make a prompt of `tokens` or the least above that."""
    text = " ".join(random.choices(WORDS, k=tokens))
    return text[
        : bisect.bisect_left(range(len(text)), tokens, 1, key=lambda end: count(server, text[:end]))
    ]


def ask(server: Server, text: str, tokens: int, settings: dict[str, Any]) -> dict[str, Any]:
    """The usage of one sampled reply, with the `seconds` that it took."""
    request = chat(text) | {"max_tokens": tokens, "temperature": 1} | settings
    began = time.perf_counter()
    usage: dict[str, Any] = json.load(server.post("/v1/chat/completions", request))["usage"]
    return usage | {"seconds": time.perf_counter() - began}


def replier(args: argparse.Namespace, verb: str, *flags: object) -> list[str]:
    reply = args.tokens + FRAME_TOKENS
    context = max(max(args.prompts) + reply, max(args.sequences) * reply)
    return timing.command(args, verb, args.model, "--draft", "off", "--context", context, *flags)


@contextlib.contextmanager
def serving(args: argparse.Namespace) -> Iterator[Server]:
    line = replier(args, "serve", "--port", 0)
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            log = ""
            while not (found := re.search(r"listening on http://(\S+)\n", log)):
                log += (said := process.stderr.readline())
                if not said:
                    sys.exit(log)
            # A full pipe would stop the server.
            threading.Thread(target=process.stderr.read).start()
            yield Server(found[1], temperature=0)
        finally:
            process.terminate()


def time_engine(args: argparse.Namespace) -> None:
    sizes = ["-p", args.prompts, "-n", args.tokens, "--sequences", args.sequences]
    line = timing.command(args, "bench", args.model, "--json", "-r", args.repeats, *sizes)
    for row in timing.records(line):
        case = (
            f"Prompt of {row['tokens']:,}"
            if row["test"] == "pp"
            else f"{row['sequences']} decoding"
        )
        report("engine", case, row["tokens_per_second"])


def time_requests(args: argparse.Namespace, server: Server) -> None:
    for size in args.prompts:
        usages = [ask(server, question(server, size), 1, {}) for _ in range(args.repeats)]
        speed = statistics.median(usage["prompt_tokens"] / usage["seconds"] for usage in usages)
        report("serve", f"Prompt of {usages[0]['prompt_tokens']:,}", speed)
    for streams in args.sequences:
        prompts = [random.choices(range(FIRST_ID, 32_000), k=8) for _ in range(streams)]
        speeds(server, prompts, min(args.tokens, 16))
        report("serve", f"{streams} decoding", speeds(server, prompts, args.tokens)[0])
    for streams in sorted({1, max(args.sequences)}):
        for name, settings in GRAMMARS.items():
            report(
                "serve", f"{streams} sampling, {name}", sampling(args, server, streams, settings)
            )
    text = " ".join(random.choices(WORDS, k=10**6)).encode()[: 10**6].decode(errors="ignore")
    began = time.perf_counter()
    count(server, text)
    report("serve", "Tokenising 1 MB", time.perf_counter() - began, "s")


def sampling(
    args: argparse.Namespace, server: Server, streams: int, settings: dict[str, Any]
) -> float:
    """Tokens a second of like requests at once. A first round leaves their prompt in the cache."""
    with ThreadPoolExecutor(streams) as pool:
        for tokens in [2, args.tokens]:
            jobs = [
                pool.submit(ask, server, "List files.", tokens, settings) for _ in range(streams)
            ]
            usages = [job.result() for job in jobs]
    seconds = max(usage["timings"]["decode_ms"] for usage in usages) / 1000
    return float(sum(usage["completion_tokens"] - 1 for usage in usages) / seconds)


def time_runs(args: argparse.Namespace, questions: list[str]) -> None:
    for index, text in enumerate(questions):
        flags = ["--no-think", "--temperature", 0, "--max-tokens", 1 if index else args.tokens]
        run = timing.run(replier(args, "run", *flags), text)
        report("run", f"Prompt of {run.prompt_tokens:,}", run.prompt_speed)
        if not index:
            report("run", "Start to first token", run.seconds_to_text, "s")
            report("run", "1 decoding", run.speed)


def main() -> None:
    parser = timing.parser(__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--prompts", type=timing.counts, default="17,100,700,30000", help="default %(default)s")
    add("--sequences", type=timing.counts, default="1,3,13", help="default %(default)s")
    add("--tokens", type=int, default=200, help="in each reply (default %(default)s)")
    add("--repeats", type=int, default=3, help="of prompts, but for `run` (default %(default)s)")
    args = parser.parse_args()

    timing.heading("Through", "Case", "Figure", "Unit")
    began = time.perf_counter()
    with serving(args) as server:
        ask(server, "Hi", 1, {})
        report("serve", "Start to first token", time.perf_counter() - began, "s")
        time_requests(args, server)
        questions = [question(server, size) for size in args.prompts]
    time_runs(args, questions)
    time_engine(args)


if __name__ == "__main__":
    main()
