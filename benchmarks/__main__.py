"""Runs the benchmarks of docs/performance.md, on Linux. Exits with 1 if a target is missed."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks import conversion, exports, growth, pauses, speed, startup, workloads
from benchmarks.report import Conditions

# Each benchmark, and the flag that names its images, unless it makes its own.
BENCHMARKS = {
    "input": (speed.input_cost, "photos"),
    "training": (speed.training, "photos"),
    "step": (speed.step_extras, "cifar"),
    "serving": (exports.serving, "photos"),
    "server": (exports.server, "photos"),
    "soak": (exports.soak, "photos"),
    "predict": (exports.large_photos, "photos"),
    "convert": (growth.convert_time, "cifar"),
    "scale": (conversion.scale, None),
    "phone_photos": (conversion.phone_photos, "photos"),
    "startup": (startup.startup, "cifar"),
    "pauses": (pauses.evaluations, "photos"),
    "memory": (growth.memory, "photos"),
}
_TEST_DATA = {"photos": "imagenet-sample.tar.gz", "cifar": "cifar10.tar.gz"}
_MOST_IMAGES = 2000  # To take from an archive.


def main(argv: list[str]) -> int:
    parser = _parser()
    flags = parser.parse_args(argv)
    if unknown := [name for name in flags.names if name not in BENCHMARKS]:
        parser.error(f"There is no benchmark {unknown[0]}. Choose from {', '.join(BENCHMARKS)}.")
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if flags.timm_python and not shutil.which(flags.timm_python):
        parser.error(f"--timm_python={flags.timm_python} is not a program.")
    chosen = {name: BENCHMARKS[name] for name in flags.names or BENCHMARKS}

    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        folders = dict.fromkeys(_TEST_DATA, "")
        for flag in {flag for _, flag in chosen.values() if flag}:
            folders[flag] = _folder(getattr(flags, flag), Path(scratch, flag)) or parser.error(
                f"Give --{flag} a folder or tar file that holds .jpg or .jpeg files."
            )
        setting = Conditions(
            folders["photos"], folders["cifar"], flags.timm_python, flags.rounds, Path(scratch)
        )
        for name, (benchmark, _) in chosen.items():
            print(f"## {name}\n\n{benchmark.__doc__}\n", flush=True)
            report = benchmark(setting)
            print(report, end="\n\n", flush=True)
            missed |= any(finding.is_missed for finding in report.findings)
    return int(missed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Of {', '.join(BENCHMARKS)}; by default all.")
    parser.add_argument(
        "--timm_python", help="A Python with timm-requirements.txt; without it, timm is left out."
    )
    data = os.environ.get("TPUTRAIN_TEST_DATA")
    for flag, archive in _TEST_DATA.items():
        doc = f"A folder or tar file of JPEG files; by default $TPUTRAIN_TEST_DATA/{archive}."
        parser.add_argument(f"--{flag}", default=data and os.path.join(data, archive), help=doc)
    parser.add_argument("--rounds", type=int, default=5, help="Turns; twice that for short ones.")
    return parser


def _folder(given: str | None, scratch: Path) -> str | None:
    """A folder with the JPEG files of `given`, if it has any."""
    if given and os.path.isfile(given) and tarfile.is_tarfile(given):
        workloads.unpack(given, scratch, _MOST_IMAGES)
        given = str(scratch)
    return given if given and workloads.jpeg_files(given) else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
