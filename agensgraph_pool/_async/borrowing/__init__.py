"""One borrow's state, and the statements and commits that run under it."""
