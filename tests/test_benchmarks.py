import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from xml.etree import ElementTree

import pytest

from agensgraph_pool._proofs import PROOFS
from benchmarks import drivers, guards, harness, jobs, network, publish, report
from benchmarks.cases import GROUPS
from benchmarks.clients import async_graph_pool, graph_pool
from benchmarks.harness import Case, Contender, Lab, Score
from tests.query.client import dialect

pytestmark = pytest.mark.tooling

ROOT = Path(__file__).parent.parent


def bench(arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", *arguments.split()],
        cwd=ROOT,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=170,
    )


def assert_right_answers(arguments, *shown):
    done = bench(f"{arguments} --quick")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "wrong:" not in done.stdout
    assert "failed:" not in done.stdout
    assert [text for text in shown if text not in done.stdout] == []


@pytest.mark.cypher
def test_every_headline_contender_gives_the_right_answers():
    assert_right_answers("headline", "AgensGraph 2", "official", "asyncpg", "`django`", "µs p99")


@pytest.mark.cypher
def test_our_pool_gives_the_right_answers_in_each_other_kind_of_case():
    cases = "update paths parameter graphs tenants tracing session-on flask listener starlette"
    cases += " pgbouncer more-rows restart blip"
    assert_right_answers(f"{cases} --only ours", "`paths`", "times as long", "ms to resume")


@pytest.mark.cypher
def test_every_contender_gives_the_right_answers_to_the_mix():
    cases = "mix mix-tenants mix-pgbouncer --people 2000"
    assert_right_answers(cases, "`mix-tenants`", "official, unprepared", "asyncpg", "µs cold")


@pytest.mark.cypher
def test_each_timed_statement_runs_guarded_and_agrees_with_a_bare_server_that_is_right():
    assert_right_answers("guards --people 2000", *(f"`{it.guard}`" for it in guards.TIMINGS))


def test_every_guard_that_rewrites_is_timed_on_a_statement_that_it_changes():
    def changes(name, query, params):
        statement = dialect().statement_for(query, params)
        return name in statement.guards and not (statement.checks and statement.checks.refusal)

    params = guards.parameters(network.large(2000))
    rewriting = {name for name, proof in PROOFS.items() if changes(name, proof.query, proof.params)}
    timed = {it.guard for it in guards.TIMINGS if changes(it.guard, it.query, params)}
    assert "max-min" in rewriting
    assert rewriting - timed == set()
    assert {it.guard for it in guards.TIMINGS} - set(PROOFS) == set()


def test_the_graph_is_skewed_and_each_tenant_meets_each_kind_of_statement():
    degrees = sorted(map(len, network.large(2000).known))
    assert sum(degrees) == 10_000 and degrees[-1] > 20 * degrees[1000]
    calls = network.job(tuple(network.tenants(2000)), tuple(network.QUERIES)).calls
    assert len({(call.graph, call.query) for call in calls}) == 10 * len(network.QUERIES)


@pytest.mark.cypher
@pytest.mark.skipif(not shutil.which("wrk"), reason="needs the package wrk")
def test_real_servers_give_the_right_answers_under_wrk():
    assert_right_answers("uvicorn gunicorn --only ours", "`uvicorn`", "`gunicorn`", "µs p50")


@pytest.mark.cypher
@pytest.mark.parametrize("client", [graph_pool, async_graph_pool])
def test_a_wrong_answer_is_shown_in_place_of_a_time(server, client):
    job = jobs.Job([jobs.Call("RETURN 1 + 1", (), [(3,)])])
    peer = Contender("peer", lambda lab: drivers.speed(client, lab, job, callers=2))
    case, dsn = Case("sum", "A sum", [peer]), server.create_database(jobs.GRAPH)
    table = report.table([(case, harness.run(case, Lab(dsn, server, quick=True)))])
    server.drop_database(dsn)
    assert "wrong: [(2,)] in place of [(3,)]" in table
    assert "µs" not in table


def test_contenders_take_turns_and_keep_their_median():
    turns, times = [], iter([1, 10, 30, 9, 2, 20])

    def contender(name):
        return Contender(name, lambda lab: nullcontext(lambda: play(name)))

    def play(name):
        turns.append(name)
        return {"µs": next(times)}

    case = Case("turns", "Turns", [contender("a"), contender("b")], rounds=3)
    scores = harness.run(case, Lab("", None))
    assert "".join(turns) == "abbaab"
    assert [score.figures["µs"] for score in scores] == [2, 20]


@pytest.fixture
def results():
    scores = [
        Score(Contender("ours", None, ours=True), [{"µs": 50, "ms late": 101}]),
        Score(Contender("slow", None, goals={"µs": 4}), [{"µs": 200}]),
        Score(Contender("close", None, goals={"µs": 2}), [{"µs": 99}]),
    ]
    return [(Case("lookup", "A lookup", [], at_most={"ms late": 100}), scores)]


def test_the_table_says_whether_each_goal_is_met(results):
    lines = report.table(results, goals=True).splitlines()[2:]
    verdicts = [" ".join(" ".join(line.split("|")[-3:]).split()) for line in lines]
    assert verdicts == ["", "≤ 100 MISSED", "4.00x 4x met", "1.98x 2x MISSED"]


def test_the_published_table_has_the_ratios_and_no_goals(results):
    table = report.table(results)
    assert "1.98x" in table and not {"Goal", "MISSED", "met"} & set(table.split())


def test_the_summary_has_one_line_for_each_case(results):
    (line,) = report.summary(results).splitlines()[2:]
    assert line == "| A lookup | 50 µs | 4.0x slow; 2.0x close |"


def test_one_publication_fills_the_readme_the_manual_and_the_full_results(tmp_path, results):
    pages = ["README.md", "docs/benchmarks.md", publish.RESULTS]
    for page in pages:
        (tmp_path / page).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / page, tmp_path / page)
    ((_, scores),) = results
    groups = {group: [(cases[0], scores)] for group, cases in GROUPS.items()}
    tables = {name: f"fresh {name}" for name in ["environment", "guards", *GROUPS]}
    publish.publish(tables, groups, tmp_path)
    readme, manual, full = ((tmp_path / page).read_text() for page in pages)
    assert readme.count("| 50 µs | 4.0x slow") == manual.count("| 50 µs | 4.0x slow") == 2
    assert [text for text in tables.values() if text not in full] == []


@pytest.mark.parametrize("section", ["environment", "headline"])
def test_publishing_replaces_one_section_of_the_page(tmp_path, section):
    page = Path(shutil.copy(ROOT / publish.RESULTS, tmp_path))
    before = page.read_text()
    publish.rewrite(page, section, "stale figures")
    publish.rewrite(page, section, "fresh figures")
    head, tail = page.read_text().split("fresh figures")
    assert before.startswith(head) and before.endswith(tail)
    assert head.endswith(f"<!-- begin {section} -->\n")
    assert tail.startswith(f"\n<!-- end {section} -->")


def test_the_same_figures_draw_the_same_chart(tmp_path, results):
    first, second = tmp_path / "first.svg", tmp_path / "second.svg"
    publish.draw(first, results)
    publish.draw(second, results)
    assert first.read_bytes() == second.read_bytes()
    assert {"A lookup", "slow", "200 µs"} <= set(ElementTree.parse(first).getroot().itertext())


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("snyc", "no case or group is named snyc"),
        ("--quick --publish", "--publish takes whole groups"),
        ("sync", "AgensGraph"),
    ],
)
def test_a_run_that_cannot_start_says_why(arguments, reason):
    done = bench(arguments, PATH="")
    assert done.returncode != 0
    assert reason in done.stderr
    assert "Traceback" not in done.stderr
