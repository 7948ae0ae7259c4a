"""Print the CRC-32 of what the `gguf` package decodes from a fixed stream of bytes.

python tools/decoder_digests.py > crates/ops/tests/ops/decoder_digests.txt
"""

import zlib

import gguf
import numpy as np
import numpy.typing as npt

FORMATS = ["F32", "F16", "BF16", "Q8_0", "MXFP4", "IQ2_XXS", "Q2_K", "Q4_K", "Q6_K"]
WEIGHTS = 1 << 16


def stream(length: int) -> npt.NDArray[np.uint8]:
    """The top bytes of Knuth's 64-bit congruential generator, from state 0."""
    state, out = 0, bytearray()
    for _ in range(length):
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
        out.append(state >> 56)
    return np.frombuffer(out, dtype=np.uint8)


def digest(name: str) -> int:
    kind = gguf.GGMLQuantizationType[name]
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    stored = stream(WEIGHTS // block_weights * block_bytes)
    if name == "MXFP4":
        # E8M0 defines 255 as NaN, which the package does not follow.
        stored[::block_bytes] = np.minimum(stored[::block_bytes], 254)
    with np.errstate(all="ignore"):
        weights = gguf.dequantize(stored, kind) + np.float32(0)  # One zero,
    weights[np.isnan(weights)] = np.nan  # and one NaN.
    return zlib.crc32(weights.astype("<f4").tobytes())


if __name__ == "__main__":
    for format_name in FORMATS:
        print(format_name, digest(format_name))
