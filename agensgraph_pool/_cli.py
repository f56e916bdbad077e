"""The `agensgraph-pool` command."""

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

import psycopg

from ._doctor._guards import try_guards
from ._doctor._inspect import inspect
from ._doctor._model import DoctorError, Plan, Service
from ._doctor._report import diagnose
from ._doctor._text import render, render_guards
from ._policy.options import Options

_MAX_SIZE, _MAX_IDLE, _MAX_LIFETIME = Options.max_size, Options.max_idle, Options.max_lifetime
_EXIT_CODES = {True: 0, False: 1, None: 3}
_FAILED = 2


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, strays = parser.parse_known_args(argv)
    if strays:
        # A DSN that was not quoted arrives in pieces, and one of them may be the password.
        options = [stray.partition("=")[0] for stray in strays if stray.startswith("--")]
        parser.error(f"no such option: {options[0]}" if options else "put the DSN in quotes")
    if args.dsn is None:
        parser.error("give a DSN, or set AGENSGRAPH_DSN")
    try:
        return _run_guards(args) if args.command == "guards" else _run_doctor(args)
    except DoctorError as error:
        print(f"agensgraph-pool: {error}", file=sys.stderr)
    except psycopg.Error as error:
        print(f"agensgraph-pool: cannot examine the server: {error}", file=sys.stderr)
    return _FAILED


def _run_doctor(args: argparse.Namespace) -> int:
    plan = _plan(args)
    report = diagnose(plan, inspect(args.dsn, plan))
    print(json.dumps(report, indent=2) if args.json else render(report))
    return _EXIT_CODES[report["fits"]]


def _run_guards(args: argparse.Namespace) -> int:
    guards = try_guards(args.dsn)
    print(json.dumps(guards, indent=2) if args.json else render_guards(guards))
    return int(any(guard["answer"].startswith("WRONG") for guard in guards))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # With the command left out, argparse would quote the DSN in its place.
        super().error(
            "the command is 'doctor' or 'guards'" if "invalid choice" in message else message
        )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="agensgraph-pool")
    commands = parser.add_subparsers(dest="command", required=True)
    guards = commands.add_parser(
        "guards",
        help="check the guards against the server's faults",
        description="Run each guard's proof, in a graph of its own that is rolled back.",
        epilog="Exits 0 if every guard that was tried is right, 1 if not, 2 on an error.",
    )
    doctor = commands.add_parser(
        "doctor",
        help="check that your pools fit the server",
        description="Sum your pools against the server's limits. Only reads.",
        epilog="Exits 0 if the plan fits, 1 if not, 2 on an error, 3 if a pooler hides its limits. "
        "A service or a job may end with ,role=NAME and ,database=NAME.",
    )
    dsn = os.environ.get("AGENSGRAPH_DSN")
    for add in (guards.add_argument, doctor.add_argument):
        add("dsn", nargs="?", default=dsn, metavar="DSN", help="default: $AGENSGRAPH_DSN")
        add("--json", action="store_true", help="print JSON in place of tables")
    add = doctor.add_argument
    for option, kind, metavar, text in (
        ("--workers", _count, "N", "processes with a pool each (default 1)"),
        ("--max-size", _count, "N", f"each pool's max_size (default {_MAX_SIZE})"),
        ("--max-idle", _seconds, "SECONDS", f"the pools' max_idle (default {_MAX_IDLE:g})"),
        ("--max-lifetime", _seconds, "SECONDS", f"their max_lifetime (default {_MAX_LIFETIME:g})"),
        ("--cores", _count, "N", "the server's cores (default: this machine's, on loopback)"),
        ("--pooler-clients", _count, "N", "the pooler's max_client_conn"),
        ("--pooler-size", _count, "N", "the pooler's server connections per role and database"),
    ):
        add(option, type=kind, metavar=metavar, help=text)
    for option, entry, metavar, text in (
        ("--service", _service, "NAME=WORKERSxSIZE", "a service, such as web=12x16; repeatable"),
        ("--job", _job, "NAME=CONNECTIONS", "a job, such as backup=2; repeatable"),
    ):
        add(option, type=entry, metavar=metavar, help=text, action="append", dest="services")
    doctor.set_defaults(max_idle=_MAX_IDLE, max_lifetime=_MAX_LIFETIME, services=[])
    return parser


def _plan(args: argparse.Namespace) -> Plan:
    services = args.services
    if args.workers or args.max_size or not services:
        services = [Service("service", args.workers or 1, args.max_size or _MAX_SIZE), *services]
    return Plan(
        services=services,
        max_idle=args.max_idle,
        max_lifetime=args.max_lifetime,
        cores=args.cores,
        pooler_clients=args.pooler_clients,
        pooler_size=args.pooler_size,
    )


def _count(text: str) -> int:
    if not re.fullmatch(r"\d{1,9}", text) or int(text) < 1:
        raise argparse.ArgumentTypeError("expected a whole number from 1 to 999999999")
    return int(text)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?", text) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("expected a positive number of seconds")
    return float(text)


def _service(text: str) -> Service:
    name, sizes, login = _entry(text, r"\d+x\d+", "NAME=WORKERSxSIZE, such as web=12x16")
    workers, max_size = map(_count, sizes.split("x"))
    return Service(name, workers, max_size, **login)


def _job(text: str) -> Service:
    name, size, login = _entry(text, r"\d+", "NAME=CONNECTIONS, such as backup=2")
    return Service(name, 1, _count(size), **login)


def _entry(text: str, size: str, form: str) -> tuple[str, str, dict[str, str]]:
    match = re.fullmatch(rf"([^=,]+)=({size})((?:,(?:role|database)=[^,]+)*)", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"expected {form}, then any ,role=NAME or ,database=NAME")
    return match[1], match[2], dict(re.findall(r",(role|database)=([^,]+)", match[3]))
