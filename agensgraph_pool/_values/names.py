"""The names of graphs, and the text of an id."""

ID_PATTERN = r"^[0-9]{1,5}\.[0-9]{1,15}$"

_MAX_BYTES = 63


def check_graph_name(name: object) -> str:
    """Return the name, or refuse one that the server would not take as it is."""
    if not isinstance(name, str):
        raise TypeError(f"a graph's name must be a str, not {type(name).__name__}")
    if not name or "\0" in name:
        raise ValueError("a graph's name cannot be empty or contain a NUL character")
    if len(name.encode()) > _MAX_BYTES:
        raise ValueError(
            f"a graph's name can be at most {_MAX_BYTES} bytes of UTF-8: the server would cut "
            "this one short, and could take it for another graph's"
        )
    return name
