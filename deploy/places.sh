# shellcheck shell=sh disable=SC2034,SC2154
# Where the installer puts things, for a $scope of "system" or "user". The units name these too.

fail() {
    echo "$0: $*" >&2
    exit 1
}

if [ "$scope" = system ]; then
    [ "$(id -u)" = 0 ] || fail "the system's service takes root; use sudo, or --user for your own"
    prefix=/opt/inferd
    commands=/usr/local/bin
    units=/usr/local/lib/systemd/system
    account=/usr/local/lib/sysusers.d/inferd.conf
    config=/etc/inferd
    state=/var/lib/inferd
    cache=/var/cache/inferd
else
    prefix=${HOME:?}/.local/lib/inferd
    commands=$HOME/.local/bin
    units=${XDG_DATA_HOME:-$HOME/.local/share}/systemd/user
    config=${XDG_CONFIG_HOME:-$HOME/.config}/inferd
    state=${XDG_STATE_HOME:-$HOME/.local/state}/inferd
    cache=${XDG_CACHE_HOME:-$HOME/.cache}/inferd
fi

manager() { systemctl "--$scope" "$@"; }
is_our_command() { [ "$(readlink "$commands/$1")" = "$prefix/current/bin/$1" ]; }

manager show --property Version >/dev/null || fail "systemd's $scope manager does not answer"
