"""PyTorch's side of compare.py: its timer, and its nearest ops to h3run's kernels, in eager mode."""

import statistics
import textwrap
import time
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
ATTENTION_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
ROUNDS = 3
# Calls are queued together until they take this long, so that waiting for the GPU adds nothing.
ROUND_SECONDS_MIN = 0.02
EPS = 1e-5
REASON_CHARACTERS_MAX = 160

Call = Callable[[], object]


class Torch:
    def __init__(self, device: str) -> None:
        self.device = device
        # Each peer that failed, and why.
        self.unusable: dict[str, str] = {}

    def describe(self) -> str:
        where = torch.cuda.get_device_name() if self.device == "cuda" else "the CPU"
        return f"PyTorch {torch.__version__} on {where}"

    def once(self, call: Call, count: int = 1) -> float:
        wait = torch.cuda.synchronize if self.device == "cuda" else torch.cpu.synchronize
        wait()
        began = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - began) / count

    def seconds(self, call: Call, rounds: int = ROUNDS) -> float:
        """The median, after a call that warms up."""
        self.once(call)
        first = self.once(call)
        count = int(ROUND_SECONDS_MIN / first)
        times = [self.once(call, max(count, 1)) for _ in range(rounds - (count == 0))]
        # h3run runs next, and needs the memory.
        torch.cuda.empty_cache()
        return statistics.median(times if count else [first, *times])

    def seconds_of_each(self, calls: dict[str, Call], rounds: int = ROUNDS) -> dict[str, float]:
        """Leaves out the peers that cannot run here. Only trying one shows that, and each fails in its own way."""
        times = {}
        for peer, call in calls.items():
            try:
                times[peer] = self.seconds(call, rounds)
            except Exception as error:  # noqa: BLE001
                self.unusable.setdefault(
                    peer, textwrap.shorten(f"{type(error).__name__}: {error}", REASON_CHARACTERS_MAX)
                )
        return times

    def random(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype)

    def random_int8(self, *shape: int) -> torch.Tensor:
        return (40 * self.random(torch.bfloat16, *shape)).clamp(-127, 127).to(torch.int8)

    def like(self, name: str, type_name: str, shape: list[int]) -> dict[str, Call]:
        """Each way that PyTorch has to do what a kernel of `h3run doctor`'s report does."""
        # This is the name that the doctor's JSON gives a matmul.
        if name == "product":
            return {"PyTorch": self.matmul(type_name, *shape)}
        # A kernel that quantises its output stands beside the plain one that it replaces.
        dtype = DTYPES.get(type_name, torch.bfloat16)
        # PyTorch's is always dense, and in 16 bits.
        if name.startswith("attention"):
            return self.attention(dtype, *shape)
        if name == "swiglu":
            value, gate = self.random(dtype, shape[0], 2 * shape[1]).chunk(2, dim=1)
            return {"PyTorch": lambda: value * functional.silu(gate)}
        if name == "add_norm":
            return {"PyTorch": self.add_norm(dtype, *shape)}
        if name == "qk_norm_rope":
            return {"PyTorch": self.qk_norm_rope(dtype, *shape)}
        return {}

    def matmul(self, type_name: str, rows: int, outputs: int, inputs: int) -> Call:
        if type_name == "i8":
            return partial(torch._int_mm, self.random_int8(rows, inputs), self.random_int8(outputs, inputs).t())
        x, weight = (self.random(DTYPES.get(type_name, torch.bfloat16), count, inputs) for count in (rows, outputs))
        if type_name == "f8":
            x, weight = (operand.to(torch.float8_e4m3fn) for operand in (x, weight))
            one = torch.ones((), device=self.device)
            return lambda: torch._scaled_mm(x, weight.t(), one, one, out_dtype=torch.bfloat16)
        return lambda: functional.linear(x, weight)

    def attention(self, dtype: torch.dtype, rows: int, heads: int, size: int, sequences: int) -> dict[str, Call]:
        q, k, v = (self.random(dtype, sequences, rows, heads, size).transpose(1, 2) for _ in range(3))

        def call(backend: SDPBackend) -> object:
            with sdpa_kernel(backend):
                return functional.scaled_dot_product_attention(q, k, v)

        return {f"PyTorch, {name}": partial(call, backend) for name, backend in ATTENTION_BACKENDS.items()}

    def add_norm(self, dtype: torch.dtype, rows: int, cols: int) -> Call:
        x, branch = (self.random(dtype, rows, cols) for _ in range(2))
        gate, weight, scale, shift = self.random(dtype, 4, cols)
        return lambda: functional.rms_norm(x + gate * branch, [cols], weight, EPS) * (1 + scale) + shift

    def qk_norm_rope(self, dtype: torch.dtype, rows: int, cols: int) -> Call:
        """The video decoder's heads are half the size of the DiT's. Both rotate three quarters of a head."""
        size = 64 if dtype == torch.float16 else 128
        q, k = self.random(dtype, 2, rows, cols // 3 // size, size)
        weight, (cos, sin) = self.random(dtype, size), self.random(dtype, 2, rows, 1, 3 * size // 8)

        def turn(x: torch.Tensor) -> torch.Tensor:
            a, b, rest = functional.rms_norm(x, [size], weight, EPS).split([3 * size // 8] * 2 + [size // 4], dim=-1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)

        return lambda: (turn(q), turn(k))
