import traceback
from typing import Any

from django import db
from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser

from ...graphs import known_graphs, migrate_graphs


class Command(BaseCommand):
    help = "Creates the named graphs, and runs the graph migrations on them or on all known graphs."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("names", nargs="*", metavar="NAME")
        parser.add_argument("--database", default=db.DEFAULT_DB_ALIAS, choices=list(db.connections))

    def handle(self, *_: str, **options: Any) -> None:
        alias, self._is_quiet = options["database"], not options["verbosity"]
        try:
            names = options["names"] or known_graphs(alias)
        except ValueError as error:
            raise CommandError(error) from None
        if not names:
            self._say("No graph is known yet. Name one to create it.")
        # One tenant's failure must not leave the others behind.
        if failed := [name for name in names if not self._migrate(name, alias)]:
            raise CommandError(f"not up to date: {', '.join(failed)}. Fix the cause and run again")

    def _migrate(self, name: str, alias: str) -> bool:
        try:
            ran = migrate_graphs(name, using=alias)[name]
        except (db.Error, ImproperlyConfigured, ValueError) as error:
            self.stderr.write("\n".join([f"{name}: {error}", *getattr(error, "__notes__", ())]))
            return False
        except Exception:  # The project's own code, in a RunGraphPython.
            self.stderr.write(f"{name}: {traceback.format_exc()}")
            return False
        self._say(f"{name}: {', '.join(ran) or 'up to date'}")
        return True

    def _say(self, text: str) -> None:
        if not self._is_quiet:
            self.stdout.write(text)
