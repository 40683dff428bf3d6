#!/bin/sh
# Puts onnxruntime-gpu, with CUDA and cuDNN, in an environment that has inferd.
#
# onnxruntime and onnxruntime-gpu unpack into the same folder, and removing either breaks the
# other. pip brings onnxruntime back whenever it installs inferd, so run this again after that.
set -eu

case "$#:${2:-}" in
1:) extras='[cuda,cudnn]' ;;
2:--no-libraries) extras= ;;
*)
    echo "usage: $0 PYTHON [--no-libraries]" >&2
    echo "PYTHON is that of inferd's environment. --no-libraries leaves out CUDA and cuDNN." >&2
    exit 2
    ;;
esac
python=$1
export ORT_DISABLE_TELEMETRY=1

pip() { "$python" -m pip --disable-pip-version-check "$@"; }
version() {
    "$python" -c 'import sys, importlib.metadata as m; print(m.version(sys.argv[1]))' "$1" 2>/dev/null
}
works() {
    "$python" -c 'import onnxruntime as o; assert "CUDAExecutionProvider" in o.get_available_providers()'
}

if ! version inferd >/dev/null; then
    echo "$0: $python is not a Python that has inferd installed" >&2
    exit 1
fi

# Download first: if that fails, nothing has been removed.
pip install --quiet "onnxruntime-gpu$extras>=1.31.1" 'cuda-bindings>=13,<14' 'nvtx>=0.2.11'
if version onnxruntime >/dev/null || ! works 2>/dev/null; then
    wanted=$(version onnxruntime-gpu)
    wheels=$(mktemp -d)
    trap 'rm -rf "$wheels"' EXIT
    pip download --quiet --no-deps --dest "$wheels" "onnxruntime-gpu==$wanted"
    pip uninstall --quiet --yes onnxruntime onnxruntime-gpu
    pip install --quiet --no-deps "$wheels"/*.whl
    works
fi
echo "onnxruntime-gpu $(version onnxruntime-gpu) is installed. Check it with \`infer-ctl doctor\`, and restart the daemon."
