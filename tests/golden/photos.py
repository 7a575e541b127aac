"""Makes the HEIC and AVIF files in photos/, with libheif's and libavif's own encoders. It needs libavif's `avifenc`.

pip install -r tests/golden/requirements.txt
python tests/golden/photos.py
"""

import subprocess
import tempfile
from pathlib import Path

import pillow_heif
from PIL import Image

FOLDER = Path(__file__).parent / "photos"
QUARTERS = [(200, 60, 50), (60, 160, 70), (40, 80, 190), (220, 200, 30)]


def quarters(width: int, height: int, last_alpha: int | None = None) -> Image.Image:
    """Four flat colours, in rows from the top left. The last may be transparent."""
    picture = Image.new("RGB" if last_alpha is None else "RGBA", (width, height))
    for index, colour in enumerate(QUARTERS):
        alpha = last_alpha if index == 3 and last_alpha is not None else 255
        picture.paste((*colour, alpha), (index % 2 * width // 2, index // 2 * height // 2, width, height))
    return picture


def avifenc(name: str, flags: str, *frames: Image.Image) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        paths = [f"{scratch}/{index}.png" for index in range(len(frames))]
        for path, frame in zip(paths, frames, strict=True):
            frame.save(path)
        subprocess.run(["avifenc", "--min", "2", "--max", "2", *flags.split(), *paths, FOLDER / name], check=True)


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    pillow_heif.register_heif_opener()
    # The last row and column of tiles reach past the picture, as a phone's do.
    quarters(150, 100).save(FOLDER / "tiled.heic", quality=90, tile_size=64)
    quarters(75, 49, 0).save(FOLDER / "transparent.heic", quality=90)
    quarters(64, 64).save(FOLDER / "p3.heic", quality=90, color_primaries=12, transfer_characteristics=13)
    avifenc("turned.avif", "--grid 3x2 --yuv 420 --irot 1 --imir 1", quarters(192, 128, 0))
    avifenc("cropped.avif", "--crop 40,0,24,20 --range limited --cicp 1/13/1", quarters(64, 64))
    avifenc("premultiplied.avif", "--premultiply", quarters(64, 64, 128))
    # HLG's reference white is a signal of 75 %.
    avifenc("hlg.avif", "--depth 10 --cicp 9/18/9", Image.new("RGB", (64, 64), (191, 191, 191)))
    avifenc("animated.avif", "--fps 12", quarters(64, 64, 0), quarters(64, 64, 255), quarters(64, 64, 0))


if __name__ == "__main__":
    main()
