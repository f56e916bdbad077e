"""What every version of the cinema shares: its settings, data, Cypher and page."""

import json
import os
from pathlib import Path

# On plain PostgreSQL the demo sets CINEMA_GRAPH to nothing, and only the tickets work.
GRAPH = os.environ.get("CINEMA_GRAPH", "moviekb") or None
NO_GRAPH = (
    "Films need AgensGraph, and this database is plain PostgreSQL. Get it from "
    "https://github.com/skaiworldwide-oss/agensgraph, then put its bin directory on PATH "
    "or its connection string in AGENSGRAPH_DSN."
)
SEATS = 24

STATIC = Path(__file__).with_name("static")
FILMS = json.loads(Path(__file__).with_name("films.json").read_bytes())["films"]
