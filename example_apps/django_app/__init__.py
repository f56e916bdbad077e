"""The cinema on Django: tickets in the ORM, films in the graph."""
