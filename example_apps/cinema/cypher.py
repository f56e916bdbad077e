"""The film graph: (:person)-[:acted_in or :directed]->(:movie)."""

import re
import unicodedata

# Merging on `cinema_demo` too leaves alone a real film or person that has the same name.
ADD_FILMS = """
    UNWIND %s AS film
    MERGE (m:movie {title: film.title, year: film.year, tagline: film.tagline, cinema_demo: true})
    MERGE (director:person {name: film.director, cinema_demo: true})
    MERGE (director)-[:directed]->(m)
"""
ADD_CASTS = """
    UNWIND %s AS film
    UNWIND film."cast" AS actor
    MATCH (m:movie {title: film.title, cinema_demo: true})
    MERGE (p:person {name: actor, cinema_demo: true})
    MERGE (p)-[:acted_in]->(m)
"""

SEARCH_FILMS = """
    MATCH (film:movie) WHERE film.title::text =~ %(part)s
    RETURN film ORDER BY film.title::text =~ %(whole)s DESC, film.title LIMIT 50
"""
PEOPLE = "MATCH (person:person) RETURN person ORDER BY person.name LIMIT 200"
FIND_NAME = """
    MATCH (person:person) WHERE person.name::text =~ %(whole)s
    RETURN person.name, person.name = %(name)s AS exact ORDER BY exact DESC LIMIT 1
"""
FILM_EXISTS = "MATCH (film:movie {title: %s}) RETURN true LIMIT 1"
NEIGHBOURS = """
    MATCH (film:movie) WHERE id(film) = %s
    OPTIONAL MATCH (film)<-[credit]-(person:person)
    OPTIONAL MATCH (person)-[]->(other:movie) WHERE id(other) <> id(film)
    RETURN film, credit, person, other ORDER BY person.name LIMIT 200
"""
PATH_BETWEEN = """
    MATCH (a:person {name: %s}), (b:person {name: %s}), path = shortestpath((a)-[r*0..]-(b))
    RETURN path LIMIT 1
"""

# Spaces and punctuation, curly quotes and dashes included. Python and the server read it alike.
GAP = r"[\t-\r -/:-@\[-`{-~\u00a0\u02bc\u2000-\u202f]"


def containing(text: str) -> dict[str, str]:
    """The parameters of SEARCH_FILMS, which finds `text` whatever its case and punctuation."""
    return {"part": f"(?i){_words(text)}", "whole": _whole(text)}


def named(name: str) -> dict[str, str]:
    """The parameters of FIND_NAME."""
    return {"name": name, "whole": _whole(name)}


def _whole(text: str) -> str:
    return f"(?i)^{GAP}*{_words(text)}{GAP}*$"


def _words(text: str) -> str:
    # Whatever is special in a pattern is punctuation, so the words need no escaping.
    return f"{GAP}*".join(filter(None, re.split(GAP, unicodedata.normalize("NFC", text))))
