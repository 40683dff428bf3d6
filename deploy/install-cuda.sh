#!/bin/sh
# Runs this clone's inferd-install-cuda in the environment of PYTHON, whichever inferd that has.
set -eu

case ${1:--} in
-*)
    echo "usage: $0 PYTHON [--no-libraries | --undo]" >&2
    echo "PYTHON is that of inferd's environment. --no-libraries leaves out CUDA and cuDNN." >&2
    exit 2
    ;;
esac
python=$1
shift
if ! "$python" -c 'import importlib.metadata as m; m.version("inferd")' 2>/dev/null; then
    echo "$0: $python is not a Python that has inferd installed" >&2
    exit 1
fi
exec "$python" -P "$(dirname "$(readlink -f "$0")")/../daemon/inferd_daemon/install_cuda.py" "$@"
