from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.deployments.serving import gunicorn
from tests.driving import ask, backends, eventually

HERE = Path(__file__).parent


def test_preloaded_workers_keep_tenants_and_transactions_apart(dsn, tmp_path):
    arguments = "--preload --workers 2 --threads 4 box_office:app"
    with gunicorn(arguments, HERE, dsn, tmp_path / "log") as (client, master):
        with ThreadPoolExecutor(16) as buyers:
            answers = list(buyers.map(lambda n: client.post(f"/seats/{n}?tenant=t{n}"), range(100)))
    assert master.returncode == 0
    assert [answer.text for answer in answers[::2]] == [f"t{n} True" for n in range(0, 100, 2)]
    assert {answer.status_code for answer in answers[1::2]} == {409}
    assert ask(dsn, "SELECT array_agg(number ORDER BY number) FROM seat") == [*range(0, 100, 2)]
    assert "Traceback" not in (tmp_path / "log").read_text()
    eventually(lambda: backends(dsn) == 0)


def test_a_greenlet_has_the_request_s_tenant_or_is_refused(dsn, tmp_path):
    with gunicorn("-k gevent box_office:app", HERE, dsn, tmp_path / "log") as (client, _):
        assert client.get("/greenlets?tenant=north").json() == ["refused", "refused", "north"]
