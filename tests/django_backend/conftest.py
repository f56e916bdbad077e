"""Django's settings are global, so every test here runs `project/` in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

collect_ignore = ["project"]

PROJECT = Path(__file__).parent / "project"


class Project:
    def __init__(self, dsn, graph, test=None):
        self.dsn, self.test = dsn, test
        self.options = {"graph": graph} if graph else {}
        self.database = {}
        self.settings = {}
        self.path = [str(PROJECT), str(PROJECT.parents[2])]

    @property
    def env(self):
        given = {"dsn": self.dsn, "database": {**self.database, "OPTIONS": self.options}}
        return {
            **{key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")},
            "DJANGO_SETTINGS_MODULE": "settings",
            "PYTHONPATH": os.pathsep.join(self.path),
            "PROJECT": json.dumps(given | {"settings": self.settings}),
        }

    def python(self, *args, fails=False, **env):
        done = subprocess.run(
            [sys.executable, *args],
            cwd=PROJECT,
            env=self.env | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=150,
        )
        if bool(done.returncode) != fails:
            pytest.fail(f"exit status {done.returncode}:\n{done.stdout}", pytrace=False)
        return done.stdout

    def manage(self, *args, fails=False):
        return self.python("-m", "django", *args, fails=fails)

    def run_scenario(self, **given):
        """Run the running test's namesake in `project/scenarios/`."""
        file = self.test.path.name.removeprefix("test_")
        options = ["-qs", "--tb=short", "-p", "no:cacheprovider"]
        name = f"scenarios/{file}::{self.test.originalname}"
        env = {"GIVEN": json.dumps(given), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        assert "1 passed" in self.python("-m", "pytest", *options, name, **env)

    def pytest(self, *args):
        return self.python("-m", "pytest", "-q", "-p", "no:cacheprovider", *args)

    def start(self, *args, **options):
        return subprocess.Popen([sys.executable, *args], cwd=PROJECT, env=self.env, **options)


@pytest.fixture
def project(server, graph, request):
    """On a database that has no graph yet."""
    dsn = server.create_database()
    yield Project(dsn, graph, request.node)
    server.drop_database(dsn)


@pytest.fixture(scope="session")
def migrated_template(server, graph):
    project = Project(server.create_database(), graph)
    project.manage("migrate")
    return project.dsn


@pytest.fixture
def migrated(server, graph, migrated_template, request):
    dsn = server.create_database(template=migrated_template)
    yield Project(dsn, graph, request.node)
    server.drop_database(dsn)


@pytest.fixture
def restartable(own_server, graph, request):
    project = Project(own_server.create_database(), graph, request.node)
    project.manage("migrate")
    return project
