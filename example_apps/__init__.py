"""A small cinema, once for each framework."""
