#!/bin/sh
# Usage, as root: apt_install.sh PACKAGE...
# Installs packages for their programs alone: no service starts, now or at the next boot.
set -eu

policy=/usr/sbin/policy-rc.d
saved_policy=$policy.before-agensgraph-pool
no_cluster=/etc/postgresql-common/createcluster.d/agensgraph-pool.conf

restore() {
    rm -f "$policy" "$no_cluster"
    [ ! -e "$saved_policy" ] || mv "$saved_policy" "$policy"
}

apt-get update -qq || echo "Some package lists could not be updated; trying those at hand." >&2

[ ! -e "$policy" ] || mv -n "$policy" "$saved_policy"
trap restore EXIT
trap 'exit 130' HUP INT TERM
printf '#!/bin/sh\nexit 101\n' >"$policy"
chmod 755 "$policy"

case " $* " in *" postgresql "* | *" postgresql-postgis "*)
    mkdir -p "$(dirname "$no_cluster")"
    echo 'create_main_cluster = false' >"$no_cluster"
    ;;
esac

DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"

for package; do
    case $package in pgbouncer | pgpool2)
        update-rc.d "$package" disable || echo "Could not keep $package from starting at boot." >&2
        ;;
    esac
done
