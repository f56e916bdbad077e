#!/bin/sh
# Usage: require.sh PACKAGE...
# Names each of these Debian packages whose program is missing, and installs it.
set -eu

on_path() { PATH="$PATH:/usr/sbin" command -v "$1" >/dev/null; }

present() {
    case $1 in
    postgresql)
        on_path ag_ctl || on_path postgres || ls /usr/lib/postgresql/*/bin/postgres >/dev/null 2>&1
        ;;
    postgresql-*-pgvector) dpkg -L "$1" 2>/dev/null | grep -q vector.control ;;
    python3-venv) "${PYTHON:-python3}" -c 'import ensurepip' 2>/dev/null ;;
    postgresql-postgis) ls /usr/share/postgresql/*/extension/postgis.control >/dev/null 2>&1 ;;
    pgpool2) on_path pgpool ;;
    chromium-driver) on_path chromedriver ;;
    *) on_path "$1" ;;
    esac
}

give_up() {
    echo "$1" >&2
    exit 1
}

missing=
for package; do
    present "$package" || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

echo "Missing system packages:$missing" >&2
command -v apt-get >/dev/null ||
    give_up "There is no apt here. Install them with your package manager, then run this again."

installer="$(dirname "$0")/apt_install.sh"
# Package names hold no spaces, so $missing is split on purpose.
[ "$(id -u)" != 0 ] || exec sh "$installer" $missing

by_hand="To install them without starting a service, run as root: sh $installer$missing"
command -v sudo >/dev/null && [ -t 0 ] || give_up "$by_hand"
printf 'Install them with sudo and apt, starting no service? [y/N] ' >&2
read -r answer || answer=
case $answer in
[yY] | [yY][eE][sS]) exec sudo sh "$installer" $missing ;;
*) give_up "$by_hand" ;;
esac
