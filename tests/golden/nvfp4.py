"""Makes nvfp4.safetensors: a matrix, and what ComfyUI's own library quantises it to, given a scale for each row.

pip install -r tests/golden/requirements.txt
python tests/golden/nvfp4.py
"""

from pathlib import Path

import torch
from comfy_kitchen.backends.eager import quantization as kitchen
from safetensors.torch import save_file


def main() -> None:
    torch.manual_seed(0)
    # The blocks' sizes span more than e4m3 does, so some scales are subnormal or zero.
    x = torch.randn(131, 128) * (2 ** (-22 * torch.rand(131, 8))).repeat_interleave(16, 1)
    x[1] = 0
    # This row's scale is 1, and so is its second block's, whose values lie halfway between 4-bit ones.
    x[2, 0] = 6 * 448
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0])
    x[2, 16:32] = torch.cat([ties, -ties])
    x = x.bfloat16()
    row_scales = x.float().abs().amax(1, keepdim=True) * torch.tensor(1 / (6 * 448))
    # The library would divide zero by zero for the empty row.
    quantised, block_scales = kitchen.quantize_nvfp4(x.float(), row_scales.where(row_scales > 0, 1.0))
    tensors = {"x": x, "quantised": quantised, "row_scales": row_scales, "block_scales": block_scales.contiguous()}
    save_file(tensors, Path(__file__).parent / "nvfp4.safetensors")


if __name__ == "__main__":
    main()
