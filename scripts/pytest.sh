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
exec "$venv/bin/python" -m pytest --numprocesses auto --dist loadgroup "$@"
