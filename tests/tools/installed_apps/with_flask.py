from bare import DSN, GRAPH, QUERY
from flask import Flask
from uvicorn.middleware.wsgi import WSGIMiddleware

from agensgraph_flask import get_conn, init_app
from agensgraph_pool import ConnectionPool

site = Flask(__name__)
init_app(site, ConnectionPool(DSN, graph=GRAPH))


@site.get("/")
def index():
    return list(get_conn().execute(QUERY).fetchone())


app = WSGIMiddleware(site)
