"""The work that both sides of a comparison do. timm's environment imports this too."""

from __future__ import annotations

import tarfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import turns

# Input: a random crop, a flip and RandAugment.
INPUT_SIZE, INPUT_BATCH, LAYERS, MAGNITUDE, MIXING_ALPHA = 224, 64, 2, 15, 0.2
# Training, with SGD. Our names for the models, and timm's.
MODELS = {"resnet18": "resnet18", "efficientnetv2-b0": "tf_efficientnetv2_b0"}
TRAIN_SIZE, TRAIN_BATCH, CLASSES = 128, 32, 1000
SERVED_MODEL, SERVED_SIZE, SERVED_BATCH = "resnet18", 224, 32
SERVED_WEIGHTS, BARE_BATCHES = "hf://timm/resnet18.a1_in1k", (4, 8, 16, 32)

_SUFFIXES = (".jpg", ".jpeg")


def jpeg_files(folder: str) -> list[Path]:
    return [path for path in sorted(Path(folder).rglob("*")) if path.suffix.lower() in _SUFFIXES]


def unpack(archive: str, folder: Path, most: int) -> None:
    """Writes a tar file's first JPEG files into `folder`."""
    folder.mkdir()
    with tarfile.open(archive) as tar:
        members = (m for m in tar if m.isfile() and m.name.lower().endswith(_SUFFIXES))
        for number, member in zip(range(most), members, strict=False):
            content = tar.extractfile(member)
            assert content
            (folder / f"{number:06}.jpg").write_bytes(content.read())


def serving_turn(answer: Callable[[list[bytes]], object], photos: str) -> turns.Turn:
    """Every turn sends the same files: a quarter of them one at a time, and then all at once."""
    files = [file.read_bytes() for file in (jpeg_files(photos) * SERVED_BATCH)[:SERVED_BATCH]]
    singles = files[::4]

    def turn() -> turns.Figures:
        alone = turns.timed(lambda: [answer([file]) for file in singles], len(singles), seconds=0)
        together = turns.timed(lambda: answer(files), 1, seconds=0)
        return {
            "ms_for_1": 1000 / alone[turns.SPEED],
            f"ms_for_{SERVED_BATCH}": 1000 / together[turns.SPEED],
        }

    return turn
