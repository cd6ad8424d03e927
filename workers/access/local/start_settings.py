"""How the local cluster is started. It remembers this from one start to the next."""

import os
import shlex
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Self

import orjson

from ....events.errors import Refused
from .home import Home, write_private

# The variables that set up the workers. A start without them could trim the archive, or take GPUs that were left out.
REMEMBERED_VARIABLES = (
    "COHORTQ_NODE_TIMEOUT",
    "COHORTQ_LOG_EVENTS",
    "COHORTQ_ARCHIVE_TIME",
    "COHORTQ_ARCHIVE_SIZE",
    "COHORTQ_CONSUMER_LAG",
    "CUDA_VISIBLE_DEVICES",
)


@dataclass(frozen=True)
class StartSettings:
    node: bool = True
    resources: str | None = None
    host: str | None = None  # The address on which it listens for other machines.
    port: int = 0
    variables: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read settings that any version wrote. A key that this version doesn't know is left out."""
        stored = orjson.loads(text)
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    def to_json(self) -> str:
        return orjson.dumps(asdict(self)).decode()

    @classmethod
    def remembered_in(cls, home: Home) -> Self:
        """The settings of the last start that succeeded, or the defaults if there was none."""
        try:
            return cls.from_json(home.settings_file.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except (ValueError, TypeError):
            raise Refused(f"{home.settings_file} is damaged. `cohortq up --forget` starts without it.") from None

    def remember_in(self, home: Home) -> None:
        write_private(home.settings_file, self.to_json())

    def with_flags(self, node: bool | None, resources: str | None, listen: tuple[str, int] | None) -> Self:
        """These settings, with each flag that was given in the place of its earlier value."""
        host, port = listen or (self.host, self.port)
        return replace(
            self,
            node=bool(self.node or resources) if node is None else node,
            resources=resources or self.resources,
            host=host,
            port=port or self.port,  # Port 0 asks for any port, and other machines already know the last one.
        )

    def with_environment(self) -> Self:
        """These settings, with each variable that this process has in the place of its earlier value."""
        found = {name: os.environ[name] for name in REMEMBERED_VARIABLES if name in os.environ}
        return replace(self, variables=self.variables | found)

    def flags(self) -> list[str]:
        """The flags of `cohortq up` that give these settings, each with its value."""
        flags = [] if self.node else ["--no-node"]
        if self.node and self.resources:
            flags.append(f"--resources {shlex.quote(self.resources)}")
        if self.host:
            flags.append(
                f"--listen [{self.host}]:{self.port}" if ":" in self.host else f"--listen {self.host}:{self.port}"
            )
        return flags

    def as_typed(self) -> list[str]:
        """The flags and the variables, as a user would type them."""
        return self.flags() + [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]


def reuse_notice(reused: list[str]) -> str:
    return f"It keeps from its last start: {' '.join(reused)}. `cohortq up --forget` starts it without that."
