"""What a page asks for: the parameters of its address."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from math import isfinite

from ...events.errors import Refused
from ...projections.views.records import QueueRecord, has_labels
from .source import Source


class Query:
    """`at` is the moment. `queue`, `user`, `label` and `state` are exact filters, and `search` has loose words."""

    def __init__(self, source: Source, given: Mapping[str, str]) -> None:
        self.source, self._given = source, given
        self.moment = source.moment(self["at"])
        self.words = self["search"].casefold().split()
        self.user = self["user"] or None

    def __getitem__(self, name: str) -> str:
        return self._given.get(name, "")

    def number(self, name: str) -> float | None:
        try:
            if not self[name] or isfinite(float(self[name])):
                return float(self[name]) if self[name] else None
        except ValueError:
            pass
        raise Refused(f"{name} must be a number, and {self[name][:80]!r} is none.")

    @cached_property
    def labels(self) -> dict[str, str]:
        key, equals, value = self["label"].partition("=")
        if self["label"] and not (key and equals):
            raise Refused(f"The label {self['label'][:80]!r} must be written as KEY=VALUE.")
        return {key: value} if key else {}

    @cached_property
    def queues(self) -> list[str]:
        """The names under which the chosen queue's jobs were submitted: its own and its LocalQueues'."""
        if not (name := self["queue"]):
            return []
        with self.source.views(self.moment) as views:
            chosen: list[QueueRecord] = [queue for queue in views.queues() if queue["name"] == name]
        return [name, *(local for queue in chosen for local in queue["local_queues"])]

    def keeps(self, queue: str, user: str | None, labels: Mapping[str, str] | None) -> bool:
        """Whether work passes the filters of queue, user and label."""
        in_queue = not self.queues or queue in self.queues
        return in_queue and self.user in (None, user) and (not self.labels or has_labels(labels, self.labels))

    def finds(self, texts: Iterable[str | None]) -> bool:
        """Whether each word of the search is in some text."""
        joined = " ".join(filter(None, texts)).casefold() if self.words else ""
        return all(word in joined for word in self.words)
