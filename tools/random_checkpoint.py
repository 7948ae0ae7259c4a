"""Writes DeepSeek-V4 in its official layout, FP8 and FP4 safetensors, with random weights.

python tools/random_checkpoint.py FOLDER --config config.json --tokenizer tokenizer.json --layers 8

The shapes come from a release's config.json, so the folder is as fast as the release. It has no
drafter. Each tensor is a window into a pool of random values, so writing costs one copy. Layers
add less to the residual than the embedding does, which keeps logits finite and routing even.
Needs NumPy.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import math
import shutil
import struct
import sys
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Config = dict[str, Any]

# A prime count of values, so that no two rows of a matrix are the same.
POOL = 4_194_301
RESIDUAL_GAIN = 0.25
FP8_TILE, FP4_GROUP, E8M0_BIAS = 128, 32, 127
# The root mean squares of the values in `codes`.
FP8_SPREAD, FP4_SPREAD = 76.6, 2.9


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    values: NDArray[Any]  # Repeated as often as needed.

    def size(self) -> int:
        return math.prod(self.shape) * self.values.itemsize

    def pieces(self) -> Iterator[NDArray[Any]]:
        left = math.prod(self.shape)
        start = zlib.crc32(self.name.encode()) % (self.values.size // self.shape[-1] or 1)
        start *= self.shape[-1]
        while left:
            piece = self.values[start : start + left]
            yield piece
            left, start = left - piece.size, 0


@functools.cache
def normal(dtype: str, spread: float, mean: float) -> NDArray[Any]:
    values = np.random.default_rng(0).standard_normal(POOL if spread else 1 << 16, np.float32)
    values = values * np.float32(spread) + np.float32(mean)
    return (values.view(np.uint32) >> 16).astype(np.uint16) if dtype == "BF16" else values


@functools.cache
def codes(dtype: str) -> NDArray[np.uint8]:
    """Any two E2M1 values, or an E4M3 value of either sign from 1 to 240, so never a NaN."""
    random = np.random.default_rng(0).integers(256, size=POOL, dtype=np.uint8)
    return random if dtype == "I8" else (random & 0x80) | ((random & 0x3F) + 0x38)


@functools.cache
def exponents(spread: float) -> NDArray[np.uint8]:
    return np.full(1 << 18, E8M0_BIAS + round(math.log2(spread)), np.uint8)


def real(name: str, dtype: str, *shape: int, spread: float = 0, mean: float = 0) -> Tensor:
    return Tensor(name, dtype, shape, normal(dtype, spread, mean))


def norm(name: str, width: int) -> Tensor:
    return real(f"{name}.weight", "BF16", width, mean=1)


def bf16(name: str, rows: int, columns: int) -> Tensor:
    return real(f"{name}.weight", "BF16", rows, columns, spread=columns**-0.5)


def fp8(name: str, rows: int, columns: int, gain: float = 1) -> Iterator[Tensor]:
    yield Tensor(f"{name}.weight", "F8_E4M3", (rows, columns), codes("F8_E4M3"))
    tiles = (math.ceil(rows / FP8_TILE), math.ceil(columns / FP8_TILE))
    yield Tensor(f"{name}.scale", "F8_E8M0", tiles, exponents(gain / columns**0.5 / FP8_SPREAD))


def fp4(name: str, rows: int, columns: int, gain: float = 1) -> Iterator[Tensor]:
    yield Tensor(f"{name}.weight", "I8", (rows, columns // 2), codes("I8"))
    groups = (rows, columns // FP4_GROUP)
    yield Tensor(f"{name}.scale", "F8_E8M0", groups, exponents(gain / columns**0.5 / FP4_SPREAD))


def hyper_connection(name: str, config: Config, outputs: int, scales: int) -> Iterator[Tensor]:
    inputs = config["hc_mult"] * config["hidden_size"]
    yield real(f"{name}_fn", "F32", outputs, inputs, spread=inputs**-0.5)
    yield real(f"{name}_base", "F32", outputs)
    yield real(f"{name}_scale", "F32", scales, mean=0.25)


def compressor(name: str, hidden: int, head: int, ratio: int) -> Iterator[Tensor]:
    width = 2 * head if ratio == 4 else head  # Windows of four overlap.
    yield bf16(f"{name}.wkv", width, hidden)
    yield bf16(f"{name}.wgate", width, hidden)
    yield real(f"{name}.ape", "F32", ratio, width, spread=1)
    yield norm(f"{name}.norm", head)


def attention(name: str, config: Config, ratio: int) -> Iterator[Tensor]:
    hidden, rank, head = config["hidden_size"], config["q_lora_rank"], config["head_dim"]
    heads, groups = config["num_attention_heads"], config["o_groups"]
    yield real(f"{name}.attn_sink", "F32", heads)
    yield from fp8(f"{name}.wq_a", rank, hidden)
    yield norm(f"{name}.q_norm", rank)
    yield from fp8(f"{name}.wq_b", heads * head, rank)
    yield from fp8(f"{name}.wkv", head, hidden)
    yield norm(f"{name}.kv_norm", head)
    yield from fp8(f"{name}.wo_a", groups * config["o_lora_rank"], heads * head // groups)
    yield from fp8(f"{name}.wo_b", hidden, groups * config["o_lora_rank"], RESIDUAL_GAIN)
    if ratio:
        yield from compressor(f"{name}.compressor", hidden, head, ratio)
    if ratio == 4:
        heads, head = config["index_n_heads"], config["index_head_dim"]
        yield from compressor(f"{name}.indexer.compressor", hidden, head, ratio)
        yield from fp8(f"{name}.indexer.wq_b", heads * head, rank)
        yield bf16(f"{name}.indexer.weights_proj", heads, hidden)


def mixture(name: str, config: Config, layer: int) -> Iterator[Tensor]:
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    count, used = config["n_routed_experts"], config["num_experts_per_tok"]
    yield bf16(f"{name}.gate", count, hidden)
    if layer < config["num_hash_layers"]:
        scores = np.random.default_rng(layer).random((config["vocab_size"], count), np.float32)
        routes = scores.argpartition(used - 1)[:, :used].astype(np.int64)
        yield Tensor(f"{name}.gate.tid2eid", "I64", routes.shape, routes.ravel())
    else:
        yield real(f"{name}.gate.bias", "F32", count)
    routed = [(f"experts.{index}", fp4) for index in range(count)]
    for expert, matrix in [("shared_experts", fp8), *routed]:
        yield from matrix(f"{name}.{expert}.w1", width, hidden)
        yield from matrix(f"{name}.{expert}.w2", hidden, width, RESIDUAL_GAIN)
        yield from matrix(f"{name}.{expert}.w3", width, hidden)


def shards(config: Config) -> Iterator[list[Tensor]]:
    """One for the embedding, one for each layer and one for the head, as in the release."""
    hidden, vocabulary, streams = config["hidden_size"], config["vocab_size"], config["hc_mult"]
    yield [real("embed.weight", "BF16", vocabulary, hidden, spread=1)]
    for layer, ratio in enumerate(config["compress_ratios"]):
        name = f"layers.{layer}"
        tensors = [
            *attention(f"{name}.attn", config, ratio),
            *mixture(f"{name}.ffn", config, layer),
        ]
        for part in ["attn", "ffn"]:
            tensors += hyper_connection(f"{name}.hc_{part}", config, streams * (streams + 2), 3)
            tensors.append(norm(f"{name}.{part}_norm", hidden))
        yield tensors
    mixer = hyper_connection("hc_head", config, streams, 1)
    yield [*mixer, norm("norm", hidden), bf16("head", vocabulary, hidden)]


def write(path: Path, tensors: list[Tensor]) -> None:
    # Wide types go first and nothing is padded, so weights are as poorly aligned as real ones.
    tensors = sorted(
        tensors, key=lambda tensor: (-tensor.values.itemsize, tensor.dtype, tensor.name)
    )
    places = itertools.pairwise(itertools.accumulate(map(Tensor.size, tensors), initial=0))
    header = json.dumps({
        tensor.name: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": place}
        for tensor, place in zip(tensors, places, strict=True)
    }).encode()  # fmt: skip
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.writelines(piece.data for tensor in tensors for piece in tensor.pieces())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="is made, and must not exist")
    parser.add_argument("--config", type=Path, required=True, help="of V4-Flash or V4-Pro")
    parser.add_argument("--tokenizer", type=Path, help="is copied; `bench` needs none")
    parser.add_argument("--layers", type=int, help="keep the first N (default: all)")
    parser.add_argument("--experts", type=int, help="routed, in each layer (default: all)")
    args = parser.parse_args()

    config = json.loads(args.config.read_bytes())
    if config.get("model_type") != "deepseek_v4":
        parser.error(f"{args.config} is not the config.json of a DeepSeek-V4")
    layers = config["num_hidden_layers"] if args.layers is None else args.layers
    experts = config["n_routed_experts"] if args.experts is None else args.experts
    most, least = config["num_hidden_layers"], config["num_experts_per_tok"]
    if not 0 < layers <= most or experts < least:
        parser.error(f"give 1 to {most} layers, and {least} experts or more")
    config |= {
        "num_hidden_layers": layers,
        "num_hash_layers": min(config["num_hash_layers"], layers),
        "compress_ratios": config["compress_ratios"][:layers],
        "n_routed_experts": experts,
        "num_nextn_predict_layers": 0,
    }
    parts = list(shards(config))
    size = sum(tensor.size() for part in parts for tensor in part)
    names = [f"model-{index + 1:05}-of-{len(parts):05}.safetensors" for index in range(len(parts))]
    if shutil.disk_usage(args.folder.parent).free < size:
        sys.exit(f"{args.folder.parent} has no room for {size / 1e9:.1f} GB; use fewer layers")
    args.folder.mkdir()
    (args.folder / "config.json").write_text(json.dumps(config, indent=2))
    if args.tokenizer:
        shutil.copyfile(args.tokenizer, args.folder / "tokenizer.json")
    with ThreadPoolExecutor() as pool:
        list(pool.map(write, [args.folder / name for name in names], parts))
    print(f"{args.folder}: {layers} layers of {experts} experts, {size / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
