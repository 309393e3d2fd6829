#!/bin/sh
# Installs kvq, with its kernels, into the Python environment of an engine's image.
# Usage: install.sh SOURCE_FOLDER
set -eu

# The engine's own packages must not move.
pins=$(mktemp)
trap 'rm -f "$pins"' EXIT
python3 -m pip list --format=freeze | grep -iE '^(torch|transformers|fastapi|pydantic|numpy)==' >"$pins"

KVQ_KERNELS=require KVQ_CUDA_ARCHS=${KVQ_CUDA_ARCHS:-all} python3 -m pip install --no-cache-dir --constraint "$pins" "$1"
python3 -I -c 'import sys; from kvq_plugin.ops import kernels; sys.exit(kernels.load())'
