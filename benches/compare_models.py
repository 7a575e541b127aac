"""The random models of compare.py. diffusers holds them, and h3run reads the same weights from files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors.torch import save_file

# Of the tiny text encoder that h3run is given.
TEXT_WIDTH = 40
# Noise at full strength would take the MP4 encoder far longer than any real picture does.
PICTURE_GAIN = 1 / 64


@dataclass(frozen=True)
class Size:
    width: int
    height: int
    frames: int
    tokens: int
    # Where the models differ from diffusers' defaults, which are the official release's.
    dit: dict[str, Any]
    vae: dict[str, Any]
    depths: tuple[int, int] = (2, 6)
    real_depth: int = 50

    @property
    def latent_frames(self) -> int:
        return (self.frames - 5) // 17 * 5 + 2

    @property
    def video_rows(self) -> int:
        return self.latent_frames * (self.height // 32) * (self.width // 32)

    @property
    def audio_rows(self) -> int:
        return 2 * round(self.frames * 40 / 24)

    @property
    def rows(self) -> int:
        return self.tokens + self.audio_rows + self.video_rows


REAL = Size(1344, 768, 124, 512, dit={}, vae={})
SMALL = Size(
    *(32, 32, 22, 8),
    dit={"hidden_size": 256, "ffn_dim": 1024, "num_attention_heads": 2, "time_embed_dim": 32},
    vae={"decoder_num_layers": 2, "decoder_num_attention_heads": 2},
)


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
    def __init__(self, size: Size, device: str, scratch: Path) -> None:
        self.size, self.scratch = size, scratch
        torch.manual_seed(0)
        config = size.dit | {"num_layers": size.depths[1], "text_dim": TEXT_WIDTH}
        self.transformer = build(diffusers.MiniMaxH3Transformer3DModel, config, device, torch.bfloat16)
        self.autoencoder = build(diffusers.AutoencoderKLMiniMaxH3, size.vae, device, torch.float16)
        for parameter in self.autoencoder.decoder.proj_out.parameters():
            parameter *= PICTURE_GAIN

        # A file for each block and for each gate, so that every depth shares them.
        tensors = self.transformer.state_dict()
        self.shards = {name: f"block{block_of(name)}.safetensors" for name in tensors}
        for block in range(size.depths[1]):
            name = f"transformer_blocks.{block}.attn.to_gate_compress.weight"
            tensors[name] = tensors[name.replace("to_gate_compress", "to_q")]
            self.shards[name] = f"gate{block}.safetensors"
        for shard in set(self.shards.values()):
            save({name: tensor for name, tensor in tensors.items() if self.shards[name] == shard}, scratch / shard)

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
