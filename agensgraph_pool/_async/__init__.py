"""The I/O layer. It is written once, in `_async`, and `make sync` generates `_sync` from it."""
