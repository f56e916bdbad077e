"""A Django database backend on the pool: `"ENGINE": "agensgraph_django"`."""

try:
    import django  # noqa: F401
except ImportError as error:
    raise ImportError(
        "the Django backend needs an extra: install agensgraph-pool[django]"
    ) from error

__all__: list[str] = []
