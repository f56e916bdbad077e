# Each command does its own set-up. ARGS= reaches the program that it runs.
PYTHON ?= python3
VENV ?= .venv
OLDEST_PYTHON ?= 3.11
NEWEST_PYTHON ?= 3.14

BIN := $(VENV)/bin
PROJECT := .[fastapi,starlette,django,flask,sqlalchemy,vector,otel]
REQUIRE := sh scripts/require.sh
export PYTHON VENV PROJECT

.PHONY: help demo test test-versions test-programs lint bench chaos sync
.NOTPARALLEL:

help:
	@sed -n 's/^## /make /p' Makefile

## demo           serve the example application on a database
demo: $(VENV)/group-demo
	@test -n "$$AGENSGRAPH_DSN" || $(REQUIRE) postgresql
	@exec $(BIN)/python -m example_apps.demo $(ARGS)

## test           lint, then test on a throwaway server
test: lint test-programs $(VENV)/group-ecosystem
	sh scripts/pytest.sh $(VENV) $(ARGS)

## test-versions  test on the oldest and on the newest Python and dependencies
test-versions: test-programs $(BIN)/uv
	sh scripts/make_environment.sh $(VENV)-oldest $(OLDEST_PYTHON) lowest-direct
	sh scripts/pytest.sh $(VENV)-oldest -m 'not tooling' $(ARGS)
	sh scripts/make_environment.sh $(VENV)-newest $(NEWEST_PYTHON) highest
	sh scripts/pytest.sh $(VENV)-newest -m 'not tooling' $(ARGS)

test-programs:
	@$(REQUIRE) postgresql postgresql-postgis pgbouncer pgpool2 git
	@$(REQUIRE) chromium chromium-driver wrk || { \
		test -z "$(NO_SKIPS)" && echo "Going on without them: their tests will be skipped." >&2; }

## lint           check style, types and the direction of imports
lint: $(VENV)/group-lint $(VENV)/group-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

## bench          measure speed beside other pools
bench: $(VENV)/group-bench
	@$(REQUIRE) postgresql wrk
	@exec $(BIN)/python -m benchmarks $(ARGS)

## chaos          run mixed work through restarts and network faults
chaos: $(VENV)/group-test
	@$(REQUIRE) postgresql pgbouncer
	@exec $(BIN)/python -m tests.chaos $(ARGS)

## sync           generate the sync code from the async code
sync: $(VENV)/group-lint $(VENV)/group-test
	$(BIN)/python scripts/generate_sync.py $(ARGS)

$(VENV)/group-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable "$(PROJECT)" --group $*
	@touch $@

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: name one, as in make test PYTHON=python3.12")'
	@$(REQUIRE) python3-venv
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
