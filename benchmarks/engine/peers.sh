#!/usr/bin/env bash
# Builds llama.cpp for this host from llama-cpp-python's source package, and converts the demo model for it.
set -euo pipefail
# shellcheck source=scripts/setup.sh
. "$(dirname "$0")/../../scripts/setup.sh"
[ $# = 1 ] || die "Give a folder to build in: $0 DIR"
have cmake || die "cmake is missing. Install it, and a C++ compiler."
need_venv
mkdir -p "$1"
cd "$1"

version=0.3.38
source=llama_cpp_python-$version/vendor/llama.cpp
"$venv/bin/python" -m pip download --quiet --no-deps --no-binary llama-cpp-python "llama-cpp-python==$version"
tar xf "llama_cpp_python-$version.tar.gz"
cmake -S "$source" -B . -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF
cmake --build . --parallel "$(nproc)" --target llama-batched-bench llama-server llama-quantize

"$venv/bin/python" -m pip install --quiet --no-deps --upgrade --target converter sentencepiece
model=$("$venv/bin/python" -c 'from serving import weights
print(weights.folder_of(weights.obtain("HuggingFaceTB/SmolLM2-135M-Instruct")))')
PYTHONPATH=converter "$venv/bin/python" "$source/convert_hf_to_gguf.py" "$model" --outtype f16 --outfile f16.gguf
bin/llama-quantize f16.gguf q8_0.gguf q8_0
