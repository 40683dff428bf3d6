#!/bin/sh
# Installs or upgrades inferd as a service, and starts it.
#
# Each run builds a new environment beside the one in use, and switches only once that one accepts
# the config. So a failure before then changes nothing, and a running daemon keeps its own files.
set -eu
umask 022
unset PYTHONPATH # The service will not have it, so nothing there may count as installed.

usage() {
    cat <<END
usage: $0 [--user] [--cuda | --system-cuda | --no-cuda] [--python PYTHON]
  --user         for this user alone, without root
  --cuda         for NVIDIA GPUs, with CUDA and cuDNN; later runs remember it
  --system-cuda  the same, with the system's CUDA 13 and cuDNN 9
  --no-cuda      back to the plain onnxruntime
  --python       Python 3.11 or later; by default that of the last install, or python3
END
}

scope=system cuda='' python=''
while [ $# -gt 0 ]; do
    case $1 in
    --user) scope=user ;;
    --cuda | --system-cuda | --no-cuda) cuda=$1 ;;
    --python=?*) python=${1#*=} ;;
    --python) [ $# -gt 1 ] || { usage >&2 && exit 2; }; python=$2 && shift ;;
    -h | --help) usage && exit ;;
    *) usage >&2 && exit 2 ;;
    esac
    shift
done
here=$(dirname "$(readlink -f "$0")")
# shellcheck source=deploy/places.sh
. "$here/places.sh"

remembered() { cat "$prefix/current/$1" 2>/dev/null || echo "$2"; }

choose_python() {
    [ -n "$python" ] || python=$(command -v "$(remembered python python3)" || echo python3)
    "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        fail "$python is not Python 3.11+ with venv (Debian's python3-venv); name one with --python"
    python=$("$python" -c 'import sys; print(sys._base_executable)') # Not an environment's own.
    case $scope:$(readlink -f "$python") in
    system:/home/* | system:/root/* | system:/tmp/*)
        fail "the service cannot see $python; name a Python outside the home folders with --python"
        ;;
    esac
}

build() {
    echo "Installing into $new"
    "$python" -m venv "$new"
    set -- "$(dirname "$here")"
    [ ! -e "$config/requirements.txt" ] || set -- "$@" --requirement "$config/requirements.txt"
    "$new/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
    case $cuda in
    --cuda) "$new/bin/inferd-install-cuda" >/dev/null ;;
    --system-cuda) "$new/bin/inferd-install-cuda" --no-libraries >/dev/null ;;
    esac
    echo "$cuda" >"$new/cuda"
    echo "$python" >"$new/python"
}

check_config() {
    [ -e "$config/inferd.toml" ] || install -D -m 644 "$here/inferd.toml" "$config/inferd.toml"
    set -- "$new/bin/inferd" --config "$config/inferd.toml" --check-config
    if [ $scope = system ]; then
        install -D -m 644 "$here/sysusers.conf" "$account"
        systemd-sysusers "$account"
        set -- runuser --user inferd -- "$@" # Root could read what the daemon cannot.
    fi
    (cd / && "$@") || fail "nothing was replaced; correct the config, and run this again"
}

switch() {
    ln -sfn "$(basename "$new")" "$prefix/next"
    mv -T "$prefix/next" "$prefix/current"
    mkdir -p "$commands" "$units"
    for name in inferd infer-ctl; do
        is_our_command $name || ln -sT "$prefix/current/bin/$name" "$commands/$name" 2>/dev/null ||
            echo "Left $commands/$name as it is; the new one is $prefix/current/bin/$name" >&2
    done
    if [ $scope = system ]; then
        install -m 644 "$here/inferd.service" "$here/inferd-nvidia.service" "$units"
    else
        install -m 644 "$here/inferd-user.service" "$units/inferd.service"
    fi
}

mkdir -p "$prefix"
exec 9<"$prefix"
flock --nonblock 9 || fail "another install is under way in $prefix"
cuda=${cuda:-$(remembered cuda --no-cuda)}
choose_python

new=$(mktemp -d "$prefix/env-XXXXXX")
trap '[ "$prefix/$(readlink "$prefix/current")" = "$new" ] || rm -rf "$new"' EXIT
trap 'exit 1' HUP INT TERM
chmod 755 "$new"
build
check_config
switch

echo "Starting the service"
manager daemon-reload
manager enable --quiet inferd
manager reset-failed inferd 2>/dev/null || true # Or its earlier failures could bar this start.
manager restart inferd || fail "it did not start; \`journalctl --$scope --unit inferd\` says why"
for old in "$prefix"/env-*; do
    [ "$old" = "$new" ] || rm -rf "$old"
done

echo "inferd is running. Its settings are in $config/inferd.toml."
if [ $scope = system ]; then
    echo "To let a user in, run \`usermod -aG inferd USER\`; it holds from their next login."
else
    echo "To keep it running while you are logged out, run \`loginctl enable-linger\`."
fi
