"""The film graph: (:person)-[:acted_in or :directed]->(:movie)."""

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
    MATCH (film:movie) WHERE toLower(film.title) CONTAINS toLower(%s)
    RETURN film ORDER BY film.title LIMIT 50
"""
PEOPLE = "MATCH (person:person) RETURN person ORDER BY person.name LIMIT 200"
NEIGHBOURS = """
    MATCH (film:movie) WHERE id(film) = %s
    OPTIONAL MATCH (film)<-[credit]-(person:person)
    OPTIONAL MATCH (person)-[]->(other:movie) WHERE id(other) <> id(film)
    RETURN film, credit, person, other LIMIT 200
"""
PATH_BETWEEN = """
    MATCH (a:person {name: %s}), (b:person {name: %s}), path = shortestpath((a)-[r*0..12]-(b))
    RETURN path LIMIT 1
"""
