"""What a borrower holds: psycopg's connection, cursors and transactions, over a borrow."""
