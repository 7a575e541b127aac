"""Times h3run beside the fastest peer that is installed: each kernel, a DiT pass, and the video decoder.

python benches/compare.py target/release/h3run [--only kernels,passes,decoder,streaming]

The kernels need only PyTorch, and the targets of the 8-bit ones comfy-kitchen. The other parts need diffusers and
safetensors. No part needs weights or a network. docs/speed.md describes the method.
"""

from __future__ import annotations

import argparse
import json
import shlex
import statistics
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from compare_h3run import H3run
from compare_peers import EXACT_BACKENDS, KITCHEN, QUANTISED_BACKENDS, Peers
from compare_sizes import REAL, SMALL, Size
from compare_torch import Torch

if TYPE_CHECKING:
    from compare_models import Models

PARTS = ("kernels", "passes", "decoder", "streaming")
DIFFUSERS_REMEDY = "pip install 'diffusers>=0.43' safetensors"
# Every pass that is timed is one with Sol-Attn.
FAST = "--preset fast --exact-passes 0 --full-every 1"
# The most that a pass with these flags may take of diffusers' with its fastest exact backend.
PASS_RATIOS_MAX = {"--linear bf16": 0.9, FAST: 0.3}
# For the DiT's 8-bit kernels, beside comfy-kitchen's.
QUANTISED_RATIO_MAX = 1.0
DECODE_RATIO_MAX = 0.65
STREAMING_RATIO_MAX = 1.03
# A kernel with a smaller share of its stage gets no line.
SHARE_MIN = 0.001


class Results:
    """Prints each figure as it comes, so that a run which is cut short still tells something."""

    def __init__(self, has_targets: bool) -> None:
        self.has_targets = has_targets
        self.rows: list[dict[str, Any]] = []
        self.section = ""

    def begin(self, title: str) -> None:
        self.section = title
        print(f"\n{title}\n  {'':48}{'h3run':>26}{'the fastest peer':>26}{'ratio':>8}", flush=True)

    def add(
        self,
        name: str,
        ours: float,
        peers: dict[str, float],
        limit: float | None = None,
        work: Any = None,
        note: str = "",
    ) -> None:
        """Compares with the fastest of `peers`, which has the seconds of each."""
        peer = min(peers, key=peers.__getitem__, default="")
        theirs = peers.get(peer)
        ratio = ours / theirs if theirs else None
        limit = limit if self.has_targets else None
        is_met = None if limit is None or ratio is None else ratio <= limit
        verdict = "" if is_met is None else f"  target {limit}: {'met' if is_met else 'MISSED'}"
        # Dense attention does more arithmetic than the sparse kernel beside it, so it gets no rate.
        cells = f"{describe(ours, work):>26}{describe(theirs, None if 'sparse' in name else work):>26}"
        print(f"  {name:48}{cells}{'-' if ratio is None else f'{ratio:.3f}':>8}{note}  {peer}{verdict}", flush=True)
        row = {"section": self.section, "name": name, "seconds": ours, "other_seconds": theirs, "ratio": ratio}
        self.rows.append(row | {"peer": peer or None, "peer_seconds": peers, "ratio_max": limit, "is_met": is_met})


def describe(seconds: float | None, work: Any) -> str:
    if not seconds:
        return "-"
    taken = f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.3f} ms"
    if work is None:
        return taken
    rate = (
        f"{work['flops'] / 1e12 / seconds:.1f} TFLOP/s"
        if work["flops"]
        else f"{work['bytes'] / 1e9 / seconds:.0f} GB/s"
    )
    return f"{taken}, {rate}"


def call_seconds(step: dict[str, Any], steps: list[dict[str, Any]]) -> float:
    """8-bit attention includes the kernels that quantise for it and choose its tiles, as its peers' calls do."""
    if not step["name"].startswith("attention_8bit"):
        return float(step["call_seconds"])
    others = (other for other in steps if other["family"] == "attention" and not other["name"].startswith("attention"))
    return float(step["call_seconds"] + sum(other["seconds"] for other in others) / step["calls"])


def compare_kernels(results: Results, speed: dict[str, Any], peers: Peers) -> list[str]:
    """Returns the kernels whose target could not be checked, for lack of comfy-kitchen's."""
    # The draft is the doctor's only mode with Sol-Attn.
    modes = [*speed["modes"], *filter(None, [speed["draft"]])]
    tables = [(f"A DiT pass with {mode['flags']}", mode, "denoise") for mode in modes]
    unchecked = set()
    for title, mode, name in [*tables, ("The video decoder", modes[0], "video_decode")]:
        steps = stage(mode, name)["steps"]
        total = sum(step["seconds"] for step in steps)
        results.begin(f"{title}: its kernels take {describe(total, None)}")
        for step in (step for step in steps if step["seconds"] >= SHARE_MIN * total):
            label = f"{step['name']} {step['dtype']} {'x'.join(map(str, step['shape']))}"
            ours, theirs = call_seconds(step, steps), peers.seconds(step, mode["flags"])
            share = f"{100 * step['seconds'] / total:7.1f} %"
            if KITCHEN in theirs:
                results.add(label, ours, {KITCHEN: theirs[KITCHEN]}, QUANTISED_RATIO_MAX, step, share)
            elif step["name"].startswith("attention_8bit") or (step["name"], step["dtype"]) == ("product", "i8"):
                unchecked.add(step["name"])
            if KITCHEN not in theirs or min(theirs.values()) < theirs[KITCHEN]:
                results.add(label, ours, theirs, None, step, share)
    return sorted(unchecked)


def at_real_depth(size: Size, seconds: list[float]) -> float:
    """From two depths, so that what lies outside the blocks is counted once."""
    (few, more), (short, long) = size.depths, seconds
    return long + (long - short) / (more - few) * (size.real_depth - more)


def median_pass(report: dict[str, Any]) -> float:
    """The first pass waits for weights and loads kernels."""
    return float(statistics.median(report["pass_seconds"][1:]))


def stage(report: dict[str, Any], name: str) -> Any:
    return next(stage for stage in report["stages"] if stage["name"] == name)


def compare_passes(results: Results, h3run: H3run, models: Models) -> None:
    size = models.size
    exact, quantised = (
        {peer: at_real_depth(size, seconds) for peer, seconds in models.time_passes(backends).items()}
        for backends in (EXACT_BACKENDS, QUANTISED_BACKENDS)
    )
    if not exact:
        raise SystemExit(f"diffusers ran no pass: {models.pytorch.unusable}")
    results.begin(f"A whole DiT pass, from {size.depths[0]} and {size.depths[1]} blocks, scaled to {size.real_depth}")
    passes = {}
    for flags in [*h3run.modes(), FAST]:
        folders = [models.dit(depth, has_gates="--vsa-sparsity" in flags) for depth in size.depths]
        passes[flags] = at_real_depth(size, [median_pass(h3run.generate(flags, folder)) for folder in folders])
        results.add(flags, passes[flags], exact, PASS_RATIOS_MAX.get(flags))
    if quantised:
        results.begin("The same, beside diffusers with 8-bit attention")
        for flags, seconds in passes.items():
            results.add(flags, seconds, quantised)


def compare_decoders(results: Results, h3run: H3run, models: Models) -> None:
    theirs = models.time_decoder(EXACT_BACKENDS)
    if not theirs:
        raise SystemExit(f"diffusers decoded nothing: {models.pytorch.unusable}")
    report = h3run.generate("--passes 1", models.dit(models.size.depths[0]), models.vae())
    results.begin("The video decoder at its whole depth; h3run also loads it and feeds the MP4 encoder")
    results.add("decode", stage(report, "video_decode")["seconds"], theirs, DECODE_RATIO_MAX)


def compare_budgets(results: Results, h3run: H3run, models: Models) -> bool:
    """Whether the two budgets give the same bytes."""
    dit = models.dit(models.size.depths[1])
    resident, resident_hash = h3run.generate_and_hash("", dit)
    streamed, streamed_hash = h3run.generate_and_hash(f"--memory {h3run.smallest_budget(dit)}", dit)
    reads = [stage(report, "denoise")["read_bytes"] for report in (streamed, resident)]
    if reads[0] <= reads[1]:
        raise SystemExit("the smallest budget read no more than the largest, so streaming cannot be measured")
    results.begin("Blocks streamed from the page cache, at the smallest budget")
    name = f"a pass, in a run that read {reads[0] / reads[1]:.1f} times as much"
    results.add(name, median_pass(streamed), {"every block resident": median_pass(resident)}, STREAMING_RATIO_MAX)
    print(f"  The two budgets give {'the same' if streamed_hash == resident_hash else 'DIFFERENT'} bytes.")
    return streamed_hash == resident_hash


def parts(text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in PARTS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(PARTS)}")
    return [name for name in PARTS if name in text.split(",")]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("h3run", help="the command that runs h3run")
    parser.add_argument("--only", type=parts, default=PARTS, metavar="LIST", help=f"any of {','.join(PARTS)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this script out")
    parser.add_argument("--h3run-device", choices=["cuda", "cpu"], help="if it is not PyTorch's")
    parser.add_argument("--scratch", type=Path, default=Path(), help="a folder on a disk, with 20 GB free")
    parser.add_argument("--json", type=Path, help="also writes the figures here")
    return parser.parse_args()


def main() -> None:
    args, began = parse(), time.perf_counter()
    torch.set_grad_enabled(False)
    if args.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU; --device cpu tries this script at a small size")
    size, device = (REAL if args.device == "cuda" else SMALL), args.h3run_device or args.device
    pytorch, results = Torch(args.device), Results(has_targets=args.device == device == "cuda")
    print(f"{size.width}x{size.height}x{size.frames}, {size.rows} rows, random weights; {pytorch.describe()}")
    if not results.has_targets:
        print("This is a trial at a small size. Its figures say nothing about a GPU.")

    software, has_same_bytes = pytorch.describe(), None
    # Each part that could not run, and why.
    not_run: dict[str, str] = {}
    with tempfile.TemporaryDirectory(prefix="h3run-compare-", dir=args.scratch) as scratch:
        h3run = H3run(shlex.split(args.h3run), device, size, Path(scratch))
        model_parts = [part for part in args.only if part != "kernels"]
        if "kernels" in args.only and device == "cuda":
            unchecked = compare_kernels(results, h3run.time_kernels(size), Peers(pytorch, size))
            if unchecked and results.has_targets:
                reason = pytorch.unusable.get(KITCHEN, f"pip install {KITCHEN}")
                not_run["the 8-bit kernels"] = f"{KITCHEN} ran nothing like {', '.join(unchecked)}; {reason}"
        elif not model_parts:
            not_run["kernels"] = "h3run times its kernels only with CUDA"
        if model_parts:
            try:
                # This is imported here so that the kernels can be compared without diffusers.
                from compare_models import Models
            except ImportError as error:
                not_run |= dict.fromkeys(model_parts, f"{error}; {DIFFUSERS_REMEDY}")
            else:
                models = Models(size, pytorch, Path(scratch))
                software += f", with {models.software}"
                print(f"\nThe models are built by {models.software}.")
                if "passes" in model_parts:
                    compare_passes(results, h3run, models)
                if "decoder" in model_parts:
                    compare_decoders(results, h3run, models)
                if "streaming" in model_parts:
                    has_same_bytes = compare_budgets(results, h3run, models)

    for peer, reason in pytorch.unusable.items():
        print(f"Left out where it failed, {peer}: {reason}")
    if args.json:
        figures = {"version": 1, "software": software, "has_same_bytes": has_same_bytes, "rows": results.rows}
        figures |= {"not_run": not_run, "unusable_peers": pytorch.unusable}
        args.json.write_text(json.dumps(figures, indent=2) + "\n")
    print(f"\nTook {time.perf_counter() - began:.0f} s.", flush=True)
    problems = [f"Could not compare {part}: {reason}" for part, reason in not_run.items()]
    if missed := [row["name"] for row in results.rows if row["is_met"] is False]:
        problems.append(f"Targets missed: {'; '.join(missed)}.")
    if has_same_bytes is False:
        problems.append("Streaming changed the bytes.")
    raise SystemExit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
