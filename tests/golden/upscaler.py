"""Makes upscaler.safetensors: inputs/source.safetensors, enlarged in PyTorch by the tiny model's latent upscaler.

h3run demo --device cpu --preset faster --keep-model MODEL && python upscaler.py MODEL
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

HERE = Path(__file__).parent
HEIGHT, WIDTH = 10, 6


class Upscaler:
    def __init__(self, file: Path) -> None:
        self.weights = {name: tensor.float() for name, tensor in load_file(file).items()}

    def affine(self, module: str) -> list[torch.Tensor]:
        return [self.weights[f"{module}.{part}"] for part in ("weight", "bias")]

    def conv(self, module: str, x: torch.Tensor, groups: int = 1) -> torch.Tensor:
        weight, bias = self.affine(module)
        return functional.conv3d(x, weight, bias, padding=[taps // 2 for taps in weight.shape[2:]], groups=groups)

    def norm(self, module: str, x: torch.Tensor) -> torch.Tensor:
        return functional.group_norm(x, 32, *self.affine(module))

    def block(self, name: str, x: torch.Tensor, embedding: torch.Tensor) -> torch.Tensor:
        if f"{name}.dwconv.weight" in self.weights:
            inner = self.conv(f"{name}.dwconv", functional.silu(self.norm(f"{name}.norm", x)), groups=x.shape[1])
            return x + self.conv(f"{name}.pwconv", inner)
        modulation = functional.linear(functional.silu(embedding), *self.affine(f"{name}.emb_layers.1"))
        scale, shift = modulation[:, None, None, None].chunk(2)
        inner = self.conv(f"{name}.in_layers.2", functional.silu(self.norm(f"{name}.in_layers.0", x)))
        inner = self.norm(f"{name}.out_norm", inner) * (1 + scale) + shift
        return x + self.conv(f"{name}.out_layers.2", functional.silu(inner))

    def enlarge(self, x: torch.Tensor) -> torch.Tensor:
        _, _, frames, height, width = x.shape
        embedding = functional.linear(
            torch.tensor([(HEIGHT / height + WIDTH / width) / 2 - 1]), *self.affine("embed.0")
        )
        embedding = functional.linear(functional.silu(embedding), *self.affine("embed.2"))
        x = self.conv("conv_in", x)
        for index in range(18):
            x = self.block(f"in_blocks.{index}", x, embedding)
        x = functional.interpolate(x, (frames, HEIGHT, WIDTH), mode="trilinear")
        for index in range(18):
            x = self.block(f"out_blocks.{index}", x, embedding)
        return self.conv("conv_out", functional.silu(self.norm("norm_out", x)))


def main() -> None:
    model = Path(sys.argv[1])
    config = json.loads((model / "vae/config.json").read_text())
    mean, deviation = (torch.tensor(config[key])[:, None, None, None] for key in ("latents_mean", "latents_std"))
    source = load_file(HERE / "inputs/source.safetensors")["latents"].float()
    upscaler = Upscaler(next((model / "latent_upscale_models").iterdir()))
    enlarged = upscaler.enlarge(((source - mean) / deviation)[None])[0] * deviation + mean
    save_file({"latents": enlarged.contiguous()}, HERE / "upscaler.safetensors")


if __name__ == "__main__":
    main()
