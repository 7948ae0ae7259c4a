#!/usr/bin/env python3
"""Describe the tiny test models, and record the logits that transformers gives for them.

Needs numpy, torch, accelerate and transformers 5.27 or later. For each model it writes, under
crates/tiny/models, a config, a list of tensors, some tokens and their logits. The weights are not
kept: crates/tiny/src/recipe.rs draws the same ones from the list and the config's seed.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from safetensors.torch import save_file

MODELS = Path(__file__).resolve().parent.parent / "crates/tiny/models"
TOKENS = 300  # Past two groups of 128, and past a page of 256.
# A top-k choice must be this clear, as a share of the spread of its scores, so that no order of
# summation can change it.
MARGIN = 5e-5

Config = dict[str, Any]

V4: Config = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "max_position_embeddings": 4096,
    "num_key_value_heads": 1,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "scoring_func": "sqrtsoftplus",
    "hc_mult": 4,
    "rope_theta": 900,
    "compress_rope_theta": 5000,
    "rope_scaling": {
        "type": "yarn", "factor": 16, "original_max_position_embeddings": 256,
        "beta_fast": 24, "beta_slow": 2,
    },
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128],
    },
}  # fmt: skip

# Within a model all sizes differ, so that none can stand in for another.
CONFIGS: dict[str, Config] = {
    "flash": V4 | {
        "vocab_size": 61, "hidden_size": 256, "num_hidden_layers": 4,
        "compress_ratios": [0, 4, 128, 4, 0], "num_hash_layers": 1,
        "num_attention_heads": 8, "head_dim": 192, "qk_rope_head_dim": 64, "q_lora_rank": 384,
        "o_groups": 2, "o_lora_rank": 320, "sliding_window": 20,
        "index_n_heads": 10, "index_head_dim": 128, "index_topk": 12,
        "n_routed_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 96,
        "routed_scaling_factor": 1.5, "swiglu_limit": 1.25, "expert_dtype": "fp4",
        "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "rms_norm_eps": 1e-6,
    },
    # Few Sinkhorn rounds and large epsilons, so that a mix-up among them shows.
    "pro": V4 | {
        "vocab_size": 53, "hidden_size": 128, "num_hidden_layers": 4,
        "compress_ratios": [128, 128, 4, 128, 0], "num_hash_layers": 2,
        "num_attention_heads": 6, "head_dim": 96, "qk_rope_head_dim": 32, "q_lora_rank": 160,
        "o_groups": 3, "o_lora_rank": 224, "sliding_window": 27,
        "index_n_heads": 14, "index_head_dim": 64, "index_topk": 19,
        "n_routed_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 256,
        "routed_scaling_factor": 2.5, "swiglu_limit": 0.75, "expert_dtype": "fp8",
        "hc_sinkhorn_iters": 3, "hc_eps": 3e-3, "rms_norm_eps": 1e-2,
    },
    "llama": {
        "architectures": ["LlamaForCausalLM"], "model_type": "llama",
        "vocab_size": 47, "hidden_size": 96, "num_hidden_layers": 3, "intermediate_size": 160,
        "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 64,
        "max_position_embeddings": 1024, "rope_theta": 700, "rms_norm_eps": 1e-3,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 128,
            "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        },
        "tie_word_embeddings": True,
    },
    "granite": {
        "architectures": ["GraniteMoeForCausalLM"], "model_type": "granitemoe",
        "vocab_size": 43, "hidden_size": 192, "num_hidden_layers": 2, "intermediate_size": 160,
        "num_attention_heads": 6, "num_key_value_heads": 3,
        "num_local_experts": 9, "num_experts_per_tok": 4,
        "max_position_embeddings": 1024, "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 3000.0},
        "embedding_multiplier": 1.75, "attention_multiplier": 0.3, "residual_multiplier": 0.6,
        "logits_scaling": 2.5, "tie_word_embeddings": False,
    },
}  # fmt: skip

E4M3_RMS, E2M1_RMS = 100.0, 2.9  # Over all codes.


@dataclass(frozen=True)
class Line:
    """Tensors whose values are uniform from `low` to `high`, or whose codes are."""

    name: str  # `{0..N}` stands for each of those numbers.
    dtype: str
    shape: tuple[int, ...]
    low: float
    high: float

    def __str__(self) -> str:
        shape = ",".join(map(str, self.shape))
        return f"{self.name}\t{self.dtype}\t{shape}\t{self.low}\t{self.high}\n"

    def names(self) -> list[str]:
        if many := re.search(r"\{0\.\.(\d+)\}", self.name):
            return [self.name.replace(many[0], str(n)) for n in range(int(many[1]) + 1)]
        return [self.name]


@dataclass
class Recipe:
    lines: list[Line] = field(default_factory=list)

    def add(self, name: str, dtype: str, shape: tuple[int, ...], low: float, high: float) -> None:
        self.lines.append(Line(name, dtype, shape, round(low, 6), round(high, 6)))

    def norm(self, name: str, width: int) -> None:
        self.add(f"{name}.weight", "BF16", (width,), 0.5, 1.5)

    def matrix(self, name: str, kind: str, *shape: int) -> None:
        """A matrix that about keeps the size of its input."""
        rows, columns = shape[-2:]
        spread = columns**-0.5
        tiles = (math.ceil(rows / 128), math.ceil(columns / 128))
        weight, scale = f"{name}.weight", f"{name}.scale"
        if kind == "FP4":
            exponent = 127 + round(math.log2(spread / E2M1_RMS))
            self.add(weight, "I8", (rows, columns // 2), 0, 256)
            self.add(scale, "F8_E8M0", (rows, columns // 32), exponent - 1, exponent + 2)
        elif kind == "FP8":
            exponent = 127 + round(math.log2(spread / E4M3_RMS))
            self.add(weight, "F8_E4M3", shape, 0, 254)
            self.add(scale, "F8_E8M0", tiles, exponent - 1, exponent + 2)
        elif kind == "FP8_F32":
            self.add(weight, "F8_E4M3", shape, 0, 254)
            self.add(scale, "F32", tiles, 0.5 * spread / E4M3_RMS, 1.5 * spread / E4M3_RMS)
        else:
            self.add(weight, kind, shape, -spread * math.sqrt(3), spread * math.sqrt(3))


def hyper_connection(r: Recipe, name: str, hidden: int, outputs: int, scales: int) -> None:
    r.add(f"{name}_fn", "F32", (outputs, 4 * hidden), -(hidden**-0.5), hidden**-0.5)
    r.add(f"{name}_base", "F32", (outputs,), -1.5, 1.5)
    r.add(f"{name}_scale", "F32", (scales,), 0.4, 1.4)


def compressor(r: Recipe, owner: str, hidden: int, width: int, ratio: int) -> None:
    channels = 2 * width if ratio == 4 else width
    r.matrix(f"{owner}.compressor.wkv", "BF16", channels, hidden)
    r.matrix(f"{owner}.compressor.wgate", "BF16", channels, hidden)
    r.add(f"{owner}.compressor.ape", "F32", (ratio, channels), -1.5, 1.5)
    r.norm(f"{owner}.compressor.norm", width)


def deepseek_v4(r: Recipe, c: Config) -> None:
    hidden, vocab, rank = c["hidden_size"], c["vocab_size"], c["q_lora_rank"]
    heads, head, groups = c["num_attention_heads"], c["head_dim"], c["o_groups"]
    experts, width = c["n_routed_experts"], c["moe_intermediate_size"]
    # The second is how the Base releases keep their experts.
    dense, routed = ("FP8", "FP4") if c["expert_dtype"] == "fp4" else ("F16", "FP8_F32")
    r.add("embed.weight", "BF16", (vocab, hidden), -1.5, 1.5)
    r.matrix("head", "BF16", vocab, hidden)
    r.norm("norm", hidden)
    hyper_connection(r, "hc_head", hidden, 4, 1)
    for index in range(c["num_hidden_layers"]):
        layer, ratio = f"layers.{index}", c["compress_ratios"][index]
        attn, ffn = f"{layer}.attn", f"{layer}.ffn"
        for sublayer in ("attn", "ffn"):
            hyper_connection(r, f"{layer}.hc_{sublayer}", hidden, 24, 3)
            r.norm(f"{layer}.{sublayer}_norm", hidden)
        r.add(f"{attn}.attn_sink", "F32", (heads,), -1, 3)
        r.matrix(f"{attn}.wq_a", dense, rank, hidden)
        r.norm(f"{attn}.q_norm", rank)
        r.matrix(f"{attn}.wq_b", dense, heads * head, rank)
        r.matrix(f"{attn}.wkv", "F32", head, hidden)  # transformers needs FP8 tiles to be whole.
        r.norm(f"{attn}.kv_norm", head)
        r.matrix(f"{attn}.wo_a", dense, groups * c["o_lora_rank"], heads * head // groups)
        r.matrix(f"{attn}.wo_b", dense, hidden, groups * c["o_lora_rank"])
        if ratio:
            compressor(r, attn, hidden, head, ratio)
        if ratio == 4:
            index_heads, index_head = c["index_n_heads"], c["index_head_dim"]
            compressor(r, f"{attn}.indexer", hidden, index_head, ratio)
            r.matrix(f"{attn}.indexer.wq_b", dense, index_heads * index_head, rank)
            r.matrix(f"{attn}.indexer.weights_proj", "BF16", index_heads, hidden)
        r.matrix(f"{ffn}.gate", "BF16", experts, hidden)
        if index < c["num_hash_layers"]:
            r.add(f"{ffn}.gate.tid2eid", "I64", (vocab, c["num_experts_per_tok"]), 0, experts)
        else:  # Large and close together, as the real ones are.
            r.add(f"{ffn}.gate.bias", "F32", (experts,), 8.4, 8.8)
        for name, kind in ((f"experts.{{0..{experts - 1}}}", routed), ("shared_experts", dense)):
            r.matrix(f"{ffn}.{name}.w1", kind, width, hidden)
            r.matrix(f"{ffn}.{name}.w2", kind, hidden, width)
            r.matrix(f"{ffn}.{name}.w3", kind, width, hidden)


def decoder(r: Recipe, c: Config) -> None:
    hidden, vocab, width = c["hidden_size"], c["vocab_size"], c["intermediate_size"]
    head = c.get("head_dim", hidden // c["num_attention_heads"])
    queries, keys = c["num_attention_heads"] * head, c["num_key_value_heads"] * head
    r.add("model.embed_tokens.weight", "BF16", (vocab, hidden), -0.5, 0.5)
    r.norm("model.norm", hidden)
    if not c["tie_word_embeddings"]:
        r.matrix("lm_head", "BF16", vocab, hidden)
    for index in range(c["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        r.norm(f"{layer}.input_layernorm", hidden)
        r.norm(f"{layer}.post_attention_layernorm", hidden)
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            r.matrix(f"{layer}.self_attn.{name}_proj", "BF16", rows, hidden)
        r.matrix(f"{layer}.self_attn.o_proj", "BF16", hidden, queries)
        if experts := c.get("num_local_experts"):
            r.matrix(f"{layer}.block_sparse_moe.router.layer", "BF16", experts, hidden)
            r.matrix(f"{layer}.block_sparse_moe.input_linear", "BF16", experts, 2 * width, hidden)
            r.matrix(f"{layer}.block_sparse_moe.output_linear", "BF16", experts, hidden, width)
        else:
            r.matrix(f"{layer}.mlp.gate_proj", "BF16", width, hidden)
            r.matrix(f"{layer}.mlp.up_proj", "BF16", width, hidden)
            r.matrix(f"{layer}.mlp.down_proj", "BF16", hidden, width)


def uniform(first: int, count: int) -> NDArray[np.float64]:
    """SplitMix64's outputs from number `first` on, as fractions of one."""
    z = np.arange(first, first + count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray((z >> np.uint64(40)) / 2**24, np.float64)


def encode(dtype: str, values: NDArray[np.float64]) -> torch.Tensor:
    reals = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
    if dtype in reals:
        return torch.from_numpy(values).to(torch.float32).to(reals[dtype])
    if dtype == "I64":
        return torch.from_numpy(values.astype(np.int64))
    codes = values.astype(np.uint8)
    if dtype == "F8_E4M3":
        codes += codes >= 0x7F  # Steps over a NaN.
    kinds = {"I8": torch.int8, "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}
    return torch.from_numpy(codes).view(kinds[dtype])


def draw(recipe: Recipe, seed: int) -> Iterator[tuple[str, torch.Tensor]]:
    drawn = seed << 32
    for line in recipe.lines:
        for name in line.names():
            values = line.low + (line.high - line.low) * uniform(drawn, math.prod(line.shape))
            drawn += values.size
            yield name, encode(line.dtype, values.reshape(line.shape))


def run(folder: Path, tokens: list[int]) -> tuple[NDArray[np.float32], float]:
    """The logits, and the narrowest margin by which any top-k made its last choice."""
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    model, report = loaded
    if any(report.values()):
        raise SystemExit(f"transformers did not take the tensors as they are: {report}")
    margins, topk = [math.inf], torch.topk

    def watched(scores: torch.Tensor, k: int, **options: Any) -> object:
        for row in np.sort(scores.flatten(0, -2).numpy())[:, ::-1]:
            if len(seen := row[np.isfinite(row)]) > k:
                margins.append((seen[k - 1] - seen[k]) / seen.std())
        return topk(scores, k, **options)

    with torch.no_grad(), patch("torch.topk", watched), patch("torch.Tensor.topk", watched):
        logits = model(torch.tensor([tokens])).logits[0]
    return logits.numpy(), min(margins)


def write(name: str, config: Config) -> None:
    recipe = Recipe()
    (deepseek_v4 if config["model_type"] == "deepseek_v4" else decoder)(recipe, config)
    tokens = (uniform(1, TOKENS) * config["vocab_size"]).astype(int).tolist()
    for seed in itertools.count(1):
        config_text = json.dumps(config | {"seed": seed}, indent=1) + "\n"
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "config.json").write_text(config_text)
            save_file(dict(draw(recipe, seed)), Path(scratch, "model.safetensors"))
            logits, margin = run(Path(scratch), tokens)
        print(f"{name}: seed {seed} has a margin of {margin:.1e}")
        if margin > MARGIN:
            break
    folder = MODELS / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(config_text)
    (folder / "tensors.tsv").write_text("".join(map(str, recipe.lines)))
    (folder / "tokens.json").write_text(json.dumps(tokens) + "\n")
    logits.astype("<f4").tofile(folder / "logits.f32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=CONFIGS, help="one model (default: all)")
    only = parser.parse_args().only
    for name in [only] if only else CONFIGS:
        write(name, CONFIGS[name])


if __name__ == "__main__":
    main()
