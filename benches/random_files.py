"""Writes ComfyUI's default set and a Turbo LoRA with the real shapes and formats, and random values of a sane scale.

python benches/random_files.py FOLDER [--small]

That is 40 GB. It leaves out the vision tower and the VAEs' encoders, which a video from text never reads. It needs no
package, and `--small` gives a set that a CPU can run.
"""

import argparse
import json
import math
import os
import random
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

LORA = "loras/minimax_h3_fl2v_turbo_4step_v1.0_768p_comfyui_bf16.safetensors"
ELEMENT_BYTES = {"F32": 4, "BF16": 2, "F16": 2, "I8": 1, "U8": 1, "F8_E4M3": 1}
# A tensor repeats this many random values. The number is prime, so no two rows of a layer are the same.
PERIOD_VALUES = 32_771
WRITE_BYTES = 8 << 20
# The standard deviation of int8 weights, before their scales.
INT8_SPREAD = 32
E4M3_ONE = b"\x38"
# Noise at full strength would take the MP4 encoder far longer than any real picture does.
PICTURE_GAIN = 1 / 64
HEAD_SIZE = 128
TEXT_LAYERS = 50
VIDEO_CHANNELS, AUDIO_CHANNELS = 24, 32


@dataclass(frozen=True)
class Dims:
    dit_layers: int
    dit_width: int
    dit_heads: int
    dit_mlp_width: int
    lora_rank: int
    vocabulary: int
    text_width: int
    text_heads: int
    text_key_heads: int
    text_mlp_width: int
    decoder_layers: int
    decoder_width: int
    audio_latent_width: int
    audio_width: int


REAL = Dims(50, 5376, 56, 14_336, 128, 151_936, 5120, 64, 8, 25_600, 36, 2048, 2048, 1024)
SMALL = Dims(2, 256, 2, 256, 8, 272, 128, 1, 1, 128, 1, 256, 16, 128)


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    # Its bytes, in order: each pair is some bytes, and the length to which they are repeated.
    runs: tuple[tuple[bytes, int], ...]

    @property
    def size_bytes(self) -> int:
        return sum(length for _, length in self.runs)


Tensors = Iterator[Tensor]


def encoded(dtype: str, value: float) -> bytes:
    if dtype == "I8":
        return struct.pack("b", max(-127, min(127, round(value))))
    if dtype == "BF16":
        return struct.pack("<f", value)[2:]
    return struct.pack("<e" if dtype == "F16" else "<f", value)


@cache
def normal_values(dtype: str, mean: float, spread: float) -> bytes:
    generator = random.Random(0)
    return b"".join(encoded(dtype, generator.gauss(mean, spread)) for _ in range(PERIOD_VALUES if spread else 1))


def repeating(name: str, dtype: str, shape: tuple[int, ...], period: bytes) -> Tensor:
    """Each tensor starts at another place in the period."""
    start = ELEMENT_BYTES[dtype] * random.Random(name).randrange(len(period) // ELEMENT_BYTES[dtype])
    return Tensor(name, dtype, shape, ((period[start:] + period[:start], math.prod(shape) * ELEMENT_BYTES[dtype]),))


def normal(name: str, dtype: str, *shape: int, mean: float = 0, spread: float = 0) -> Tensor:
    return repeating(name, dtype, shape, normal_values(dtype, mean, spread))


def matrix(module: str, dtype: str, *shape: int, gain: float = 1) -> Tensor:
    return normal(f"{module}.weight", dtype, *shape, spread=gain / math.sqrt(math.prod(shape[1:])))


def bias(module: str, dtype: str, width: int) -> Tensor:
    return normal(f"{module}.bias", dtype, width, spread=0.02)


def with_bias(module: str, dtype: str, *shape: int, gain: float = 1) -> list[Tensor]:
    return [matrix(module, dtype, *shape, gain=gain), bias(module, dtype, shape[0])]


def norm(module: str, dtype: str, width: int) -> Tensor:
    return normal(f"{module}.weight", dtype, width, mean=1, spread=0.1)


def format_tag(module: str, **fields: object) -> Tensor:
    text = json.dumps(fields).encode()
    return Tensor(f"{module}.comfy_quant", "U8", (len(text),), ((text, len(text)),))


def int8_matrix(module: str, outputs: int, inputs: int) -> Tensors:
    yield normal(f"{module}.weight", "I8", outputs, inputs, spread=INT8_SPREAD)
    yield normal(f"{module}.weight_scale", "F32", outputs, 1, mean=1 / INT8_SPREAD / math.sqrt(inputs))
    yield format_tag(module, format="int8_tensorwise", convrot=True, convrot_groupsize=256)


def nvfp4_matrix(module: str, outputs: int, inputs: int) -> Tensors:
    yield repeating(f"{module}.weight", "U8", (outputs, inputs // 2), random.Random(0).randbytes(PERIOD_VALUES))
    yield repeating(f"{module}.weight_scale", "F8_E4M3", (outputs, inputs // 16), E4M3_ONE)
    yield normal(f"{module}.weight_scale_2", "F32", mean=0.1 / math.sqrt(inputs))
    yield format_tag(module, format="nvfp4", full_precision_matrix_mult=True)


def statistics(dtype: str, channels: int) -> list[Tensor]:
    return [normal("latents_mean", dtype, channels, spread=0.02), normal("latents_std", dtype, channels, mean=1)]


def dit_blocks(dims: Dims) -> list[str]:
    return ["token_refiner.blocks.0", "token_refiner.blocks.1", *(f"blocks.{i}" for i in range(dims.dit_layers))]


def block_matrices(dims: Dims) -> dict[str, tuple[int, int]]:
    """The outputs and the inputs of each."""
    attention_width = dims.dit_heads * HEAD_SIZE
    return {
        "attn.qkv_proj": (3 * attention_width, dims.dit_width),
        "attn.out_proj": (dims.dit_width, attention_width),
        "mlp.fc1": (2 * dims.dit_mlp_width, dims.dit_width),
        "mlp.fc2": (dims.dit_width, dims.dit_mlp_width),
    }


def dit(dims: Dims) -> Tensors:
    width, time_rank = dims.dit_width, 8
    yield normal("adaln_t_table", "F32", 1025, time_rank, spread=0.1)
    yield from with_bias("condition_proj", "BF16", width, dims.text_width)
    for modality, channels in ("video", 4 * VIDEO_CHANNELS), ("audio", AUDIO_CHANNELS):
        yield from with_bias(f"{modality}_patch_proj", "F32", width, channels)
        yield from with_bias(f"final_layer.{modality}_out", "F32", channels, width)
    yield from (norm(module, "BF16", width) for module in ("token_refiner.final_norm", "final_layer.norm"))
    yield from with_bias("final_layer.adaln_proj.linear", "F16", 2 * width, time_rank)
    for block in dit_blocks(dims):
        yield from (norm(f"{block}.norm{index}", "BF16", width) for index in (1, 2))
        yield from (norm(f"{block}.attn.{part}_norm", "BF16", HEAD_SIZE) for part in "qk")
        if block.startswith("token_refiner"):
            yield from (matrix(f"{block}.{name}", "BF16", *shape) for name, shape in block_matrices(dims).items())
            continue
        yield from with_bias(f"{block}.adaln_proj.linear", "F16", 18 * width, time_rank)
        for name, shape in block_matrices(dims).items():
            yield from int8_matrix(f"{block}.{name}", *shape)


def block_diagonal(module: str, outputs: int, rank: int) -> Tensor:
    """The second factor of a fused qkv, in which q, k and v each have their own third of the columns."""
    values, row_bytes = normal_values("BF16", 0, 1 / math.sqrt(rank)), 2 * rank
    runs = []
    for part in range(3):
        before, after = bytes(part * row_bytes), bytes((2 - part) * row_bytes)
        starts = range(0, len(values) - row_bytes, row_bytes)
        runs.append((b"".join(before + values[i : i + row_bytes] + after for i in starts), outputs * row_bytes))
    return Tensor(f"{module}.weight", "BF16", (outputs, 3 * rank), tuple(runs))


def lora(dims: Dims) -> Tensors:
    rank = dims.lora_rank
    for block in dit_blocks(dims):
        for name, (outputs, inputs) in block_matrices(dims).items():
            module, parts = f"diffusion_model.{block}.{name}", 3 if "qkv" in name else 1
            yield normal(f"{module}.alpha", "F32", mean=parts * rank / 16)
            yield matrix(f"{module}.lora_A", "BF16", parts * rank, inputs)
            up = f"{module}.lora_B"
            yield block_diagonal(up, outputs, rank) if parts == 3 else matrix(up, "BF16", outputs, rank)


def text_encoder(dims: Dims) -> Tensors:
    width, mlp_width = dims.text_width, dims.text_mlp_width
    query_width, key_width = dims.text_heads * HEAD_SIZE, dims.text_key_heads * HEAD_SIZE
    yield normal("model.embed_tokens.weight", "I8", dims.vocabulary, width, spread=INT8_SPREAD)
    yield normal("model.embed_tokens.weight_scale", "F32", dims.vocabulary, 1, mean=1 / INT8_SPREAD)
    yield format_tag("model.embed_tokens", format="int8_tensorwise")
    for layer in (f"model.layers.{index}" for index in range(TEXT_LAYERS)):
        yield from (norm(f"{layer}.{place}_layernorm", "BF16", width) for place in ("input", "post_attention"))
        yield from (norm(f"{layer}.self_attn.{part}_norm", "BF16", HEAD_SIZE) for part in "qk")
        widening = {"self_attn.q": query_width, "self_attn.k": key_width, "self_attn.v": key_width}
        for name, outputs in (widening | {"mlp.gate": mlp_width, "mlp.up": mlp_width}).items():
            yield from nvfp4_matrix(f"{layer}.{name}_proj", outputs, width)
        for name, inputs in ("self_attn.o", query_width), ("mlp.down", mlp_width):
            yield from nvfp4_matrix(f"{layer}.{name}_proj", width, inputs)
            yield normal(f"{layer}.{name}_proj.pre_quant_scale", "BF16", inputs, mean=1)


def video_decoder(dims: Dims) -> Tensors:
    width = dims.decoder_width
    yield from statistics("F16", VIDEO_CHANNELS)
    yield from with_bias("post_quant_conv", "F16", VIDEO_CHANNELS, VIDEO_CHANNELS, 1, 1, 1)
    yield from with_bias("decoder.x_embedder", "F32", width, VIDEO_CHANNELS)
    yield normal("decoder.register_tokens", "F32", 1, 4, width, spread=0.02)
    yield from (norm("decoder.norm_out", "F32", width), bias("decoder.norm_out", "F32", width))
    yield from with_bias("decoder.proj_out", "F32", 3072, width, gain=PICTURE_GAIN)
    shapes = {"attn.to_qkv": (3, 1), "attn.to_out": (1, 1), "ff.w1": (8, 1), "ff.w2": (1, 4)}
    for block in (f"decoder.transformer_blocks.{index}" for index in range(dims.decoder_layers)):
        for index in 1, 2:
            yield norm(f"{block}.norm{index}", "F32", width)
            yield normal(f"{block}.scale{index}", "F32", width, mean=0.3, spread=0.03)
        for name, (outputs, inputs) in shapes.items():
            yield from int8_matrix(f"{block}.{name}", outputs * width, inputs * width)
            yield bias(f"{block}.{name}", "F32", outputs * width)


def snake(module: str, channels: int) -> Tensors:
    yield from (normal(f"{module}.act.{name}", "F32", channels, spread=0.02) for name in ("alpha", "beta"))
    for name in "upsample", "downsample.lowpass":
        yield normal(f"{module}.{name}.filter", "F32", 1, 1, 12, mean=1 / 12)


def audio_decoder(dims: Dims) -> Tensors:
    channels = dims.audio_width
    yield from statistics("F32", AUDIO_CHANNELS)
    yield from with_bias("dec_in_proj", "F32", dims.audio_latent_width, AUDIO_CHANNELS, 1)
    yield from with_bias("decoder.conv_pre", "F32", channels, dims.audio_latent_width, 7)
    for level, taps in enumerate([9, 9, 4, 4, 4, 4, 4]):
        yield matrix(f"decoder.ups.{level}.0", "F32", channels, channels // 2, taps)
        channels //= 2
        yield bias(f"decoder.ups.{level}.0", "F32", channels)
        for index, block_taps in enumerate([3, 7, 11]):
            block = f"decoder.resblocks.{3 * level + index}"
            for step in range(6):
                yield from snake(f"{block}.activations.{step}", channels)
                convolution = f"{block}.convs{1 + step % 2}.{step // 2}"
                yield from with_bias(convolution, "F32", channels, channels, block_taps, gain=0.3)
    yield from snake("decoder.activation_post", channels)
    yield matrix("decoder.conv_post", "F32", 1, channels, 7, gain=0.3)


def files(dims: Dims) -> dict[str, list[Tensor]]:
    """By their paths in ComfyUI's `models` folder."""
    return {
        "diffusion_models/minimax_h3_fl2va_pruned_int8_convrot.safetensors": list(dit(dims)),
        "text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors": list(text_encoder(dims)),
        "vae/minimax_h3_video_vae_int8_convrot.safetensors": list(video_decoder(dims)),
        "vae/minimax_h3_audio_vae_fp32.safetensors": list(audio_decoder(dims)),
        LORA: list(lora(dims)),
    }


def header(tensors: list[Tensor]) -> bytes:
    entries, end = {}, 0
    for tensor in tensors:
        start, end = end, end + tensor.size_bytes
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def drop_from_page_cache(descriptor: int) -> None:
    os.fdatasync(descriptor)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def write_file(path: Path, tensors: list[Tensor]) -> None:
    """It never replaces a file, since these have the names of real weights."""
    # As in the published files, the widest types come first, which keeps every tensor aligned.
    tensors = sorted(tensors, key=lambda tensor: (-ELEMENT_BYTES[tensor.dtype], tensor.dtype))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(header(tensors))
        for period, length in (run for tensor in tensors for run in tensor.runs):
            block = memoryview(period * math.ceil(min(length, WRITE_BYTES) / len(period)))
            for start in range(0, length, len(block)):
                file.write(block[: length - start])
        # A full page cache can make a Spark's GPU allocation fail, and a first run should read from the disk.
        file.flush()
        drop_from_page_cache(file.fileno())


def write(folder: Path, contents: dict[str, list[Tensor]]) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(write_file, [folder / name for name in contents], contents.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--small", action="store_true", help="a few MB, with the same formats")
    args = parser.parse_args()
    if args.folder.exists():
        raise SystemExit(f"{args.folder} exists; give a new folder, so that these files never lie among real weights")
    write(args.folder, files(SMALL if args.small else REAL))


if __name__ == "__main__":
    main()
