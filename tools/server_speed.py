"""Time a running server through /v1/completions, with token ids. Needs only Python itself.

rorqual serve MODEL --context 110000 &
python tools/server_speed.py

It prints the speed of several streams at once, and then the time to the first token of a long
prompt that has just been added to or edited. Prompts are random and differ between streams.
"""

import argparse
import http.client
import json
import os
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

# Below these are the special tokens of most vocabularies.
FIRST_ID = 3


@dataclass
class Reply:
    sent: float
    arrivals: list[float]
    tokens: list[int]
    cached: int

    def wait_ms(self) -> float:
        return (self.arrivals[0] - self.sent) * 1000


@dataclass
class Server:
    address: str
    temperature: float

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(self.address, timeout=3600)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            try:
                connection = self.connect()
                connection.request("GET", "/health")
                if connection.getresponse().status == 200:
                    return
            except ConnectionError:
                pass
            if time.monotonic() > deadline:
                sys.exit(f"no server is ready at {self.address}")
            time.sleep(0.2)

    def post(self, path: str, request: dict[str, Any]) -> http.client.HTTPResponse:
        key = os.environ.get("RORQUAL_API_KEY", "none")
        headers = {"Authorization": f"Bearer {key}", "Connection": "close"}
        connection = self.connect()
        connection.request("POST", path, json.dumps(request).encode(), headers)
        response = connection.getresponse()
        if response.status != 200:
            sys.exit(f"{response.status}: {response.read().decode()}")
        return response

    def complete(self, prompt: list[int], tokens: int) -> Reply:
        request = {
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": self.temperature,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream": True,
        }
        reply = Reply(time.perf_counter(), [], [], 0)
        for line in self.post("/v1/completions", request):
            if line.startswith(b"data: {"):
                now, chunk = time.perf_counter(), json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    sys.exit(chunk["error"]["message"])
                for choice in chunk["choices"]:
                    reply.tokens += choice["token_ids"]
                    reply.arrivals += [now] * len(choice["token_ids"])
                if usage := chunk.get("usage"):
                    reply.cached = usage["prompt_tokens_details"]["cached_tokens"]
        if len(reply.tokens) != tokens:
            sys.exit(f"{len(reply.tokens)} tokens came instead of {tokens}; raise --context")
        return reply


def speeds(server: Server, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
    """Tokens a second while all streams decode, and from the first request to the last token."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: server.complete(prompt, tokens), prompts))
    arrivals = [arrival for reply in replies for arrival in reply.arrivals]
    overall = len(arrivals) / (max(arrivals) - min(reply.sent for reply in replies))
    start = max(reply.arrivals[0] for reply in replies)
    end = min(reply.arrivals[-1] for reply in replies)
    if end <= start:
        return float("nan"), overall
    return sum(start < arrival <= end for arrival in arrivals) / (end - start), overall


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    parser.add_argument("--streams", type=int, nargs="*", default=[1, 8, 32])
    parser.add_argument("--prompt", type=int, default=32, help="tokens in each stream's prompt")
    parser.add_argument("--tokens", type=int, default=256, help="tokens in each stream's reply")
    parser.add_argument("--depth", type=int, default=100_000, help="cached tokens (0: skip)")
    parser.add_argument("--change", type=int, default=100, help="tokens added or edited")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--vocabulary", type=int, default=32_000, help="ids are below this")
    parser.add_argument("--wait", type=float, default=600, help="seconds for the model to load")
    args = parser.parse_args()
    server = Server(urlsplit(args.url).netloc, args.temperature)
    server.wait(args.wait)

    # Unseeded, so that a second run does not find its prompts cached.
    def ids(count: int) -> list[int]:
        return random.choices(range(FIRST_ID, args.vocabulary), k=count)

    for streams in args.streams:
        speeds(server, [ids(args.prompt) for _ in range(streams)], min(args.tokens, 16))
        runs = [
            speeds(server, [ids(args.prompt) for _ in range(streams)], args.tokens)
            for _ in range(args.repeats)
        ]
        decoding, overall = (statistics.median(column) for column in zip(*runs, strict=True))
        print(
            f"{streams:3} streams: {decoding:7.1f} tokens/s while all decode,"
            f" {overall:7.1f} with their prompts",
            flush=True,
        )
    if not args.depth:
        return

    def report(what: str, replies: list[Reply]) -> None:
        waits = ", ".join(f"{reply.wait_ms():.0f} ms ({reply.cached} cached)" for reply in replies)
        print(f"first token, {what}: {waits}", flush=True)

    prompt = ids(args.depth)
    report(f"{args.depth} tokens cold", [server.complete(prompt, 2)])
    added = []
    for _ in range(args.repeats):
        prompt += ids(args.change)
        added.append(server.complete(prompt, 2))
    report(f"{args.change} tokens added", added)
    # The cut is where no earlier prompt ended.
    kept = prompt[: args.depth - args.change]
    edited = [server.complete(kept + ids(args.change), 2) for _ in range(args.repeats)]
    report(f"last {args.change} tokens edited", edited)


if __name__ == "__main__":
    main()
