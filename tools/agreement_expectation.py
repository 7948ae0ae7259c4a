"""Print what transformers, in f32, and llama.cpp make of a short text under SmolLM2.

python tools/agreement_expectation.py smollm2-bf16.gguf --llama target/llama_logits \
    > crates/rorqual/tests/product/agreement.json
"""

import argparse
import json
from pathlib import Path

import numpy as np
from agreement import Logits, Sources, divergence, log_softmax
from numpy.typing import NDArray
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIKELIEST = 8
TEXT = (
    "Rorquals are the largest group of baleen whales. They feed by lunging at a swarm of krill"
    " with open jaws, while the pleats of the throat stretch to hold the water. The blue whale,"
    " which can be 30 metres long, is the heaviest animal alive."
)


def coarse(logits: Logits, ids: NDArray[np.intp]) -> NDArray[np.float64]:
    """The probabilities of `ids` at each position, and then that of all other tokens together."""
    listed = np.exp(np.take_along_axis(np.array([log_softmax(row) for row in logits]), ids, 1))
    return np.hstack([listed, 1 - listed.sum(axis=1, keepdims=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the model as a BF16 GGUF")
    parser.add_argument("--llama", required=True)
    parser.add_argument("--cache", type=Path, default=Path("target/agreement"))
    args = parser.parse_args()

    sources = Sources(args, list(AutoTokenizer.from_pretrained(MODEL).encode(TEXT)))
    baseline = sources.transformers(MODEL)
    ids = np.argsort(-baseline, axis=1)[:, :LIKELIEST]
    ours = coarse(baseline, ids)
    theirs = coarse(sources.llama(args.file, len(sources.tokens)), ids)
    expectation = {
        "model": MODEL,
        "tokens": sources.tokens,
        "llama_cpp_divergence": divergence(np.log(ours), np.log(theirs)),
        "likeliest": [
            [(int(token), float(f"{chance:.7g}")) for token, chance in zip(*row, strict=True)]
            for row in zip(ids, ours[:, :-1], strict=True)
        ],
    }
    print(json.dumps(expectation, separators=(",", ":")))


if __name__ == "__main__":
    main()
