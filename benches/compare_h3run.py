"""h3run's side of compare.py, through its command line alone."""

import hashlib
import json
import re
import subprocess
from pathlib import Path
from typing import Any

from compare_models import Size

# One warms up, and the others give a median.
PASSES = 4
DOES_NOT_FIT = 3


class H3run:
    def __init__(self, command: list[str], device: str, size: Size, scratch: Path) -> None:
        self.command, self.device, self.size, self.scratch = command, device, size, scratch
        self.canvas = ["--width", size.width, "--height", size.height, "--num-frames", size.frames]
        # The demo's tiny model supplies whatever is not being timed.
        self.run(["demo", "--device", "cpu", "--keep-model", scratch / "tiny", "--output", scratch / "video.mp4"])

    def run(self, words: list[Any], status: int = 0) -> subprocess.CompletedProcess[str]:
        command = [*self.command, *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != status:
            raise SystemExit(f"{done.stdout}{done.stderr}\n{' '.join(command)}\nended with {done.returncode}")
        return done

    def time_kernels(self) -> Any:
        flags = ["--require-gpu", "--format", "json", "--skip", "disk", "--tokens", self.size.tokens]
        return json.loads(self.run(["doctor", *flags, *self.canvas]).stdout)["speed"]

    def request(self, flags: str, dit: Path) -> list[Any]:
        # The tiny tokenizer has a token for each byte.
        words = ["--model-path", self.scratch / "tiny", "--transformer", dit, "--prompt", "x" * self.size.tokens]
        words += [*self.canvas, "--device", self.device, "--io", "mapped", "--output", self.scratch / "video.mp4"]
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
        refusal = self.run(self.request("--memory 1MiB", dit), DOES_NOT_FIT).stderr
        if found := re.search(r"--memory ([\d.]+[KMG]iB)", refusal.partition("smallest budget")[2]):
            return found[1]
        raise SystemExit(f"{refusal}\nnames no budget")
