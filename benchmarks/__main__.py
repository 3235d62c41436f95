"""Runs the benchmarks of docs/performance.md, on Linux. Exits with 1 if a target is missed."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks import conversion, exports, growth, labelling, pauses, speed, startup, workloads
from benchmarks.report import Conditions

# Each benchmark's function, and the flag that gives its images (None if it generates them).
BENCHMARKS = {
    "input": (speed.input_cost, "photos"),
    "training": (speed.training, "photos"),
    "step": (speed.step_extras, "cifar"),
    "probe": (speed.probe_pass, "photos"),
    "serving": (exports.serving, "photos"),
    "server": (exports.server, "photos"),
    "soak": (exports.soak, "photos"),
    "predict": (exports.large_photos, "photos"),
    "convert": (growth.convert_time, "cifar"),
    "scale": (conversion.scale, None),
    "phone_photos": (conversion.phone_photos, "photos"),
    "label": (labelling.answer_time, None),
    "startup": (startup.startup, "cifar"),
    "pauses": (pauses.evaluations, "photos"),
    "memory": (growth.memory, "photos"),
}
_TEST_DATA = {"photos": "imagenet-sample.tar.gz", "cifar": "cifar10.tar.gz"}
_MAX_ARCHIVE_IMAGES = 2000


def main(argv: list[str]) -> int:
    parser = _parser()
    flags = parser.parse_args(argv)
    for name in flags.names:
        if name not in BENCHMARKS:
            parser.error(f"There is no benchmark {name}. Choose from {', '.join(BENCHMARKS)}.")
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if flags.timm_python and not shutil.which(flags.timm_python):
        parser.error(f"--timm_python={flags.timm_python} is not a program.")
    chosen = {name: BENCHMARKS[name] for name in flags.names or BENCHMARKS}

    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        folders = dict.fromkeys(_TEST_DATA, "")
        needed_flags = {flag for _, flag in chosen.values() if flag}
        for flag in needed_flags:
            folder = _jpeg_folder(getattr(flags, flag), Path(scratch, flag))
            if folder is None:
                parser.error(f"Give --{flag} a folder or tar file that holds .jpg or .jpeg files.")
            folders[flag] = folder
        conditions = Conditions(
            folders["photos"], folders["cifar"], flags.timm_python, flags.rounds, Path(scratch)
        )
        for name, (benchmark, _) in chosen.items():
            print(f"## {name}\n\n{benchmark.__doc__}\n", flush=True)
            report = benchmark(conditions)
            print(report, end="\n\n", flush=True)
            missed |= any(measurement.is_missed for measurement in report.measurements)
    return int(missed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Any of {', '.join(BENCHMARKS)}. Default: all.")
    parser.add_argument(
        "--timm_python",
        help="A Python that has timm-requirements.txt installed. Default: skip timm.",
    )
    data = os.environ.get("TPUTRAIN_TEST_DATA")
    for flag, archive in _TEST_DATA.items():
        doc = f"A folder or tar file of JPEG files. Default: $TPUTRAIN_TEST_DATA/{archive}."
        default = os.path.join(data, archive) if data else None
        parser.add_argument(f"--{flag}", default=default, help=doc)
    parser.add_argument(
        "--rounds",
        type=int,
        default=5,
        help="Times to repeat a measurement. Short ones get twice as many.",
    )
    return parser


def _jpeg_folder(path: str | None, scratch: Path) -> str | None:
    """Returns a folder of JPEG files, or None if `path` has none. A tar file is unpacked first."""
    if not path:
        return None
    if os.path.isfile(path) and tarfile.is_tarfile(path):
        workloads.unpack(path, scratch, _MAX_ARCHIVE_IMAGES)
        path = str(scratch)
    return path if workloads.jpeg_files(path) else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
