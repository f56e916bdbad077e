import pytest

from tests.driving import ask

NOWHERE = {"NAME": "no_such_database"}


@pytest.mark.parametrize(
    ("options", "database", "named"),
    [
        ({"dedline": 5}, {}, "did you mean 'deadline'"),
        ({"max_size": 5}, {}, 'move it into OPTIONS["pool"]'),
        ({"pool": {"maxsize": 5}}, {}, "did you mean 'max_size'"),
        ({"pool": {"min_size": 9, "max_size": 2}}, {}, "min_size (9) is above"),
        ({"pool": "maybe"}, {}, "pool must be true or false"),
        ({"deadline": "soon"}, {}, "deadline must be a number"),
        ({"graph": "g" * 64}, {}, "at most 63 bytes"),
        ({"graph": "shop\r"}, {}, 'OPTIONS["graph"]'),
        ({"isolation_level": 9}, {}, "isolation_level must be"),
        ({}, {"CONN_MAX_AGE": 60}, "CONN_MAX_AGE must be 0"),
        ({}, {"CONN_MAX_AGE": None}, "CONN_MAX_AGE must be 0"),
    ],
)
def test_check_names_a_bad_setting(project, options, database, named):
    project.options, project.database = options, database
    output = project.manage("check", fails=True)
    assert "agensgraph.E001" in output
    assert named in output


@pytest.mark.parametrize(
    ("pool", "sizes"),
    [
        (True, (1, 16)),
        ("True", (1, 16)),
        ("false", (0, 0)),
        ({"min_size": "1", "max_size": "3"}, (1, 3)),
    ],
)
def test_settings_from_the_environment_work(project, pool, sizes):
    project.options |= {"pool": pool, "deadline": "2.5", "prepare_threshold": "2"}
    project.database = {"CONN_MAX_AGE": "0", "ATOMIC_REQUESTS": "False"}
    project.run_scenario(sizes=sizes)


def test_a_configure_hook_runs_beside_django_s_own(project):
    project.run_scenario()


def test_the_middleware_shows_a_wrong_setting_at_startup(project):
    project.database = NOWHERE
    project.run_scenario()


def test_what_needs_no_database_opens_none(project, tmp_path):
    project.database, project.settings = NOWHERE, {"STATIC_ROOT": str(tmp_path)}
    assert "0 static files" in project.manage("collectstatic", "--noinput")
    assert "no issues" in project.manage("check")
    assert "OK" in project.manage("test", "cases.no_database_cases")
    assert "1 passed" in project.pytest("cases/no_database_cases.py")


def test_old_pools_are_closed_when_the_settings_keep_changing(project):
    project.options["pool"] = {"min_size": 1}
    project.run_scenario()


def test_dbshell_reaches_the_database(project):
    project.options |= {"deadline": 5, "pool": True}
    project.manage("dbshell", "--", "-c", "CREATE TABLE made_in_the_shell AS SELECT 7")
    assert ask(project.dsn, "TABLE made_in_the_shell") == 7


def test_a_connection_class_that_would_change_the_orm_s_values_is_refused(project):
    pytest.importorskip("agensgraph")
    project.run_scenario()


@pytest.mark.parametrize("gone", ["get_response_async", "thread_handler"])
def test_a_private_name_that_is_gone_fails_the_import(project, gone):
    output = project.python("import_without.py", gone, fails=True)
    assert f"ImportError: agensgraph_django needs {gone}" in output
