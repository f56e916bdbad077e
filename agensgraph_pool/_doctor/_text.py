"""The report as a person reads it."""

from collections.abc import Iterator

from ._report import Report

_VERDICTS = {
    True: "The plan fits.",
    False: "The plan does not fit. Lower max_size or the workers, raise the limit that is "
    "exceeded, or share server connections through PgBouncer in transaction mode.",
    None: "Cannot tell whether the plan fits: the pooler does not show this role its limits. Add "
    "the role to PgBouncer's stats_users, or give --pooler-clients and --pooler-size.",
}
_FITS = {True: "yes", False: "NO", None: "unknown"}


def render(report: Report) -> str:
    limits = [limit | {"fits": _FITS[limit["fits"]]} for limit in report["limits"]]
    services = ["name", "role", "database", "workers", "max_size", "connections"]
    holders = ["role", "database", "application", "state", "connections"]
    sections = [
        _summary(report),
        _table("Plan", report["services"], services),
        _table("Limits", limits, ["name", "allowed", "planned", "fits"]),
        _table("Connected now", report["holders"], holders),
        _activity(report["activity"]),
        (f"Warning: {warning}" for warning in report["warnings"]),
        iter([_VERDICTS[report["fits"]]]),
    ]
    return "\n\n".join(filter(None, ("\n".join(map(_printable, lines)) for lines in sections)))


def render_guards(guards: list[Report]) -> str:
    title = "Whether the bare server has each fault, and the answer through the pool"
    return "\n".join(map(_printable, _table(title, guards, ["guard", "fault", "answer"])))


def _summary(report: Report) -> Iterator[str]:
    server, pooler = report["server"], report["pooler"]
    version = f"PostgreSQL {server['postgresql']}"
    if server["agensgraph"]:
        version = f"AgensGraph {server['agensgraph']} on {version}"
    yield f"Server  {version}" + (", a standby" if server["standby"] else "")
    yield f"Graphs  {', '.join(server['graphs']) or 'none'}"
    if pooler and pooler["version"]:
        yield f"Pooler  {pooler['version']} in {' and '.join(pooler['modes'])} mode"
    else:
        yield f"Pooler  {'yes, with settings that this role cannot read' if pooler else 'none'}"


def _table(title: str, rows: list[Report], columns: list[str]) -> Iterator[str]:
    if not rows:
        return
    cells = [columns, *([_cell(row[column]) for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [">" if any(isinstance(row[key], int) for row in rows) else "<" for key in columns]
    yield title
    for line in cells:
        padded = (f"{c:{a}{w}}" for c, a, w in zip(line, aligns, widths, strict=True))
        yield "  " + "  ".join(padded).rstrip()


def _activity(activity: Report) -> Iterator[str]:
    counts = f"{activity['connections']} connected, {activity['active']} active"
    if activity["cores"]:
        yield f"{counts}: {activity['active_per_core']:g} per core, of {activity['cores']}."
    else:
        yield f"{counts}. Give the server's --cores to see how many that is per core."
    if activity["hidden"]:
        yield (
            f"This role cannot see whether {activity['hidden']} of them are active. "
            "Grant it pg_read_all_stats to count them."
        )


def _cell(value: object) -> str:
    return "?" if value is None else str(value)


def _printable(line: str) -> str:
    """Other people choose the names, which must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
