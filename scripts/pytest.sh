#!/bin/sh
# Usage: pytest.sh VENV [ARGUMENT...]
set -eu
venv=$1
shift

# The tests never touch the user's own database.
unset AGENSGRAPH_DSN
PGVECTOR_BIN=${PGVECTOR_BIN:-$(sh "$(dirname "$0")/pgvector.sh" "$venv")}
PATH=$(cd "$venv/bin" && pwd):$PATH
export PGVECTOR_BIN PATH
# Each test copies a database, which costs less in memory. /dev/shm may forbid running programs,
# so pytest's own files stay where they were.
if [ -z "${TMPDIR:-}" ] && [ "$(df -Pk /dev/shm | awk 'NR == 2 { print $4 }')" -gt 8000000 ]; then
    export TMPDIR=/dev/shm PYTEST_DEBUG_TEMPROOT=/tmp
fi
exec "$venv/bin/python" -m pytest --numprocesses auto --dist loadgroup "$@"
