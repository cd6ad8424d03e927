"""The JSON endpoints behind the page. Each takes the query's parameters, of which `at` is the moment to show."""

import time
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from ...events.errors import Refused, unknown
from ...events.moments import LATEST, When, parse_when, past_the_end
from ...events.transport.streams import log_head
from ...projections.views.records import FINISHED, UNFINISHED, WorkloadRecord, runs_of
from ...projections.views.text import described
from ..access.history.why import Why, why
from ..access.output import Attempt, OutputReader
from ..access.views import Views
from .job_events import JobEvents
from .moment import ViewsAtMoment
from .source import Source

JOBS_SHOWN = 200
QUEUES_SHOWN = 30
NODES_SHOWN = 200
OUTPUT_BYTES = 64 << 10
LONG_POLL_S = 2.0  # How long a request for news waits before it answers that there is none.
_RECORDS_IN_SEARCH_STEP = 2000

Query = dict[str, str]


class Answers:
    def __init__(self, source: Source) -> None:
        self._source = source
        # The caches' keys include `submitted_at`, as a failover can give an id to another job.
        self._why = lru_cache(16)(
            lambda workload_id, submitted_at, seq: why(source.history, workload_id, When(seq=seq))
        )
        self._job_events = lru_cache(16)(lambda workload_id, submitted_at, when: JobEvents(source.history, workload_id))

    def by_name(self) -> dict[str, Callable[[Query], object]]:
        answers = self.moment, self.news, self.queues, self.usage, self.nodes, self.timeline, self.jobs, self.job
        return {answer.__name__: answer for answer in (*answers, self.why, self.events, self.output)}

    def moment(self, query: Query) -> dict[str, Any]:
        """The moment that is shown, and the first and last events that the slider can reach."""
        source, when = self._source, self._when(query)
        first_seq, last_seq = source.span()
        with source.views(when) as views:
            seq, now = (
                (views.at.seq, views.cluster.now) if isinstance(views, ViewsAtMoment) else (last_seq, time.time())
            )
            shown = {"seq": seq, "time": now, "counts": views.counts()}
        return {"name": source.name, "live": bool(source.link), "first": first_seq, "last": last_seq, **shown}

    def news(self, query: Query) -> int:
        """The log's last `seq`, once it isn't `seq` or a while has passed."""
        if not (link := self._source.link):
            return self._source.span()[1]
        heads = Views(link).watch(lambda: log_head(link).seq, LONG_POLL_S)
        return next((seq for seq in heads if str(seq) != query.get("seq")), None) or log_head(link).seq

    def queues(self, query: Query) -> dict[str, Any]:
        """The busiest queues that match. The built-in queue is left out while it is unused and there are others."""
        with self._source.views(self._when(query)) as views:
            queues = views.queues()
        queues = [each for each in queues if each["quotas"] or each["pending"] or each["running"]] or queues
        found = [each for each in queues if _matches(query, each["name"], each["cohort"])]
        busiest = sorted(found, key=lambda each: -each["pending"] - each["running"])[:QUEUES_SHOWN]
        return {"queues": sorted(busiest, key=lambda each: (each["cohort"] or "", each["name"])), "total": len(found)}

    def usage(self, query: Query) -> dict[str, Any]:
        names = {queue["name"] for queue in self.queues(query)["queues"]}
        with self._source.folded_views(self._when(query)) as views:
            return views.usage.series(names)

    def nodes(self, query: Query) -> dict[str, Any]:
        with self._source.views(self._when(query)) as views:
            nodes = views.nodes()
        found = [each for each in nodes if _matches(query, each["name"], each["state"], *each["labels"].values())]
        return {"nodes": found[:NODES_SHOWN], "total": len(found)}

    def timeline(self, query: Query) -> dict[str, Any]:
        with self._source.folded_views(self._when(query)) as views:
            bars = views.timeline.bars()
        return {"bars": [bar for bar in bars if _matches(query, bar["node"], bar["queue"], bar["label"])]}

    def jobs(self, query: Query) -> dict[str, Any]:
        """The newest jobs that match. A search stops once it has filled a page, so it gives no `total`."""
        states = [state for state in (*UNFINISHED, *FINISHED) if query.get("state", "") in ("", state)]
        searching = bool(query.get("search", "").strip())
        with self._source.views(self._when(query)) as views:
            ids, total = views.ids(states, limit=None if searching else JOBS_SHOWN)
            found = list(islice(_search(views, ids, query), JOBS_SHOWN))
        jobs: list[object] = [described(record) | {"runs": [], "bundles": []} for record in found]
        return {"jobs": jobs, "total": None if searching else total, "page": JOBS_SHOWN}

    def job(self, query: Query) -> dict[str, Any]:
        return described(self._record(query))

    def why(self, query: Query) -> Why:
        record = self._record(query)
        seq = record["ended_seq"] or self._source.seq_of(self._when(query))
        return self._why(record["id"], record["submitted_at"], seq)

    def events(self, query: Query) -> dict[str, Any]:
        record, when = self._record(query), self._when(query)
        job_events = self._job_events(record["id"], record["submitted_at"], when)
        return job_events.until(When(seq=record["ended_seq"]) if record["ended_seq"] else when)

    def output(self, query: Query) -> dict[str, str]:
        """The end of what one run has written. `run` is its index, attempt and rank, joined by dashes."""
        if not (link := self._source.link):
            raise Refused("An export holds no output.")
        record = self._record(query)
        for run in runs_of(record):
            attempt = Attempt(record["id"], run["index"], run["attempt"], run.get("rank", 0))
            if run["node"] and query.get("run") == "-".join(map(str, attempt[1:])):
                with OutputReader(link, LONG_POLL_S, owner=record["submission"].get("owner")) as reader:
                    out, err = reader.tail(run["node"], attempt, OUTPUT_BYTES)
                return {"stdout": out.decode(errors="replace"), "stderr": err.decode(errors="replace")}
        raise Refused("That run is no longer on record. `cohortq logs` prints the output of all.")

    def _when(self, query: Query) -> When:
        when = parse_when(query["at"]) if query.get("at") else LATEST
        if when.seq != LATEST.seq and when.seq > (last_seq := self._source.span()[1]):
            raise past_the_end(int(when.seq), last_seq)
        return when

    def _record(self, query: Query) -> WorkloadRecord:
        job, when = query.get("job", ""), self._when(query)
        with self._source.views(when) as views:
            if record := views.find(job):
                return record
        raise unknown("job", job, ()) if when == LATEST else Refused(f"Job {job} is not known at this moment.")


def _matches(query: Query, *texts: str | None) -> bool:
    """Whether each word of the search is in some text."""
    joined = " ".join(filter(None, texts)).casefold()
    return all(word in joined for word in query.get("search", "").casefold().split())


def _search(views: Views | ViewsAtMoment, ids: list[str], query: Query) -> Iterator[WorkloadRecord]:
    for start in range(0, len(ids), _RECORDS_IN_SEARCH_STEP):
        for record in views.records(ids[start : start + _RECORDS_IN_SEARCH_STEP]):
            command = record["submission"].get("program", {}).get("command", ())
            if _matches(
                query, record["id"], record["name"], record["user"], record["queue"], *record["nodes"], *command
            ):
                yield record
