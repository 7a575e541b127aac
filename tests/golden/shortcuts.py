"""What make.py adds to diffusers for the options that diffusers lacks: Sol-Attn, the samplers' history, and TAEH3."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from comfy_kitchen.backends.eager.sol_attn import sol_attn
from safetensors.torch import load_file
from torch.nn import functional


def with_sol(dense: Callable[..., Any], scheduler: Any, case: dict[str, Any]) -> Callable[..., Any]:
    """Wraps diffusers' attention, for a request without inputs. The tiny tokenizer has a token for each byte."""
    tokens = len(case["prompt"].encode())
    first_video_row = tokens + 2 * round(case["num-frames"] * 40 / 24)
    prefix = math.ceil(first_video_row / 64)

    def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> Any:
        is_refiner = q.shape[1] == tokens
        if is_refiner or (scheduler.step_index or 0) < case["exact-passes"]:
            return dense(q, k, v, **options)
        return sol_attn(q, k, v, case["sol-tau"], sink_blocks=[0, prefix], sink_q=[tokens // 64, prefix])

    return attention


def add_history(scheduler: Any, video: Any, case: dict[str, Any]) -> None:
    """Makes a scheduler skip passes and correct its steps as res_multistep does. A skipped pass's output is ignored."""
    euler, exact = scheduler.step, case["exact-passes"]
    full: list[tuple[float, torch.Tensor]] = []
    predictions: list[torch.Tensor] = []

    def step(velocity: torch.Tensor, timestep: Any, x: torch.Tensor, **options: Any) -> tuple[torch.Tensor]:
        index, sigmas = len(predictions), scheduler.sigmas.tolist()
        is_last = index == len(sigmas) - 2
        if index < exact or (index - exact) % case["full-every"] == 0 or is_last:
            full.append((sigmas[index], velocity))
        else:
            (sigma_0, velocity_0), (sigma_1, velocity_1) = full[-2:]
            velocity = velocity_1.lerp(velocity_0, max(-2, (sigmas[index] - sigma_1) / (sigma_0 - sigma_1)))
        predictions.append(x + sigmas[index] * velocity)
        (x,) = euler(velocity, timestep, x, **options)
        if index == 0 or is_last:
            return (x,)
        before, now, after = video.sigmas[index - 1 : index + 2].tolist()
        weight = (math.log(now / after) - 1 + after / now) / math.log(before / now)
        scale = video.shift / scheduler.shift * sigmas[index + 1] / after
        return (x + scale * weight * (predictions[-1] - predictions[-2]),)

    scheduler.step = step


def decode_light(file: Path, latents: torch.Tensor) -> torch.Tensor:
    """From `[channel, frame, y, x]` to bytes in `[frame, y, x, colour]`, with all the frames as one batch."""
    weights = {name.removeprefix("decoder."): tensor.float() for name, tensor in load_file(file).items()}

    def conv(name: object, x: torch.Tensor) -> torch.Tensor:
        return functional.conv2d(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"), padding="same")

    x = conv(1, 3 * torch.tanh(latents.transpose(0, 1) / 3)).relu()
    for first in (3, 9, 15):
        for block in range(first, first + 3):
            past = torch.cat([torch.zeros_like(x[:1]), x[:-1]])
            inner = conv(f"{block}.conv.0", torch.cat([x, past], 1)).relu()
            x = (x + conv(f"{block}.conv.4", conv(f"{block}.conv.2", inner).relu())).relu()
        x = functional.interpolate(x, scale_factor=2)
        x = conv(first + 5, conv(f"{first + 4}.conv", x).reshape(-1, *x.shape[1:]))
    frames = functional.pixel_shuffle(conv(22, x.relu()), 2).clamp(0, 1)
    return (255 * frames[torch.arange(len(frames)) % 20 >= 3]).round().movedim(1, -1)
