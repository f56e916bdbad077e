import json
import os
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest
from psycopg.conninfo import conninfo_to_dict

pytestmark = pytest.mark.tooling

ROOT = Path(__file__).parent.parent
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
FRAMEWORKS = ["django", "fastapi", "flask", "sqlalchemy", "starlette"]
PACKAGES = ["agensgraph_pool", *(f"agensgraph_{name}" for name in FRAMEWORKS)]
UV = [sys.executable, "-m", "uv", "--quiet"]
# Nothing may lead an installed package back to the checkout, or git to the checkout's repository.
ENV = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "GIT_DIR"))}


def run(*command, cwd, check=True):
    done = subprocess.run(command, cwd=cwd, env=ENV, capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stderr
    return done


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The URL of each way to install the working tree. The wheel is built from the sdist."""
    directory = tmp_path_factory.mktemp("sources")
    run(*UV, "build", "--python", sys.executable, "--out-dir", directory, ROOT, cwd=directory)
    (wheel,), (sdist,) = directory.glob("*.whl"), directory.glob("*.tar.gz")
    run("tar", "-xzf", sdist, cwd=directory)
    repository = directory / sdist.name.removesuffix(".tar.gz")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Release"]):
        run("git", *command, cwd=repository)
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": f"git+{repository.as_uri()}"}


def install(directory, *requirements):
    python = directory / "venv/bin/python"
    run(*UV, "venv", "--python", sys.executable, "venv", cwd=directory)
    run(*UV, "pip", "install", "--python", python, *requirements, cwd=directory)
    return python


@pytest.fixture(scope="module")
def cores(sources, tmp_path_factory):
    """For each source, a directory whose `venv` has the project and no extra."""
    directories = {name: tmp_path_factory.mktemp(name) for name in sources}
    for name, directory in directories.items():
        install(directory, f"agensgraph-pool @ {sources[name]}")
    return directories


@pytest.fixture(params=["wheel", "sdist", "git"])
def core(request, cores):
    return cores[request.param]


def installed_files(directory):
    """The content of each file that the project installed, without the installer's own notes."""
    (site,) = directory.glob("venv/lib/*/site-packages")
    (info,) = site.glob("agensgraph_pool-*.dist-info")
    names = [line.split(",")[0] for line in (info / "RECORD").read_text().splitlines()]
    names = [name for name in names if not name.startswith(("..", info.name))]
    metadata = {name: (info / name).read_bytes() for name in ("METADATA", "entry_points.txt")}
    return {name: (site / name).read_bytes() for name in names}, metadata


def test_the_install_holds_each_package_with_py_typed(core):
    files, _ = installed_files(core)
    assert {name.split("/")[0] for name in files} == set(PACKAGES)
    assert [name for name in PACKAGES if f"{name}/py.typed" not in files] == []


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_each_source_installs_the_same_files_and_extras_as_the_wheel(cores, source):
    """So the extras need only be tried from the wheel."""
    assert installed_files(cores[source]) == installed_files(cores["wheel"])


def test_the_core_installs_no_framework_and_works_without_one(core):
    listing = run(*UV, "pip", "list", "--python", "venv", "--format", "json", cwd=core).stdout
    installed = {package["name"].lower() for package in json.loads(listing)}
    assert "psycopg" in installed
    assert not installed & {*FRAMEWORKS, "opentelemetry-api", "pgvector", "pytest"}
    run(core / "venv/bin/python", "-c", "import agensgraph_pool.testing", cwd=core)
    assert "doctor" in run(core / "venv/bin/agensgraph-pool", "--help", cwd=core).stdout


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_an_adapter_without_its_framework_names_the_extra(core, framework):
    statement = f"import agensgraph_{framework}"
    done = run(core / "venv/bin/python", "-c", statement, cwd=core, check=False)
    assert f"[{framework}]" in done.stderr


@pytest.mark.parametrize("extra", ["core", *EXTRAS])
def test_a_clean_install_serves_a_request(request, sources, extra, graph, tmp_path):
    dsn = request.getfixturevalue("vector_dsn" if extra == "vector" else "dsn")
    if extra == "vector" and not request.getfixturevalue("vector_server").has_cypher:
        graph = None
    name = "agensgraph-pool" if extra == "core" else f"agensgraph-pool[{extra}]"
    python = install(tmp_path, f"{name} @ {sources['wheel']}", "uvicorn")
    shutil.copytree(ROOT / "tests/tools/installed_apps", tmp_path, dirs_exist_ok=True)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        app = subprocess.Popen(
            [python, "-m", "uvicorn", f"with_{extra}:app", "--fd", str(listener.fileno())],
            cwd=tmp_path,
            env={**ENV, "AGENSGRAPH_DSN": dsn, "GRAPH": graph or ""},
            pass_fds=[listener.fileno()],
        )
    try:
        response = httpx.get(url, timeout=90, trust_env=False)
    finally:
        app.kill()
        app.wait()
    assert response.status_code == 200, response.text
    assert response.json() == [conninfo_to_dict(dsn)["dbname"]]
