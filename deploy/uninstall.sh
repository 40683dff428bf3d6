#!/bin/sh
# Stops the service, and removes what install.sh put in place.
set -eu

usage() {
    cat <<END
usage: $0 [--user] [--purge]
  --user   this user's service, and not the system's
  --purge  also delete the config, the models, jobs and traces, the cache and the account
END
}

scope=system purge=''
for word; do
    case $word in
    --user) scope=user ;;
    --purge) purge=yes ;;
    -h | --help) usage && exit ;;
    *) usage >&2 && exit 2 ;;
    esac
done
# shellcheck source=deploy/places.sh
. "$(dirname "$(readlink -f "$0")")/places.sh"

[ ! -e "$units/inferd.service" ] || manager disable --quiet --now inferd
for name in inferd infer-ctl; do
    ! is_our_command $name || rm "$commands/$name"
done
rm -rf "$prefix" "$units/inferd.service" "$units/inferd-nvidia.service"
[ $scope = user ] || rm -rf "$account" /run/inferd
manager daemon-reload
manager reset-failed inferd 2>/dev/null || true

if [ -z "$purge" ]; then
    echo "inferd is removed. Any $config, $state and $cache stay; --purge deletes them."
    exit
fi
rm -rf "$config" "$state" "$cache"
if [ $scope = system ]; then
    rm -rf /etc/systemd/system/inferd.service.d
    ! getent passwd inferd >/dev/null || userdel inferd 2>/dev/null || fail "cannot delete the user inferd"
    ! getent group inferd >/dev/null || groupdel inferd
else
    rm -rf "$(dirname "$config")/systemd/user/inferd.service.d" "$cache-digests"
fi
echo "inferd is removed, with its config and its data."
