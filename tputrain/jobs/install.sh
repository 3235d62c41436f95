#!/usr/bin/env bash
# Usage: install.sh FOLDER WHEEL [REQUIREMENT...]
# Installs tputrain in a new environment, on the TPU build of TensorFlow. WHEEL does not require
# `tensorflow`, whose stock build cannot drive a TPU and would overwrite the one that can.
set -euo pipefail
folder=$1
shift

# Prints the installed TensorFlow as a requirement, under whatever name it was published.
installed_tensorflow() {
  "$1" -c '
import importlib.metadata, re
for found in importlib.metadata.distributions():
    name = found.metadata["Name"] or ""
    if re.fullmatch(r"(tensorflow|tf.nightly)(.tpu|.cpu)?", name):
        print(f"{name}=={found.version}")
        break
'
}

# A pod's hosts serve the image's TensorFlow, and the trainer must match them. So an image's own
# is kept, and is named to pip so that its pins on NumPy and protobuf hold.
tensorflow=$(installed_tensorflow python3)
python3 -m venv --clear --without-pip ${tensorflow:+--system-site-packages} "$folder"
python=$folder/bin/python

# Ubuntu's Python comes without ensurepip, and with a pip that is too old to resolve quickly.
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_PROGRESS_BAR=off PIP_ROOT_USER_ACTION=ignore
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
python3 -m pip install --quiet --target "$packages" pip
"$python" -m pip install --quiet --no-compile "${tensorflow:-tensorflow-tpu==2.19.1}" "$@"
echo "Installed tputrain on $(installed_tensorflow "$python")."
