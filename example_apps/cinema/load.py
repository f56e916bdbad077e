"""Add the cinema to a database. It changes nothing that is there, and may run again."""

import os

from psycopg.sql import SQL, Identifier

from agensgraph_pool import NullConnectionPool

from . import FILMS, GRAPH, SEATS, cypher

TABLES = """
    CREATE SCHEMA IF NOT EXISTS cinema_demo;
    CREATE TABLE IF NOT EXISTS cinema_demo.screening (
        id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        film text NOT NULL UNIQUE,
        seats integer NOT NULL
    );
    CREATE TABLE IF NOT EXISTS cinema_demo.ticket (
        screening integer REFERENCES cinema_demo.screening,
        seat integer,
        PRIMARY KEY (screening, seat)
    );
    ALTER TABLE cinema_demo.ticket ADD COLUMN IF NOT EXISTS buyer uuid;
    CREATE TABLE IF NOT EXISTS cinema_demo.failed_login (
        name text NOT NULL,
        at timestamptz NOT NULL DEFAULT now()
    )
"""
NOTIFY = """
    CREATE OR REPLACE FUNCTION cinema_demo.notify() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN NOTIFY cinema_seats; RETURN NULL; END';
    CREATE OR REPLACE TRIGGER notify AFTER INSERT OR UPDATE OR DELETE ON cinema_demo.ticket
        FOR EACH ROW EXECUTE FUNCTION cinema_demo.notify();
    CREATE OR REPLACE TRIGGER notify AFTER INSERT OR UPDATE OR DELETE ON cinema_demo.screening
        FOR EACH ROW EXECUTE FUNCTION cinema_demo.notify()
"""
LABELS = """
    CREATE VLABEL IF NOT EXISTS movie;
    CREATE VLABEL IF NOT EXISTS person;
    CREATE ELABEL IF NOT EXISTS acted_in;
    CREATE ELABEL IF NOT EXISTS directed
"""


def load(dsn: str) -> None:
    with NullConnectionPool(dsn) as pool, pool.connection() as conn:
        conn.execute("SELECT pg_advisory_xact_lock(hashtext('cinema_demo'))")  # One at a time.
        conn.execute(TABLES)
        conn.execute(NOTIFY)
        conn.cursor().executemany(
            "INSERT INTO cinema_demo.screening (film, seats) VALUES (%s, %s) "
            "ON CONFLICT DO NOTHING",
            [(film["title"], SEATS) for film in FILMS],
        )
        if GRAPH:
            conn.execute(SQL("CREATE GRAPH IF NOT EXISTS {}").format(Identifier(GRAPH)))
            conn.graph(GRAPH)
            conn.execute(LABELS)
            conn.execute_query(cypher.ADD_FILMS, [FILMS])
            conn.execute_query(cypher.ADD_CASTS, [FILMS])


if __name__ == "__main__":
    load(os.environ["AGENSGRAPH_DSN"])
