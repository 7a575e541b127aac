"""The kernels of diffusers' attention backends and of ComfyUI's comfy-kitchen, where those packages are installed."""

import importlib
import math
from functools import partial
from typing import Any

import torch
from compare_sizes import Size
from compare_torch import DTYPES, Call, Torch

KITCHEN = "comfy-kitchen"
# diffusers' backends that round no more than bf16 does. Those that it fetches from the Hub are left out.
EXACT_BACKENDS = ["native", "_native_cudnn", "_native_flash", "_native_efficient", "flash", "_flash_3", "xformers"]
# SageAttention, in 8 bits.
QUANTISED_BACKENDS = ["sage"]
TILE_ROWS = 64
SOL_TAU = 1.3
FASTH3_SPARSITY = 0.9


def optional_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        print(f"Not compared with {name.partition('.')[0]}: {error}")
        return None


class Peers:
    def __init__(self, pytorch: Torch, size: Size) -> None:
        self.pytorch, self.size = pytorch, size
        self.kitchen = optional_module("comfy_kitchen")
        # Without its CUDA backend it falls back on slow ones, which would flatter h3run.
        if self.kitchen and pytorch.device == "cuda":
            backend = self.kitchen.list_backends()["cuda"]
            if not backend["available"]:
                self.kitchen, pytorch.unusable[KITCHEN] = None, str(backend["unavailable_reason"])
        self.dispatch = optional_module("diffusers.models.attention_dispatch")
        self.known: dict[str, dict[str, float]] = {}

    def seconds(self, step: dict[str, Any], flags: str) -> dict[str, float]:
        """One call's time for each peer that has the like. `step` is of the doctor's report, in a mode with `flags`."""
        has_gates = "sparse" in step["name"] and "--vsa-sparsity" in flags
        key = f"{step['name']} {step['dtype']} {step['shape']} {has_gates}"
        if key not in self.known:
            calls = self.pytorch.like(step["name"], step["dtype"], step["shape"])
            if step["name"].startswith("attention"):
                calls |= self.attention(step, has_gates)
            times = self.pytorch.seconds_of_each(calls)
            # This is the name that the doctor's JSON gives a matmul.
            if self.kitchen and (step["name"], step["dtype"]) == ("product", "i8"):
                times |= self.int8_matmul_seconds(*step["shape"])
            self.known[key] = times
        return self.known[key]

    def attention(self, step: dict[str, Any], has_gates: bool) -> dict[str, Call]:
        """comfy-kitchen's calls include their quantising and their choice of tiles."""
        (rows, heads, size, sequences), is_8bit = step["shape"], "8bit" in step["name"]
        q, k, v = self.pytorch.random(DTYPES.get(step["dtype"], torch.bfloat16), 3, sequences, rows, heads, size)
        calls: dict[str, Call] = {}
        if self.dispatch:
            # The native ones are PyTorch's, which are timed without diffusers too.
            backends = [name for name in EXACT_BACKENDS if "native" not in name] + QUANTISED_BACKENDS * is_8bit
            for name in backends:
                calls[f"diffusers, {name}"] = partial(self.dispatch.dispatch_attention_fn, q, k, v, backend=name)
        if not (self.kitchen and is_8bit):
            return calls
        # Every query attends to the text and the audio, and the audio's queries attend to everything.
        prefix_tiles = math.ceil((self.size.tokens + self.size.audio_rows) / TILE_ROWS)
        sparse = partial(self.kitchen.sol_attn, q, k, v, sink_blocks=[0, prefix_tiles])
        if has_gates:
            calls[KITCHEN] = partial(sparse, sink_q=[0, prefix_tiles], topk_ratio=1 - FASTH3_SPARSITY, tail=False)
        elif "sparse" in step["name"]:
            calls[KITCHEN] = partial(sparse, sink_q=[self.size.tokens // TILE_ROWS, prefix_tiles], tau=SOL_TAU)
        else:
            calls[KITCHEN] = partial(self.kitchen.int8_attention, *(x.transpose(1, 2) for x in (q, k, v)))
        return calls

    def int8_matmul_seconds(self, rows: int, outputs: int, inputs: int) -> dict[str, float]:
        """Less the time of quantising the input, which in h3run is the work of the kernel before."""
        x, weight = self.pytorch.random(torch.bfloat16, rows, inputs), self.pytorch.random_int8(outputs, inputs)
        scales = torch.full((outputs, 1), 1e-3, device=self.pytorch.device)
        quantising = f"{KITCHEN}'s quantising"
        times = self.pytorch.seconds_of_each(
            {
                KITCHEN: partial(self.kitchen.int8_linear, x, weight, scales),
                quantising: partial(self.kitchen.quantize_int8_rowwise, x),
            }
        )
        return {KITCHEN: times[KITCHEN] - times.get(quantising, 0)} if KITCHEN in times else {}
