import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import Column, Integer, MetaData, inspect

from agensgraph_sqlalchemy import execute_query
from tests.driving import ask


def proposals(engine):
    with engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"include_schemas": True})
        return sorted((each[0], each[1].fullname) for each in compare_metadata(context, MetaData()))


@pytest.mark.parametrize("search_path", ["public", "public, moviekb"])
def test_autogenerate_sees_every_table_but_a_graph_s(stack, dsn, graph, search_path):
    ask(dsn, "CREATE SCHEMA sales; CREATE TABLE sales.film (); CREATE TABLE old ()")
    if graph:
        ask(dsn, "SET graph_path = moviekb; CREATE (:film)-[:sequel]->(:film); CREATE GRAPH north")
    engine = stack.engine(stack.pool(dsn), settings={"search_path": search_path})
    assert proposals(engine) == [("remove_table", "old"), ("remove_table", "sales.film")]
    assert ("film" in inspect(engine).get_table_names("moviekb")) == bool(graph)


@pytest.mark.cypher
def test_cypher_in_a_migration_is_undone_with_it(stack, dsn):
    with stack.engine(stack.pool(dsn)).connect() as connection:
        context = MigrationContext.configure(connection)
        with pytest.raises(KeyError), context.begin_transaction():
            bind = Operations(context).get_bind()
            execute_query(bind, "CREATE GRAPH north")
            execute_query(bind.execution_options(graph="north"), "CREATE (:film {n: %s})", [1])
            assert execute_query(bind, "MATCH (f:film) RETURN f.n").records == [(1,)]
            raise KeyError
    assert ask(dsn, "SELECT count(*) FROM ag_graph WHERE graphname = 'north'") == 0


@pytest.mark.parametrize("template", ["generic", "async"])
def test_alembic_s_own_env_py_runs_on_the_url_in_alembic_ini(template, dsn, url, graph, tmp_path):
    config = Config(ini := tmp_path / "alembic.ini")
    command.init(config, str(tmp_path / "migrations"), template)
    shutil.copy(Path(__file__).parent / "apps/revision.py", tmp_path / "migrations/versions")
    url = url.update_query_dict({"graph": "shop"} if graph else {})
    line = f"sqlalchemy.url = {url.render_as_string(hide_password=False)}"
    ini.write_text(re.sub(r"(?m)^sqlalchemy\.url = .*", line, ini.read_text()))
    # In a process of its own, which sets up logging and does not import the adapter first.
    alembic = [sys.executable, "-W", "error", "-m", "alembic", "-c", ini]
    done = subprocess.run([*alembic, "upgrade", "head"], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert ask(dsn, "SELECT version_num FROM alembic_version") == "first"
    assert ask(dsn, "SELECT to_regclass('by_title')::text") == "by_title"
    if graph:
        assert ask(dsn, "SELECT properties FROM shop.shelf") == {"name": "new"}
        subprocess.run([*alembic, "downgrade", "base"], check=True)
        assert ask(dsn, "SELECT to_regnamespace('shop')") is None


def test_a_migration_can_be_written_out_as_sql_with_no_database():
    output = io.StringIO()
    options = {"as_sql": True, "output_buffer": output}
    context = MigrationContext.configure(url="postgresql+agensgraph_pool://", opts=options)
    Operations(context).create_table("film", Column("id", Integer, primary_key=True))
    assert "id SERIAL NOT NULL" in output.getvalue()
