"""Measures the pool beside its peers. Run it with `make bench`."""
