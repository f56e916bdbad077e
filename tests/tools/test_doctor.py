import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from agensgraph_pool._cli import main
from agensgraph_pool.testing import PgBouncer, Server

PASSWORD = "hunter2secret"


@pytest.fixture(scope="module")
def small():
    """37 slots, a role limited to 10, another with no limit, and a database limited to 20."""
    with Server({"max_connections": 40, "log_statement": "all"}, PASSWORD) as server:
        with psycopg.connect(server.dsn, autocommit=True) as conn:
            conn.execute(f"CREATE ROLE app LOGIN PASSWORD '{PASSWORD}' CONNECTION LIMIT 10")
            conn.execute(f"CREATE ROLE reports LOGIN PASSWORD '{PASSWORD}'")
            conn.execute("CREATE DATABASE films CONNECTION LIMIT 20")
            conn.execute("CREATE DATABASE sleepy")
            conn.execute("ALTER DATABASE sleepy SET idle_session_timeout = '5min'")
        yield server


@pytest.fixture
def doctor(capsys):
    def run(*args):
        code = main(["doctor", *args, "--json"])
        out, err = capsys.readouterr()
        assert PASSWORD not in out + err
        return code, json.loads(out)

    return run


def limits(report):
    return {each["name"]: (each["allowed"], each["planned"]) for each in report["limits"]}


SLOTS = "max_connections 40 less 3 reserved"


@pytest.mark.parametrize(("workers", "code"), [("37", 0), ("38", 1)])
def test_a_plan_fits_up_to_the_last_unreserved_slot(doctor, small, workers, code):
    exit_code, report = doctor(small.dsn, "--workers", workers, "--max-size", "1")
    assert (exit_code, report["fits"]) == (code, code == 0)
    assert limits(report) == {SLOTS: (37, int(workers))}
    assert report["pooler"] is None


def test_services_and_jobs_count_against_their_own_roles_and_databases(doctor, small):
    code, report = doctor(
        make_conninfo(small.dsn, user="app", dbname="films"),
        *("--service", "web=2x4"),
        *("--service", "charts=3x5,role=reports"),
        *("--job", "backup=2,database=postgres"),
    )
    assert code == 1
    assert limits(report) == {SLOTS: (37, 25), "role app": (10, 10), "database films": (20, 23)}


def test_a_poolers_limits_without_a_pooler_are_reported_as_unused(doctor, small):
    code, report = doctor(small.dsn, "--pooler-clients", "5")
    assert code == 0
    assert any("--pooler-clients" in warning for warning in report["warnings"])


def test_a_superuser_is_not_held_to_a_databases_limit(doctor, small):
    code, report = doctor(make_conninfo(small.dsn, dbname="films"), "--workers", "2")
    assert (code, limits(report)) == (0, {SLOTS: (37, 32)})


def test_holders_are_counted_with_or_without_the_right_to_see_their_state(doctor, own_server):
    with ExitStack() as stack:
        holder, waiter = (
            stack.enter_context(
                psycopg.connect(own_server.dsn, application_name="shop", autocommit=True)
            )
            for _ in range(2)
        )
        holder.execute("CREATE ROLE guest LOGIN; SELECT pg_advisory_lock(1)")
        waiter.pgconn.send_query(b"SELECT pg_advisory_lock(1)")
        stack.callback(waiter.close)
        while not holder.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount:
            pass
        _, seen = doctor(own_server.dsn, "--cores", "4")
        _, guessed = doctor(make_conninfo(own_server.dsn, user="guest"), "--max-size", "97")

    def shop(report):
        return {h["state"]: h["connections"] for h in report["holders"] if h["application"]}

    assert shop(seen) == {"active": 1, "idle": 1}
    assert seen["activity"]["active_per_core"] == 0.25
    assert shop(guessed) == {None: 2}
    assert guessed["activity"]["hidden"] == guessed["activity"]["connections"]
    assert "outside the plan" in guessed["warnings"][0]


def test_an_idle_timeout_shorter_than_the_pools_is_a_warning(doctor, small):
    dsn = make_conninfo(small.dsn, dbname="sleepy")
    code, report = doctor(dsn)
    assert code == 0
    assert "(300 s) is shorter than the pool's max_idle (600 s)" in report["warnings"][0]
    assert doctor(dsn, "--max-lifetime", "240")[1]["warnings"] == []


@pytest.mark.cypher
def test_the_version_and_graphs_are_reported_to_any_role_through_a_pooler(doctor, own_server):
    dsn = own_server.create_database("moviekb")
    with psycopg.connect(dsn) as conn:
        conn.execute("CREATE ROLE guest LOGIN")
        version = conn.info.parameter_status("agversion")
    with PgBouncer(own_server, users={"guest": ""}) as bouncer:
        _, report = doctor(make_conninfo(bouncer.dsn_for(dsn), user="guest"))
    assert (report["server"]["agensgraph"], report["server"]["graphs"]) == (version, ["moviekb"])


@pytest.mark.parametrize(("mode", "code"), [("transaction", 0), ("statement", 0), ("session", 1)])
def test_behind_pgbouncer_the_server_gets_only_its_pool(doctor, small, mode, code):
    with PgBouncer(small, mode, {"reserve_pool_size": 2, "client_idle_timeout": 90}) as bouncer:
        exit_code, report = doctor(bouncer.dsn, "--workers", "12", "--max-size", "16")
    assert exit_code == code
    assert report["pooler"]["modes"] == [mode]
    assert limits(report)[SLOTS] == (37, 22)
    assert limits(report)["pooler's clients"] == (500, 192)
    assert "client_idle_timeout (90 s)" in report["warnings"][0]


@pytest.mark.parametrize("settings", [{"max_client_conn": 100}, {"default_pool_size": 38}])
def test_pgbouncers_own_settings_can_break_the_plan(doctor, small, settings):
    with PgBouncer(small, settings=settings) as bouncer:
        assert doctor(bouncer.dsn, "--workers", "12")[0] == 1


def test_a_pooler_that_hides_its_limits_leaves_the_verdict_open_until_told(doctor, small):
    with PgBouncer(small, users={"app": PASSWORD}) as bouncer:
        plan = [make_conninfo(bouncer.dsn, user="app"), "--workers", "12"]
        code, report = doctor(*plan)
        assert (code, report["fits"], report["pooler"]["version"]) == (3, None, None)
        assert doctor(*plan, "--pooler-clients", "200", "--pooler-size", "10")[0] == 0
        assert doctor(*plan, "--pooler-clients", "200", "--pooler-size", "11")[0] == 1


def test_it_sends_nothing_but_selects(doctor, small):
    before = len(small.log)
    doctor(small.dsn)
    statements = small.log[before:].split("LOG:  statement:")[1:]
    assert {statement.split()[0] for statement in statements} == {"SELECT"}


def test_the_installed_command_prints_tables_and_fails_a_plan_that_is_too_big(small):
    url = f"postgresql://app:{PASSWORD}@{small.host}:{small.port}/films"
    command = Path(sys.executable).with_name("agensgraph-pool")
    args = ["doctor", url, "--workers", "12", "--max-size", "16", "--job", "\x1b[2J=1"]
    done = subprocess.run([command, *args], capture_output=True, text=True)
    assert done.returncode == 1
    assert ["role", "app", "10", "193", "NO"] in [line.split() for line in done.stdout.splitlines()]
    assert "does not fit" in done.stdout
    assert "\x1b" not in done.stdout
    assert PASSWORD not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        (["doctor", "{dsn} password=hunter2wrong"], "password authentication failed"),
        (["doctor", "{dsn} dbname=missing"], '"missing" does not exist'),
        (["doctor", "{dsn} password=a hunter2"], "single quotes"),
        (["doctor", "postgresql://app:a@hunter2@{host}:{port}/films"], "percent-encode"),
        (["doctor", "postgresql://{host}:hunter2/a@{host}:{port}/films"], "percent-encode"),
        (["doctor", "postgresql://{host}:{port}/hunter2%40a@{host}/films"], "percent-encode"),
        (["doctor", "postgresql://app:hunter2%@{host}:{port}/films"], "percent-encode"),
        (["doctor", "host={host}", "port={port}", "password=hunter2"], "in quotes"),
        (["{dsn}"], "the command is 'doctor'"),
        (["doctor", "--workers", "{dsn}"], "whole number"),
        (["doctor", "{dsn}", "--workers", "0"], "whole number"),
        (["doctor", "{dsn}", "--max-idle", "nan"], "seconds"),
        (["doctor", "{dsn}", "--service", "web=12"], "web=12x16"),
        (["doctor", "{dsn}", "--job", "backup=1,role=nobody"], "role 'nobody'"),
        (["doctor", "{dsn}", "--password=hunter2"], "no such option: --password"),
        (["doctor"], "AGENSGRAPH_DSN"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_no_password(small, capsys, monkeypatch, args, reason):
    monkeypatch.delenv("AGENSGRAPH_DSN", raising=False)
    args = [arg.format(dsn=small.dsn, **conninfo_to_dict(small.dsn)) for arg in args]
    with pytest.raises(SystemExit) as ended:
        sys.exit(main(args))
    out, err = capsys.readouterr()
    assert (ended.value.code, out) == (2, "")
    assert reason in err
    assert "hunter2" not in err


@pytest.mark.cypher
def test_a_label_that_is_slow_to_plan_is_reported_with_a_statement_that_cures_it(doctor, dsn):
    with psycopg.connect(dsn, autocommit=True) as conn:
        conn.execute(
            f"""
            CREATE GRAPH "Shop"; SET graph_path = "Shop"; CREATE VLABEL v;
            CREATE ELABEL "Knows; well"; CREATE ELABEL few; CREATE (:v)-[:few]->(:v);
            UNWIND {list(range(1500))} AS n
            CREATE (a:v)-[:"Knows; well"]->(:v), (a)-[:"Knows; well"]->(:v);
            ANALYZE "Shop"."Knows; well", "Shop".few
            """
        )
        code, report = doctor(dsn)
        (warning,) = [each for each in report["warnings"] if "slow to plan" in each]
        assert code == 0 and '"Shop"."Knows; well"' in warning
        conn.execute(warning.partition("with: ")[2])
    assert not [each for each in doctor(dsn)[1]["warnings"] if "slow to plan" in each]
