"""A first migration, which creates the graph that the URL names."""

import sqlalchemy as sa
from alembic import op

from agensgraph_sqlalchemy import execute_query

revision, down_revision = "first", None


def upgrade():
    op.create_table("film", sa.Column("title", sa.String, primary_key=True))
    if op.get_bind().engine.url.query.get("graph"):
        op.execute("CREATE GRAPH shop")
        execute_query(op.get_bind(), "CREATE (:shelf {name: %s})", ["new"])
    with op.get_context().autocommit_block():
        op.create_index("by_title", "film", ["title"], postgresql_concurrently=True)


def downgrade():
    op.execute("DROP GRAPH shop CASCADE")
    op.drop_table("film")
