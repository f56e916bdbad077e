"""A skewed graph of who knows whom, the statements of a service on it, and their right answers."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from random import Random

import psycopg

from .jobs import Call, Id, Job

PEOPLE = 200_000
EDGES_EACH = 5
TENANTS = 10
_PERSON, _KNOWS = 3, 4
"""The ids of a new graph's first two labels."""

_TO = "-[:knows]->"
QUERIES = {
    "lookup": "MATCH (a:person {number: %s}) RETURN a.email",
    "lookup-id": "MATCH (a:person) WHERE id(a) = %s RETURN a.email",
    "one-hop": f"MATCH (a:person {{number: %s}}){_TO}(b:person) RETURN b.number",
    "one-hop-range": f"MATCH (a:person){_TO}(b:person) WHERE a.number >= %s AND a.number < %s "
    "RETURN b.number",
    "two-hops": f"MATCH (a:person {{number: %s}}){_TO}(:person){_TO}(c:person) RETURN c.number",
    "two-hops-id": f"MATCH (a:person){_TO}(:person){_TO}(c:person) WHERE id(a) = %s "
    "RETURN c.number",
    "three-hops": f"MATCH (a:person {{number: %s}}){_TO}(:person){_TO}(:person){_TO}(d:person) "
    "RETURN d.city, count(*)",
    "shortest-path": "MATCH (a:person {number: %s}), (b:person {number: %s}), "
    "p = shortestpath((a)-[:knows*1..4]->(b)) RETURN length(p)",
    "upsert": "MERGE (v:visit {number: %s}) SET v.page = %s RETURN v.page",
}
"""As their count has no factor in common with TENANTS, taking both in turn meets every pair."""


@dataclass(frozen=True)
class Network:
    """The same name and size give the same graph, and another name gives other answers."""

    graph: str
    people: int

    @cached_property
    def known(self) -> list[list[int]]:
        """Whom each person knows. A few know very many, and a few others are known to very many."""
        random, people = Random(self.graph).random, self.people
        known: list[set[int]] = [set() for _ in range(people)]
        missing = people * EDGES_EACH
        while missing:
            start, end = int(people * random() ** 2), people - 1 - int(people * random() ** 3)
            if start != end and end not in known[start]:
                known[start].add(end)
                missing -= 1
        return list(map(sorted, known))

    def email(self, number: int) -> str:
        return f"Person{number}@{self.graph}.example"

    def load(self, dsn: str) -> None:
        _load(self, dsn)

    def calls(self, kind: str) -> Iterator[Call]:
        random = Random(f"{self.graph} {kind}")
        while True:
            if self.known[start := random.randrange(self.people - 10)]:
                params, rows = self._ask(kind, start, random)
                yield Call(QUERIES[kind], params, sorted(rows), self.graph)

    def _ask(
        self, kind: str, start: int, random: Random
    ) -> tuple[tuple[object, ...], list[tuple[object, ...]]]:
        key = Id(f"{_PERSON}.{start + 1}") if kind.endswith("-id") else start
        match kind.removesuffix("-id"):
            case "lookup":
                return (key,), [(self.email(start),)]
            case "one-hop":
                return (key,), [(end,) for end in self._ends(start, 1)]
            case "one-hop-range":
                starts = range(start, start + 10)
                return (start, start + 10), [(end,) for n in starts for end in self._ends(n, 1)]
            case "two-hops":
                return (key,), [(end,) for end in self._ends(start, 2)]
            case "three-hops":
                return (key,), list(Counter(end % 20 for end in self._ends(start, 3)).items())
            case "shortest-path":
                reached = [set(self._ends(start, hops)) - {start} for hops in (1, 2, 3)]
                end = random.choice(sorted(reached[2] or reached[0]))
                return (start, end), [(next(n + 1 for n in range(3) if end in reached[n]),)]
        return (start, page := random.randrange(100)), [(page,)]

    def _ends(self, start: int, hops: int) -> list[int]:
        """The end of each path. A path takes no edge twice."""
        paths = [[start]]
        for _ in range(hops):
            paths = [
                [*path, end]
                for path in paths
                for end in self.known[path[-1]]
                if (path[-1], end) not in pairwise(path)
            ]
        return [path[-1] for path in paths]


@cache
def large(people: int) -> Network:
    return Network("network", people)


@cache
def tenants(people: int) -> list[Network]:
    """Together they are as large as the large graph."""
    return [Network(f"network_{number}", people // TENANTS) for number in range(TENANTS)]


@cache
def job(networks: tuple[Network, ...], kinds: tuple[str, ...]) -> Job:
    """Each call is of the next kind, and names the next graph if there are several."""
    calls = {(each, kind): each.calls(kind) for each in networks for kind in kinds}
    turns = range(len(kinds) * TENANTS * 4)
    chosen = [next(calls[networks[n % len(networks)], kinds[n % len(kinds)]]) for n in turns]
    if len(networks) == 1:
        chosen = [call._replace(graph=None) for call in chosen]
    return Job(chosen, lambda rows: sorted(map(tuple, rows)))


@cache
def _load(network: Network, dsn: str) -> None:
    """By COPY, as a restore does, which is many times faster than Cypher."""
    graph = network.graph
    with psycopg.connect(dsn, autocommit=True) as conn:
        conn.execute(
            f"""
            CREATE GRAPH {graph}; SET graph_path = {graph}; SET maintenance_work_mem = '256MB';
            CREATE VLABEL person; CREATE ELABEL knows DISABLE INDEX; CREATE VLABEL visit
            """
        )
        with conn.cursor().copy(f"COPY {graph}.person (id, properties) FROM STDIN") as copy:
            for n in range(network.people):
                copy.write(
                    f'{_PERSON}.{n + 1}\t{{"number": {n}, "email": "{network.email(n)}", '
                    f'"zone": "UTC", "city": {n % 20}, "joined": {n * 7919 % network.people}}}\n'
                )
        pairs = ((start, end) for start, ends in enumerate(network.known) for end in ends)
        with conn.cursor().copy(f'COPY {graph}.knows (id, start, "end") FROM STDIN') as copy:
            copy.write(
                "".join(
                    f"{_KNOWS}.{n}\t{_PERSON}.{start + 1}\t{_PERSON}.{end + 1}\n"
                    for n, (start, end) in enumerate(pairs, 1)
                )
            )
        conn.execute(
            f"""
            SELECT setval('{graph}.person_id_seq', {network.people});
            SELECT setval('{graph}.knows_id_seq', {network.people * EDGES_EACH});
            REINDEX ELABEL knows;
            CREATE UNIQUE PROPERTY INDEX ON person (number);
            CREATE UNIQUE PROPERTY INDEX ON visit (number)
            """
        )
        conn.execute(f"VACUUM ANALYZE {graph}.person, {graph}.knows")
        conn.execute(f"ANALYZE {graph}.ag_vertex, {graph}.ag_edge")
