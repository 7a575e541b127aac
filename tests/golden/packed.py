"""Makes packed.safetensors: random GGUF blocks and w4a8 and w6a8 rows, with what their own libraries decode them to.

pip install -r tests/golden/requirements.txt
python tests/golden/packed.py
"""

from pathlib import Path

import gguf
import torch
from comfy_kitchen.backends.eager.w4a8_int8 import _dequant_int4_grouped_to_int8
from safetensors.torch import save_file

BLOCK_TYPES = ("Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_1", "Q4_0", "Q3_K", "Q2_K")


def blocks(name: str) -> dict[str, torch.Tensor]:
    """Three blocks of random bytes. Those whose scales are not moderate numbers are drawn again."""
    kind = gguf.GGMLQuantizationType[name]
    while True:
        data = torch.randint(256, (3, gguf.GGML_QUANT_SIZES[kind][1]), dtype=torch.uint8)
        values = torch.from_numpy(gguf.dequantize(data.numpy(), kind).copy())
        spreads = values.std(dim=1)
        if ((spreads > 0.1) & (spreads < 100)).all():
            return {"blocks": data, "values": values}


def grouped(bits: int, group: int, codebook: torch.Tensor | None) -> dict[str, torch.Tensor]:
    packed = torch.randint(-128, 128, (3, 128 * bits // 8), dtype=torch.int8)
    scales = (torch.rand(3, 128 // group) * 300 / 2**bits).to(torch.float8_e4m3fn)
    values = _dequant_int4_grouped_to_int8(packed, scales, codebook, group)
    tensors = {"packed": packed, "scales": scales, "values": values}
    return tensors if codebook is None else tensors | {"codebook": codebook[None]}


torch.manual_seed(0)
cases = {name: blocks(name) for name in BLOCK_TYPES}
cases["w4a8_codebook"] = grouped(4, 16, 4 * torch.randn(16))
cases["w4a8_even"] = grouped(4, 4, None)
cases["w6a8"] = grouped(6, 32, None)
named = {f"{case}.{name}": tensor for case, tensors in cases.items() for name, tensor in tensors.items()}
save_file(named, Path(__file__).with_suffix(".safetensors"))
