from tests.query.conftest import connect, db

__all__ = ["connect", "db"]
