"""A Flask-SQLAlchemy application, as the manual moves it."""

import os

import flask
from flask_migrate import Migrate
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import text

import agensgraph_flask
from agensgraph_sqlalchemy import execute_query, pool_of

db = SQLAlchemy()


class Film(db.Model):
    __table_args__ = (db.Index("by_title", "title"),)
    title = db.Column(db.String, primary_key=True)


def create_app(url=None, **options):
    app = flask.Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = url or os.environ["DATABASE_URL"]
    app.config["SQLALCHEMY_ENGINE_OPTIONS"] = {"pool_pre_ping": True, "pool_recycle": 280}
    db.init_app(app)
    Migrate(app, db)
    with app.app_context():
        agensgraph_flask.init_app(app, pool_of(db.engine), **options)

    @app.post("/films/<title>")
    def add_film(title):
        db.session.add(Film(title=title))
        db.session.commit()
        return [film.title for film in db.paginate(db.select(Film).order_by(Film.title))], 201

    @app.get("/who")
    def who():
        query = "SELECT current_user::text, nullif(current_setting('graph_path', true), '')"
        return list(execute_query(db.session, query).records[0])

    @app.post("/slow")
    def slow():
        db.session.add(Film(title="late"))
        db.session.execute(text("SELECT pg_sleep(60)"))

    return app
