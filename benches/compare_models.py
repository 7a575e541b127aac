"""The random models of compare.py. diffusers runs them, and h3run reads the same weights from files.

Only this module needs diffusers and safetensors.
"""

import json
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from compare_sizes import Size
from compare_torch import ROUNDS, Call, Torch
from diffusers import AutoencoderKLMiniMaxH3, MiniMaxH3Transformer3DModel
from safetensors.torch import save_file

# Of the tiny text encoder that h3run is given.
TEXT_WIDTH = 40
# Noise at full strength would take the MP4 encoder far longer than any real picture does.
PICTURE_GAIN = 1 / 64


def build(kind: Any, config: dict[str, Any], device: str, dtype: torch.dtype) -> Any:
    """In the mixture of types that `from_pretrained` gives."""
    with torch.device(device):
        model = kind(**config).eval()
    for name, parameter in model.named_parameters():
        # A scale that starts at zero would silence its branch.
        if not parameter.any():
            parameter.uniform_(-0.1, 0.1)
        if not set(name.split(".")) & set(kind._keep_in_fp32_modules):
            parameter.data = parameter.data.to(dtype)
    return model


def block_of(name: str) -> int:
    """-1 for what is outside the DiT's blocks."""
    return int(name.split(".")[1]) if name.startswith("transformer_blocks.") else -1


def save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path)


def save_config(model: Any, folder: Path, **changes: Any) -> None:
    (folder / "config.json").write_text(json.dumps(json.loads(model.to_json_string()) | changes))


class Models:
    """Each model is built when it is first used, so that a part of compare.py pays only for its own."""

    def __init__(self, size: Size, pytorch: Torch, scratch: Path) -> None:
        self.size, self.pytorch, self.scratch = size, pytorch, scratch
        self.software = f"diffusers {diffusers.__version__}"
        diffusers.logging.set_verbosity_error()
        torch.manual_seed(0)

    @cached_property
    def transformer(self) -> Any:
        config = self.size.dit | {"num_layers": self.size.depths[1], "text_dim": TEXT_WIDTH}
        return build(MiniMaxH3Transformer3DModel, config, self.pytorch.device, torch.bfloat16)

    @cached_property
    def autoencoder(self) -> Any:
        model = build(AutoencoderKLMiniMaxH3, self.size.vae, self.pytorch.device, torch.float16)
        for parameter in model.decoder.proj_out.parameters():
            parameter *= PICTURE_GAIN
        return model

    @cached_property
    def shards(self) -> dict[str, str]:
        """Saves the DiT, and gives each tensor's file. Each block and gate has its own, so that depths share them."""
        tensors = self.transformer.state_dict()
        shards = {name: f"block{block_of(name)}.safetensors" for name in tensors}
        for block in range(self.size.depths[1]):
            name = f"transformer_blocks.{block}.attn.to_gate_compress.weight"
            tensors[name] = tensors[name.replace("to_gate_compress", "to_q")]
            shards[name] = f"gate{block}.safetensors"
        for shard in set(shards.values()):
            save({name: tensor for name, tensor in tensors.items() if shards[name] == shard}, self.scratch / shard)
        # h3run runs next, and needs the memory that building the model left in PyTorch's cache.
        torch.cuda.empty_cache()
        return shards

    def dit(self, depth: int, has_gates: bool = False) -> Path:
        """A folder with the first blocks, and with or without FastH3's gates."""
        folder = self.scratch / f"dit-{depth}{'-gated' if has_gates else ''}"
        if not folder.exists():
            folder.mkdir()
            names = [name for name in self.shards if block_of(name) < depth and (has_gates or "to_gate" not in name)]
            index = {"weight_map": {name: self.shards[name] for name in names}}
            for shard in set(index["weight_map"].values()):
                (folder / shard).symlink_to(Path("..", shard))
            (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps(index))
            save_config(self.transformer, folder, num_layers=depth)
        return folder

    def vae(self) -> Path:
        folder = self.scratch / "vae"
        folder.mkdir()
        save(self.autoencoder.state_dict(), folder / "diffusion_pytorch_model.safetensors")
        save_config(self.autoencoder, folder)
        return folder

    def with_each_backend(self, model: Any, backends: list[str], call: Call, rounds: int) -> dict[str, float]:
        """The seconds of a call of the model, with each of these attention backends that works."""

        def call_with(backend: str) -> object:
            model.set_attention_backend(backend)
            return call()

        calls: dict[str, Call] = {f"diffusers, {backend}": partial(call_with, backend) for backend in backends}
        return self.pytorch.seconds_of_each(calls, rounds)

    def time_passes(self, backends: list[str]) -> dict[str, list[float]]:
        """The seconds of a pass at each depth, for each backend that works."""
        size, pytorch, dit = self.size, self.pytorch, self.transformer
        counts = torch.tensor([size.tokens, size.audio_rows, size.video_rows], device=pytorch.device)
        text, audio, video = torch.arange(size.rows, device=pytorch.device).split(counts.tolist())
        inputs = {
            "hidden_states": pytorch.random(torch.float32, 1, size.video_rows, dit.proj_in.in_features),
            "audio_hidden_states": pytorch.random(torch.float32, 1, size.audio_rows, dit.audio_proj_in.in_features),
            "encoder_hidden_states": pytorch.random(torch.bfloat16, 1, size.tokens, TEXT_WIDTH),
            "timestep": torch.tensor([0.3, 0.6], device=pytorch.device),
            "timestep_indices": torch.tensor([0, 1, 0], device=pytorch.device).repeat_interleave(counts),
            "token_tags": torch.tensor([1, 2, 0], device=pytorch.device).repeat_interleave(counts),
            "position_ids": 30 * pytorch.random(torch.float32, size.rows, 3),
            "text_indices": text,
            "audio_indices": audio,
            "video_indices": video,
        }
        blocks, times = dit.transformer_blocks, []
        for depth in size.depths:
            dit.transformer_blocks = blocks[:depth]
            times.append(self.with_each_backend(dit, backends, lambda: dit(**inputs), ROUNDS))
        dit.transformer_blocks = blocks
        return {peer: [at_depth[peer] for at_depth in times] for peer in times[0] if peer in times[1]}

    def time_decoder(self, backends: list[str]) -> dict[str, float]:
        size, pytorch, vae = self.size, self.pytorch, self.autoencoder
        shape = (vae.config.latent_channels, size.latent_frames, size.height // 16, size.width // 16)
        latents = pytorch.random(torch.float32, 1, *shape)
        return self.with_each_backend(vae, backends, lambda: vae.decode(latents), rounds=1)
