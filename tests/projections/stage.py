"""A virtual cluster whose log can be projected, written to Redis, or exported."""

from cohortq.events.codec import Position, encode
from cohortq.projections.views.projection import Projection
from cohortq.projections.views.text import described
from cohortq.services.explain.explain import summary
from cohortq.services.simulation import VirtualCluster


class Stage(VirtualCluster):
    def __init__(self, now=1_800_000_000.0, **options):
        super().__init__(now=now, keep_events=True, **options)
        self.written = Position()

    def submit(self, name=None, **fields):
        runs = {} if fields.get("reserve") or fields.get("external") else {"command": ["true"]}
        [receipt] = self.publish({"type": "workload.submitted", **runs, **({"name": name} if name else {}), **fields})
        assert "error" not in receipt, receipt["error"]
        return receipt["workload"]

    def tell(self, type, **fields):
        [receipt] = self.publish({"type": type, **fields})
        assert "error" not in receipt, receipt["error"]

    def wait(self, seconds):
        self.advance(self.now + seconds)

    def projection(self):
        projection = Projection()
        for event in self.events:
            projection.apply(event)
        return projection

    def jobs(self):
        """As `list --all --json` has them, by name or else by id."""
        return {record["name"] or record["id"]: described(record) for record in self.projection().workloads(summary)}

    def write_to(self, link):
        """Append what is new to a log in Redis, as a scheduler would."""
        events = self.events[self.written.seq :]
        lines, self.written = encode(events, self.written)
        with link.redis.pipeline() as transaction:
            for event, line in zip(events, lines, strict=True):
                transaction.xadd(link.keys.log, {"event": line}, id=f"{event['seq']}-0")
            transaction.execute()

    def export(self, path):
        path.write_bytes(b"".join(line + b"\n" for line in encode(self.events, Position())[0]))
        return path
