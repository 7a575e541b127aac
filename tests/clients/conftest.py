"""Starts `h3run serve --demo` for the tests that use real clients. H3RUN names the binary."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
H3RUN = Path(os.environ.get("H3RUN", ROOT / "target/debug/h3run")).resolve()


class Server:
    photo = ROOT / "tests/golden/inputs/wide.png"

    def __init__(self, folder):
        self.folder = folder
        self.env = os.environ | {"HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": str(folder / "cache")}
        self.start("127.0.0.1:0")

    def start(self, address):
        # A second name makes it ask for its token, as it does on a network.
        flags = f"serve --demo --device cpu --short-edge 32 --allow-host spark.example --listen {address}"
        self.process = subprocess.Popen(
            [H3RUN, *flags.split()], cwd=self.folder, env=self.env, stdout=subprocess.PIPE, text=True
        )
        self.link = self.process.stdout.readline().removeprefix("Serving at ").strip()
        self.url, self.token = self.link.split("/#token=")

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def restart(self):
        self.kill()
        self.start(self.url.removeprefix("http://"))

    def made_directly(self, *flags):
        """The video that the command line makes on the same model."""
        model = "--no-config --device cpu --model-path outputs/h3run-queue/demo-model --passes 2 -o direct.mp4"
        subprocess.run([H3RUN, *model.split(), *flags], cwd=self.folder, env=self.env, check=True)
        return (self.folder / "direct.mp4").read_bytes()


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path)
    yield server
    server.kill()
