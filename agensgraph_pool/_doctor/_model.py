"""What the user plans, and what the server says of itself."""

from dataclasses import dataclass, field


class DoctorError(Exception):
    """The examination could not be made. The text holds no password."""


@dataclass(frozen=True)
class Service:
    """Processes with one pool each. Its role and database default to those of the DSN."""

    name: str
    workers: int
    max_size: int
    role: str | None = None
    database: str | None = None

    @property
    def connections(self) -> int:
        return self.workers * self.max_size


@dataclass(frozen=True)
class Plan:
    services: list[Service]
    max_idle: float
    max_lifetime: float
    cores: int | None
    pooler_clients: int | None
    pooler_size: int | None


@dataclass(frozen=True)
class Holder:
    role: str
    database: str
    application: str
    state: str | None  # None where the server hides it from our role
    connections: int


@dataclass(frozen=True)
class Route:
    """Where one role's connections to one database name arrive, and how many can."""

    role: str
    database: str
    size: int | None = None
    mode: str | None = None


@dataclass(frozen=True)
class Pooler:
    """A pooler's settings, each None where it would not tell."""

    version: str | None = None
    max_clients: int | None = None
    client_idle_timeout: float | None = None
    routes: dict[tuple[str, str], Route] = field(default_factory=dict)


@dataclass(frozen=True)
class Facts:
    role: str
    database: str
    postgresql: str
    agensgraph: str | None
    standby: bool
    local_cores: int | None
    graphs: list[str]
    slow_labels: list[str]  # quoted for SQL
    max_connections: int
    reserved: int
    idle_session_timeout: float
    superusers: set[str]
    role_limits: dict[str, int]  # -1 is no limit, as in the catalog
    database_limits: dict[str, int]
    holders: list[Holder]
    pooler: Pooler | None

    def login(self, service: Service) -> tuple[str, str]:
        return service.role or self.role, service.database or self.database
