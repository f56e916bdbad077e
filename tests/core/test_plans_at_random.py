"""Whatever borrowers and other clients do in between, each statement sees its own tenant."""

from contextlib import suppress
from random import Random

import psycopg
import pytest

from agensgraph_pool import ConnectionPool
from agensgraph_pool.testing import PgBouncer
from tests.driving import ask

pytestmark = pytest.mark.cypher

HOURS_EAST = "(24 - extract(epoch FROM '1970-01-02'::timestamptz)::int / 3600)::text"
ZONES = {"0": "UTC", "1": "Etc/GMT-1", "2": "Etc/GMT-2"}
USER = "coalesce(current_setting('app.user', true), '')"
FUNCTION = "CREATE OR REPLACE FUNCTION seen() RETURNS text {} LANGUAGE plpgsql AS $$ {} $$"
# Each shows one part of the tenant. Any plan of the last three holds it.
FUNCTIONS = [
    ("user", FUNCTION.format("STABLE", f"BEGIN RETURN {USER}; END")),
    ("user", FUNCTION.format("IMMUTABLE", f"BEGIN RETURN {USER}; END")),
    ("zone", FUNCTION.format("", f"BEGIN RETURN {HOURS_EAST}; END")),
    ("graph", FUNCTION.format("", "BEGIN RETURN (MATCH (n:v) RETURN n.of) ->> 0; END")),
]
QUERY = f"SELECT of, {HOURS_EAST}, seen() FROM (MATCH (n:v) RETURN n.of) AS t"
SPELLINGS = [
    "SET LOCAL {} = '{}'",
    "SELECT set_config('{}', '{}', true)",
    "SELECT; SET LOCAL {} = '{}'",
    "SELECT choose('{}', '{}')",
]


def read(conn, random):
    match random.randrange(5):
        case 0:
            cursor = conn.cursor()
            cursor.executemany(QUERY, [()], returning=True)
            return cursor.fetchone()
        case 1:
            return conn.execute(QUERY + "; SELECT").fetchone()
        case 2:
            (row,) = conn.stream(QUERY)
            return row
    return conn.execute(QUERY, prepare=True).fetchone()


def set_by_hand(conn, random):
    part = random.choice(["graph", "zone", "user"])
    new = random.choice("012" if part == "zone" else "ab")
    name = {"graph": "graph_path", "zone": "timezone", "user": '"app.user"'}[part]
    spelling = random.choice(SPELLINGS[: 3 if part == "user" else 4])
    conn.execute(spelling.format(name, ZONES.get(new, new)).replace("'\"app.user\"'", "'app.user'"))
    return {part: new}


def set_through_the_pool(conn, random):
    new = {"graph": random.choice("ab"), "zone": random.choice("012"), "user": random.choice("ab")}
    conn.use_graph(new["graph"])
    conn.settings = {"timezone": ZONES[new["zone"]], "app.user": new["user"]}
    return new


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_each_statement_sees_its_own_tenant(server, dsn, tenants, pooled, seed):
    random, (shown, function) = Random(seed), FUNCTIONS[0]
    choose = "choose(text, text) RETURNS text LANGUAGE sql AS 'SELECT set_config($1, $2, true)'"
    ask(dsn, f"DROP FUNCTION whose, sneak; {function}; CREATE FUNCTION {choose}")
    bouncer = PgBouncer(server, settings={"default_pool_size": 1})
    with bouncer, ConnectionPool(bouncer.dsn_for(dsn) if pooled else dsn, min_size=1) as pool:
        for _ in range(150):
            with pool.connection() as conn:
                now = given = set_through_the_pool(conn, random)
                by_hand = random.random() < 0.5
                conn.autocommit = not by_hand and random.random() < 0.5
                for _ in range(random.randint(1, 5)):
                    step = random.randrange(12)
                    if step < 2 and by_hand:
                        now = now | set_by_hand(conn, random)
                    elif step < 2:
                        now = given = set_through_the_pool(conn, random)
                    elif step == 2:
                        random.choice([conn.commit, conn.rollback])()
                        now = given
                    elif step == 3:
                        with suppress(psycopg.DataError), conn.transaction():
                            set_by_hand(conn, random)
                            read(conn, random)
                            conn.execute("SELECT 1 / 0")
                    elif step == 4:
                        shown, function = random.choices(FUNCTIONS, [3, 1, 1, 1])[0]
                        conn.commit()
                        ask(dsn, function)
                        now = given
                    assert read(conn, random) == (now["graph"], now["zone"], now[shown])
