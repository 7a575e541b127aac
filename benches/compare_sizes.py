"""The request and the models' dimensions that compare.py times."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Size:
    width: int
    height: int
    frames: int
    tokens: int
    # Where the models differ from diffusers' defaults, which are the official release's.
    dit: dict[str, Any]
    vae: dict[str, Any]
    depths: tuple[int, int] = (2, 6)
    real_depth: int = 50

    @property
    def latent_frames(self) -> int:
        return (self.frames - 5) // 17 * 5 + 2

    @property
    def video_rows(self) -> int:
        return self.latent_frames * (self.height // 32) * (self.width // 32)

    @property
    def audio_rows(self) -> int:
        return 2 * round(self.frames * 40 / 24)

    @property
    def rows(self) -> int:
        return self.tokens + self.audio_rows + self.video_rows


REAL = Size(1344, 768, 124, 512, dit={}, vae={})
SMALL = Size(
    *(32, 32, 22, 8),
    dit={"hidden_size": 256, "ffn_dim": 1024, "num_attention_heads": 2, "time_embed_dim": 32},
    vae={"decoder_num_layers": 2, "decoder_num_attention_heads": 2},
)
