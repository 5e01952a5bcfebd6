#!/usr/bin/env bash
# Builds a wheel for PYTHON in FOLDER, with every library that it needs but the C and C++ runtimes, CUDA and MPI.
# CMAKE_ARGS passes options.
#
#   scripts/wheel.sh PYTHON FOLDER
set -euo pipefail
python=${1:?give a Python}
folder=$(realpath -m "${2:?give a folder}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$python" -m venv "$scratch/tools"
PATH=$scratch/tools/bin:$PATH
pip install --quiet auditwheel patchelf wheel
pip wheel --no-deps --wheel-dir "$scratch" --config-settings build-dir="$folder" "$(dirname "$0")/.."
auditwheel repair --wheel-dir "$scratch/whole" --exclude 'libcublas*' --exclude 'libmpi*' "$scratch"/*.whl

# The repair forgets where the toolkit's libraries usually are, and they are often not on the loader's path.
wheel unpack --dest "$scratch/open" "$scratch"/whole/*.whl
find "$scratch/open" -name lmsmith-cuda.so -exec patchelf --force-rpath --add-rpath /usr/local/cuda/lib64 {} +
"$(dirname "$0")/licences.sh" "$(echo "$scratch"/open/*)/lmsmith/share/doc/lmsmith/licences" "$scratch"/open/*/*.libs/*
wheel pack --dest-dir "$folder" "$scratch"/open/*
