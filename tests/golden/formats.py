"""Makes formats.safetensors: small matrices that ComfyUI's own library has quantised, and what it decodes them to.

pip install -r tests/golden/requirements.txt
python tests/golden/formats.py
"""

from pathlib import Path

import torch
from comfy_kitchen.backends.eager import quantization as kitchen
from safetensors.torch import save_file


def convrot(group: int) -> dict[str, torch.Tensor]:
    codes, scales = kitchen.quantize_int8_convrot_weight(torch.randn(3, 512), group)
    return {
        "codes": codes,
        "row_scales": scales,
        "values": kitchen.dequantize_int8_convrot_weight(codes, scales, group),
    }


def fp8() -> dict[str, torch.Tensor]:
    weight = torch.randn(3, 128) ** 5
    scale = weight.abs().max() / 448
    codes = kitchen.quantize_per_tensor_fp8(weight, scale)
    values = kitchen.dequantize_per_tensor_fp8(codes, scale, torch.float32)
    return {"codes": codes, "row_scales": scale.expand(3), "values": values}


def nvfp4() -> dict[str, torch.Tensor]:
    """Two tiles of scales each way. The scale is a power of two, so that bf16 holds the values exactly."""
    weight, scale = torch.randn(256, 128) * torch.rand(256, 8).repeat_interleave(16, 1), torch.tensor(2.0**-9)
    codes, blocks = kitchen.quantize_nvfp4(weight, scale)
    values = kitchen.dequantize_nvfp4(codes, scale, blocks, torch.float32)
    assert values.equal(values.bfloat16().float())
    return {"codes": codes, "block_scales": blocks, "row_scales": scale.expand(256), "values": values.bfloat16()}


def main() -> None:
    torch.manual_seed(0)
    cases = {"convrot256": convrot(256), "convrot64": convrot(64), "fp8": fp8(), "nvfp4": nvfp4()}
    tensors = {f"{case}.{name}": part.contiguous() for case, parts in cases.items() for name, part in parts.items()}
    save_file(tensors, Path(__file__).parent / "formats.safetensors")


if __name__ == "__main__":
    main()
