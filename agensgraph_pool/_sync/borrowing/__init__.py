# Generated from _async/borrowing/__init__.py by `make sync`. Edit that file, not this one.
"""One borrow's state, and the statements and commits that run under it."""
