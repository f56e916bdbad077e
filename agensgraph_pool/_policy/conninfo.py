"""Reading the connection string and `kwargs`, without ever repeating a password."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

# What psycopg.connect() takes for itself; every other key is libpq's.
_CLIENT_KEYS = ("autocommit", "prepare_threshold", "context", "row_factory", "cursor_factory")
LIBPQ_KEYS = {option.keyword.decode() for option in psycopg.pq.Conninfo.parse(b"")}
# A peer that vanished is noticed after about a minute, not the system's two hours.
_KEEPALIVES = {"keepalives_idle": 30, "keepalives_interval": 10, "keepalives_count": 3}
_DEFAULTS = _KEEPALIVES | {"connect_timeout": 5}
_HOST_KEYS = ("host", "hostaddr", "port", "target_session_attrs", "load_balance_hosts")
# SQLAlchemy's URLs name one, as in postgresql+psycopg://.
_DRIVER = re.compile(r"^(postgres(?:ql)?)\+\w+://")
_NOT_SHOWN = "the connection string is malformed (it is not shown, as it may hold a password)"
_SLIPS = {
    r"""^(['"]).*\1$""": "it is wrapped in quotes, as some .env files leave it: remove them",
    r"^jdbc:": "it is a JDBC URL: remove `jdbc:`",
    r"^psql\s": "it is a psql command: give the URL alone",
    r"^\w+=['\"]?\w+://": "it begins with the name of a variable: give the URL alone",
    r"^(?!postgres(ql)?://)[\w+]+://": "a URL must begin with postgresql:// or postgres://",
    r"(?i)^(host|server)=[^;\s]*;": "its options are separated by `;`: use spaces",
    r"(^|[:@/=])\$\{\w+\}|^\$\w+$": "it holds a variable that was not expanded",
}
# Other drivers' options. Only these are quoted back, since any other may be part of a password.
_FOREIGN_KEYS = {
    "ssl": "write `sslmode`, as in sslmode=require",
    "pgbouncer": "remove it, since the pool notices a pooler by itself",
    "schema": "write options=-csearch_path%3DNAME",
    "currentSchema": "write options=-csearch_path%3DNAME",
    "search_path": "write options=-csearch_path%3DNAME",
    "graph": "give the pool graph=",
    "graph_path": "give the pool graph=",
    "connection_limit": "give the pool max_size=",
    "pool_timeout": "give the pool timeout=",
    "database": "write `dbname`",
    "username": "write `user`",
}
_MALFORMED = (
    "write `host=... dbname=... user=...`, with a number for a port and single quotes around a "
    "value that has spaces, or "
    "`postgresql://user:password@host:5432/dbname`, with @ / # ? % in the password percent-encoded"
)


class Target(NamedTuple):
    libpq: dict[str, Any]
    client: dict[str, Any]

    def redact(self, text: str) -> str:
        password = self.libpq.get("password")
        # A password that is also the user's or database's name would be given away by its gap.
        if not password or password in (self.libpq.get("user"), self.libpq.get("dbname")):
            return text
        return re.sub(rf"(?<!\w){re.escape(str(password))}(?!\w)", "***", text)


def parse_target(conninfo: object, kwargs: object) -> Target:
    if not isinstance(conninfo, str):
        raise TypeError(f"conninfo must be a string or give one, got {type(conninfo).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict or give one, got {type(kwargs).__name__}")
    extra = dict(kwargs or {})
    client = {key: extra.pop(key) for key in _CLIENT_KEYS if key in extra}
    client["autocommit"] = flag_from(client.get("autocommit", False), "autocommit")
    given = _parse(_DRIVER.sub(r"\1://", conninfo.strip())) | _checked_keys(extra)
    libpq = _DEFAULTS | _set_elsewhere(given.get("service")) | given
    if isinstance(password := libpq.get("password"), str):
        libpq["password"] = password.rstrip("\r\n")  # As read from a file.
    # Cypher's values travel as UTF-8; the server converts to the database's encoding.
    libpq["client_encoding"] = "UTF8"
    return Target(libpq, client)


def _set_elsewhere(service: str | None) -> dict[str, Any]:
    """What a service file or the environment says of the options that the pool acts on."""
    # libpq reads them only to connect. The invalid sslmode stops it before it opens a socket.
    pgconn = psycopg.pq.PGconn.connect_start(make_conninfo(service=service, sslmode="?").encode())
    found = {it.keyword.decode(): it.val.decode() for it in pgconn.info if it.val}
    pgconn.finish()
    if found.get("target_session_attrs") == "any":  # libpq's default.
        del found["target_session_attrs"]
    return {key: found[key] for key in (*_HOST_KEYS, *_DEFAULTS) if key in found}


@lru_cache(8)  # A null pool reads the same string for each borrow.
def _parse(conninfo: str) -> dict[str, Any]:
    params, complaint = None, ""
    try:
        params = conninfo_to_dict(conninfo)
    except (psycopg.Error, UnicodeError) as error:
        complaint = str(error)
    # An unescaped @ or / leaves part of a password in the host or port, which errors repeat.
    if (
        params is None
        or re.match(r"(?i)host=[^;\s]*;\w+=", conninfo)
        or re.search(r"[^,]@", str(params.get("host", "")))
        or re.match(r"\w+://[^?]*[@/][^?]*@", conninfo)
        or re.search(r"[^\d, ]", str(params.get("port", "")))
        or ("://" in conninfo and "@" in str(params.get("dbname", "")) and "%40" not in conninfo)
    ):
        raise ValueError(f"{_NOT_SHOWN}: {_cause(conninfo, complaint)}")
    return params | _listed_hosts(conninfo, params.get("port", ""))


def _listed_hosts(conninfo: str, port: object) -> dict[str, str]:
    """SQLAlchemy's URLs say ?host=a:5432&host=b:5433, of which libpq would keep the last."""
    given = re.findall(r"[?&]host=([^&]*)", conninfo) if re.match(r"\w+://", conninfo) else []
    found = [re.fullmatch(r"([^:]*):(\d+)|.*", unquote(each), re.DOTALL) for each in given]
    pairs = [(it[1] or it[0], it[2] or str(port)) for it in found if it]
    if len(pairs) < 2 and not any(it and it[2] for it in found):
        return {}
    hosts, ports = zip(*pairs, strict=True)
    return {"host": ",".join(hosts), "port": ports[0] if len({*ports}) == 1 else ",".join(ports)}


def _cause(conninfo: str, complaint: str) -> str:
    """What is wrong, in words that hold nothing secret. libpq's own complaint may."""
    for pattern, cause in _SLIPS.items():
        if re.search(pattern, conninfo):
            return cause
    if not (unknown := re.search(r'(?:query parameter:|connection option) "(\w+)"', complaint)):
        return _MALFORMED
    if unknown[1] in LIBPQ_KEYS:
        return (
            f"the URL's `{unknown[1]}` must be followed by one `=` and a value: "
            "inside the value, write %3D for `=` and %20 for a space"
        )
    if advice := _FOREIGN_KEYS.get(unknown[1]):
        return f"libpq has no option `{unknown[1]}`: {advice}"
    for meant in get_close_matches(unknown[1].lower(), LIBPQ_KEYS, 1, 0.8):
        return f"libpq does not know one of its options: did you mean `{meant}`?"
    return f"libpq does not know one of its options. If that is part of a value, {_MALFORMED}"


def _checked_keys(extra: dict[str, Any]) -> dict[str, Any]:
    if unknown := sorted(extra.keys() - LIBPQ_KEYS):
        raise ValueError(f"unknown connection option {unknown[0]!r}: check its spelling")
    return {key: value for key, value in extra.items() if value is not None}


def flag_from(value: object, name: str) -> bool:
    """A boolean, which may have come from an environment variable."""
    try:
        return msgspec.convert(value, bool, strict=False)
    except msgspec.ValidationError:
        raise ValueError(f"{name} must be true or false, got {value!r}") from None
