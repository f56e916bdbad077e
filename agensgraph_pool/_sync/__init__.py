# Generated from _async/__init__.py by `make sync`. Edit that file, not this one.
"""The I/O layer. It is written once, in `_async`, and `make sync` generates `_sync` from it."""
