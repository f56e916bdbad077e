#!/bin/sh
# Usage, from the Makefile: make_environment.sh DIRECTORY PYTHON_VERSION lowest-direct|highest
# Makes a test environment with the oldest or the newest dependencies that pyproject.toml admits.
set -eu
directory=$1 version=$2 resolution=$3
uv=$VENV/bin/uv

if ! python=$("$uv" python find --system "$version" 2>/dev/null); then
    if command -v micromamba >/dev/null; then
        prefix=$(cd "$VENV" && pwd)/python-$version
        python=$prefix/bin/python
        [ -x "$python" ] || micromamba create -q -y -p "$prefix" -c conda-forge "python=$version"
    else
        python=$version # uv downloads it
    fi
fi
"$uv" venv --quiet --clear --python "$python" "$directory"

# Pinned apart from the test tools, which have no lower bounds and stay current.
"$uv" pip compile --quiet --python "$directory/bin/python" --resolution "$resolution" \
    --all-extras --no-deps --no-header --no-annotate pyproject.toml -o "$directory/pins.txt"
"$uv" pip install --quiet --python "$directory/bin/python" --constraint "$directory/pins.txt" \
    --editable "$PROJECT" --group test

"$directory/bin/python" --version
cat "$directory/pins.txt"
