#!/usr/bin/env bash
# Puts what some tests need into folders of .venv: the oldest diffusers that we support, CUTLASS's
# headers, NVIDIA's disassembler, and CUDA 13's compiler if the machine has none.
set -euo pipefail
cd "$(dirname "$0")/.."

# provide FOLDER PINS...
provide() {
  local folder=.venv/$1
  shift
  [[ $(cat "$folder/pins" 2>/dev/null) != "$*" ]] || return 0
  echo "Installing into $folder: $*"
  rm -rf "$folder"
  .venv/bin/python -m pip install --quiet --no-deps --target "$folder" "$@"
  echo "$*" >"$folder/pins"
}

provide oldest diffusers==0.35.2
provide cutlass nvidia-cutlass==4.2.0.0
provide disassembler nvidia-cuda-cuobjdump==13.2.86 nvidia-cuda-nvdisasm==13.2.86
if [[ $(PATH=$PATH:/usr/local/cuda/bin nvcc --version 2>/dev/null) != *"release 13."* ]]; then
  provide cuda nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-crt==13.0.88 \
    nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85
fi
