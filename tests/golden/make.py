"""Makes the golden files by running diffusers on the tiny model of `h3run demo`.

pip install -r tests/golden/requirements.txt
python tests/golden/make.py target/release/h3run
"""

import argparse
import itertools
import json
import math
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
SAMPLES_MAX = 3000
# The tiny model holds only what h3run reads. Anything else that the reference misses is an error.
UNREAD = re.compile(
    r"lm_head|visual|language_model\.(norm|layers\.50)|^(encoder|quant_conv|pre_block|mean_proj|logs_proj)\."
)
CASES: dict[str, dict[str, Any]] = {
    "dialogue": {
        "prompt": "Un café 🙂\nShe says <d>[English] Go!</d><|cutoff|>",
        "height": 32,
        "width": 96,
        "num-frames": 25,
        "steps": 4,
        "seed": 2**32 + 3,
    },
    "tiles": {
        "prompt": "A fox.",
        "height": 288,
        "width": 480,
        "num-frames": 22,
        "steps": 2,
        "seed": 7,
    },
    "timesteps": {
        "prompt": "Rain.",
        "height": 64,
        "width": 32,
        "num-frames": 56,
        "timesteps": "999,600,250",
        "seed": 0,
        "video-shift": 6,
        "audio-shift": 2.5,
    },
}


def read_config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((folder / "config.json").read_text())
    return config


def with_weights(module: Any, folder: Path) -> Any:
    tensors = {name: tensor for shard in folder.glob("*.safetensors") for name, tensor in load_file(shard).items()}
    missing, unexpected = module.load_state_dict(tensors, strict=False)
    if wrong := [*unexpected, *(name for name in missing if not UNREAD.search(name))]:
        raise SystemExit(f"{folder.name} does not match the reference: {wrong}")
    return module.float().eval()


def load_pipeline(model: Path) -> Any:
    text = read_config(model / "text_encoder")["text_config"]
    text["rope_scaling"] = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [12, 10, 10]}
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "deepstack_visual_indexes": []}
    encoder_config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision)
    modules = {
        "text_encoder": transformers.Qwen3VLForConditionalGeneration(encoder_config),
        "transformer": diffusers.MiniMaxH3Transformer3DModel(**read_config(model / "transformer")),
        "vae": diffusers.AutoencoderKLMiniMaxH3(block_out_channels=[32] * 6, **read_config(model / "vae")),
        "audio_vae": diffusers.AutoencoderKLMiniMaxH3Audio(encoder_dim=8, **read_config(model / "audio_vae")),
    }
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model / "tokenizer")
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen3VLVideoProcessor()
    )
    # The reference refuses short clips as a matter of quality, not of arithmetic.
    diffusers.MiniMaxH3ModularPipeline.min_duration = 0.0
    pipeline = diffusers.MiniMaxH3Blocks().init_pipeline()
    loaded = {name: with_weights(module, model / name) for name, module in modules.items()}
    pipeline.update_components(tokenizer=tokenizer, processor=processor, **loaded)
    return pipeline


def make_scheduler(shift: float, timesteps: str | None) -> Any:
    scheduler = diffusers.MiniMaxH3Scheduler(shift=shift, shift_provided_sigmas=True)
    if timesteps:
        sigmas = [int(timestep) / 1000 for timestep in timesteps.split(",")] + [0.0]
        set_timesteps = scheduler.set_timesteps
        scheduler.set_timesteps = lambda _count, device: set_timesteps(sigmas=sigmas, device=device)
    return scheduler


def run_case(pipeline: Any, case: dict[str, Any]) -> dict[str, torch.Tensor]:
    pipeline.update_components(
        scheduler=make_scheduler(case.get("video-shift", 12), case.get("timesteps")),
        audio_scheduler=make_scheduler(case.get("audio-shift", 3), case.get("timesteps")),
    )
    state = pipeline(
        prompt=case["prompt"],
        height=case["height"],
        width=case["width"],
        num_frames=case["num-frames"],
        num_inference_steps=case.get("steps", 2),
        generator=torch.Generator().manual_seed(case["seed"]),
        output_type="pt",
    )
    return {
        "token_ids": torch.tensor(pipeline.tokenizer.encode(case["prompt"], add_special_tokens=False)),
        "prompt_embeds": state.get("prompt_embeds")[0],
        "latents": state.get("latents")[0],
        "audio_latents": state.get("audio_latents"),
        "video": (255 * state.get("videos")[0]).round().movedim(1, -1),
        "audio": state.get("audio")[0],
    }


def sampling_step(elements: int) -> int:
    return next(step for step in itertools.count(1 + elements // SAMPLES_MAX) if math.gcd(step, 30) == 1)


def save_case(name: str, case: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    """Keeps each tensor's shape and every nth element. With no small factor, n does not lock onto a channel."""
    flags = [f"--{flag}={value}" for flag, value in case.items()]
    steps = {key: sampling_step(tensor.numel()) for key, tensor in tensors.items()}
    samples = {key: tensor.flatten()[:: steps[key]].float().contiguous() for key, tensor in tensors.items()}
    layout = {key: {"shape": list(tensor.shape), "step": steps[key]} for key, tensor in tensors.items()}
    save_file(samples, HERE / f"{name}.safetensors", {"case": json.dumps({"flags": flags, "tensors": layout})})


def save_noise() -> None:
    generators = {str(seed): torch.Generator().manual_seed(seed) for seed in (0, 2**40 + 12345)}
    draws = {seed: [torch.randn(count, generator=g) for count in (1280, 32)] for seed, g in generators.items()}
    save_file({seed: torch.cat(parts) for seed, parts in draws.items()}, HERE / "noise.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("h3run", type=Path)
    h3run = parser.parse_args().h3run
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "model"
        subprocess.run([h3run, "demo", "--device=cpu", "--keep-model", model, "--output", scratch], check=True)
        pipeline = load_pipeline(model)
        for name, case in CASES.items():
            save_case(name, case, run_case(pipeline, case))
    save_noise()


if __name__ == "__main__":
    main()
