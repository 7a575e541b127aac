"""Makes whole videos from full-size random files, and records their time and memory beside h3run's forecasts.

python benches/whole_video.py target/release/h3run [--json video.json]

It needs no package, weights or network. The exit status is 1 if a run fails or takes more memory than its forecast, or
if a small budget changes the video. docs/speed.md describes the method.
"""

import argparse
import hashlib
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import random_files
from compare_h3run import H3run, canvas
from compare_sizes import REAL, SMALL

# The first starts with no compiled kernels and with the files on disk alone. The second must make the same video.
RUNS = ["--preset fast", "--preset fast --memory 4GiB", "--preset exact"]
SAMPLE_SECONDS = 0.1
# EX_UNAVAILABLE of sysexits.h, by which .ci/gpu knows that the machine lacks something.
UNAVAILABLE = 69
MIB, GIB = 1 << 20, 1 << 30


def gpus_used_bytes() -> list[int]:
    """Of each GPU that has memory of its own. For unified memory, nvidia-smi gives no number."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    words = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
    return [int(word) * MIB for word in words if word.strip().isdigit()]


def available_bytes() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return 1024 * int(fields["MemAvailable"].split()[0])


def timed_run(command: list[str], environment: dict[str, str]) -> dict[str, Any]:
    began = time.perf_counter()
    status = subprocess.run(command, env=environment, check=False).returncode
    return {"exit_status": status, "wall_seconds": time.perf_counter() - began}


def watch(command: list[str], environment: dict[str, str]) -> dict[str, Any]:
    """Runs a command, and measures it from outside. Other programs move the GPU's figure and `MemAvailable` too."""
    used_before, available_before = gpus_used_bytes(), available_bytes()
    gpu_rises, available_falls = [0] if used_before else [], [0]
    with ThreadPoolExecutor() as pool:
        # A thread waits for it, so that a slow nvidia-smi adds nothing to the time.
        running = pool.submit(timed_run, command, environment)
        while not wait([running], SAMPLE_SECONDS).done:
            available_falls.append(available_before - available_bytes())
            gpu_rises += [now - before for now, before in zip(gpus_used_bytes(), used_before, strict=False)]
    peaks = {"device_peak_bytes": max(gpu_rises, default=None), "available_fall_bytes": max(available_falls)}
    return running.result() | peaks


def peak_bytes(device_peak_bytes: int | None, report: dict[str, Any]) -> int:
    """Without a figure for the GPU, h3run's own is used, which on unified memory is the fall in `MemAvailable`."""
    return int(report["peak_bytes"] if device_peak_bytes is None else report["resident_peak_bytes"] + device_peak_bytes)


def make_video(h3run: H3run, request: list[Any], flags: str) -> dict[str, Any]:
    words = [*request, *flags.split()]
    estimate = json.loads(h3run.run(["plan", *words, "--format", "json"]).stdout)["estimate"]
    video, report_file = h3run.scratch / "video.mp4", h3run.scratch / "report.json"
    report_file.unlink(missing_ok=True)
    # The tags would differ with the flags.
    words += ["--no-metadata", "--output", video, "--report", report_file]
    cache = {"XDG_CACHE_HOME": str(h3run.scratch.resolve() / "cache")}
    measured = watch([*h3run.command, *map(str, words)], os.environ | cache)
    row = {"flags": flags, "estimated_seconds": estimate and estimate["seconds"]} | measured
    if measured["exit_status"] != 0:
        return row
    report = json.loads(report_file.read_text())
    return row | {
        "host_peak_bytes": report["resident_peak_bytes"],
        "peak_bytes": peak_bytes(measured["device_peak_bytes"], report),
        "forecast_bytes": report["planned_bytes"],
        "sha256": hashlib.sha256(video.read_bytes()).hexdigest(),
        "report": report,
    }


def print_table(rows: list[dict[str, Any]]) -> None:
    seconds = {"wall": "wall_seconds", "estimate": "estimated_seconds"}
    sizes = {name: f"{name}_peak_bytes" for name in ("device", "host")}
    sizes |= {name: f"{name}_bytes" for name in ("peak", "forecast")}
    print(f"\n{'':30}" + "".join(f"{title:>12}" for title in [*seconds, *sizes]))
    for row in rows:
        cells = [f"{row[key]:.1f} s" if row.get(key) else "-" for key in seconds.values()]
        cells += [f"{row[key] / GIB:.2f} GiB" if row.get(key) else "-" for key in sizes.values()]
        print(f"{row['flags']:30}" + "".join(f"{cell:>12}" for cell in cells), flush=True)


def problems_of(rows: list[dict[str, Any]]) -> list[str]:
    problems = []
    for row in rows:
        if row["exit_status"] != 0:
            problems.append(f"{row['flags']} ended with {row['exit_status']}")
        elif row["peak_bytes"] > row["forecast_bytes"]:
            excess_mib = (row["peak_bytes"] - row["forecast_bytes"]) / MIB
            problems.append(f"{row['flags']} took {excess_mib:.0f} MiB more than its forecast")
    if len({row["sha256"] for row in rows[:2] if "sha256" in row}) > 1:
        problems.append("the small budget changed the video")
    return problems


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("h3run", help="the command that runs h3run")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this script out")
    parser.add_argument("--scratch", type=Path, default=Path(), help="a folder on a disk, with 41 GB free")
    parser.add_argument("--json", type=Path, help="also writes the figures here")
    return parser.parse_args()


def main() -> None:
    args = parse()
    size, dims = (REAL, random_files.REAL) if args.device == "cuda" else (SMALL, random_files.SMALL)
    with tempfile.TemporaryDirectory(prefix="h3run-video-", dir=args.scratch) as scratch:
        h3run, models = H3run(shlex.split(args.h3run), args.device, size, Path(scratch)), Path(scratch, "models")
        # A machine on which h3run cannot run should not have to write the files first.
        h3run.run(["demo", "--device", args.device, "--keep-model", Path(scratch, "tiny"), "-o", f"{scratch}/demo.mp4"])
        contents = random_files.files(dims)
        needed_bytes = sum(tensor.size_bytes for tensors in contents.values() for tensor in tensors)
        if shutil.disk_usage(scratch).free < 1.02 * needed_bytes:
            print(f"{args.scratch} needs {math.ceil(1.02 * needed_bytes / 1e9)} GB free", file=sys.stderr)
            raise SystemExit(UNAVAILABLE)
        began = time.perf_counter()
        random_files.write(models, contents)
        print(f"Wrote {needed_bytes / 1e9:.1f} GB in {time.perf_counter() - began:.0f} s.", flush=True)

        # The demo's tokenizer has a token for each byte.
        request: list[Any] = ["--prompt", "x" * size.tokens, "--tokenizer", Path(scratch, "tiny"), "--no-config"]
        request += ["--model-path", models, "--lora", models / random_files.LORA]
        request += [*canvas(size), "--device", args.device]
        rows = []
        for flags in RUNS:
            rows.append(make_video(h3run, request, flags))
            # After every run, so that one which is cut short still leaves the earlier figures.
            if args.json:
                args.json.write_text(json.dumps({"version": 1, "runs": rows}, indent=2) + "\n")
    print_table(rows)
    raise SystemExit("; ".join(problems_of(rows)) or 0)


if __name__ == "__main__":
    main()
