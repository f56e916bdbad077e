# Generated from _async/lending/__init__.py by `make sync`. Edit that file, not this one.
"""What lends: making connections, queueing borrowers, and taking connections back."""
