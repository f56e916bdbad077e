# Generated from _async/handle/__init__.py by `make sync`. Edit that file, not this one.
"""What a borrower holds: psycopg's connection, cursors and transactions, over a borrow."""
