#!/usr/bin/env bash
# Usage: tests/tputrain/jobs/vm_install.sh FOLDER [SANDBOX...]
# Does here what a job's VM does on an image without TensorFlow, then runs the demo on that
# install, on CPU, under the command SANDBOX if one is given. Downloads several hundred MB.
# PYTHON is the absolute path of a Python with the project's requirements. The `python3` on the
# PATH plays the image's: it needs pip and no TensorFlow, and should be 3.10.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../../..")
mkdir -p "${1:?Usage: tests/tputrain/jobs/vm_install.sh FOLDER [SANDBOX...]}"
cd "$1"
shift

PYTHONPATH=$root "${PYTHON:?Set PYTHON}" -c '
from pathlib import Path
from tputrain.jobs import payload
Path(payload.WHEEL).write_bytes(payload.wheel())'
bash "$root/tputrain/jobs/install.sh" venv tputrain-*.whl

venv/bin/python -m pip check
builds=$(venv/bin/python -m pip list --format=freeze | grep -iE '^tensorflow(.tpu|.cpu)?==')
[[ $builds == tensorflow?tpu==2.19.1 ]] || { echo "Not the TPU build alone: $builds" && exit 1; }
rm -rf demo
TPU_SKIP_MDS_QUERY=1 "$@" venv/bin/tputrain demo --work_dir=demo --json
