"""h3run's side of compare.py, through its command line alone."""

import hashlib
import json
import re
import subprocess
from functools import cached_property
from pathlib import Path
from typing import Any

from compare_sizes import SMALL, Size

# One warms up, and the others give a median.
PASSES = 4
CHECK_FAILED = 1
DOES_NOT_FIT = 3


def canvas(size: Size) -> list[Any]:
    return ["--width", size.width, "--height", size.height, "--num-frames", size.frames]


class H3run:
    def __init__(self, command: list[str], device: str, size: Size, scratch: Path) -> None:
        self.command, self.device, self.size, self.scratch = command, device, size, scratch

    @cached_property
    def tiny(self) -> Path:
        """The demo's tiny model, which supplies whatever is not being timed."""
        folder = self.scratch / "tiny"
        self.run(["demo", "--device", "cpu", "--keep-model", folder, "--output", self.scratch / "video.mp4"])
        return folder

    def run(self, words: list[Any], statuses: tuple[int, ...] = (0,)) -> subprocess.CompletedProcess[str]:
        command = [*self.command, *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode not in statuses:
            raise SystemExit(f"{done.stdout}{done.stderr}\n{' '.join(command)} ended with {done.returncode}")
        return done

    def time_kernels(self, size: Size) -> Any:
        """The doctor's timings. Whether its other checks pass is for `h3run doctor` itself to say."""
        flags = ["--require-gpu", "--format", "json", "--skip", "disk,kernels,pipeline,rows", "--tokens", size.tokens]
        done = self.run(["doctor", *flags, *canvas(size)], (0, CHECK_FAILED))
        report = json.loads(done.stdout or "{}")
        if not report.get("speed", {}).get("modes"):
            reasons = [check["reason"] for check in map(report.get, ("software", "speed")) if "reason" in (check or {})]
            raise SystemExit(f"{done.stderr}h3run doctor timed no kernels: {'; '.join(reasons)}")
        return report["speed"]

    def modes(self) -> list[str]:
        """The flags of each mode that this device has. The doctor finds them quickly at a small size."""
        if self.device == "cpu":
            return ["--linear bf16", "--vsa-sparsity 0.9"]
        # A run with a LoRA would need its file, and the random models have none.
        return [mode["flags"] for mode in self.time_kernels(SMALL)["modes"] if "--lora" not in mode["flags"]]

    def request(self, flags: str, dit: Path) -> list[Any]:
        # The tiny tokenizer has a token for each byte.
        words = ["--model-path", self.tiny, "--transformer", dit, "--prompt", "x" * self.size.tokens]
        words += [*canvas(self.size), "--device", self.device, "--io", "mapped", "--output", self.scratch / "video.mp4"]
        return [*words, *flags.split(), *([] if "--passes" in flags else ["--passes", PASSES])]

    def generate(self, flags: str, dit: Path, vae: Path | None = None, dump: Path | None = None) -> Any:
        """The run's report."""
        report = self.scratch / "report.json"
        paths = {"--report": report, "--vae": vae, "--dump": dump}
        self.run([*self.request(flags, dit), *(word for pair in paths.items() if pair[1] for word in pair)])
        return json.loads(report.read_text())

    def generate_and_hash(self, flags: str, dit: Path) -> tuple[Any, str]:
        dump = self.scratch / "dump.safetensors"
        return self.generate(flags, dit, dump=dump), hashlib.sha256(dump.read_bytes()).hexdigest()

    def smallest_budget(self, dit: Path) -> str:
        refusal = self.run(self.request("--memory 1MiB", dit), (DOES_NOT_FIT,)).stderr
        if found := re.search(r"--memory ([\d.]+[KMG]iB)", refusal.partition("smallest budget")[2]):
            return found[1]
        raise SystemExit(f"{refusal}\nnames no budget")
