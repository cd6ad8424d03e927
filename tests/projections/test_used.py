"""What a job's record says that it used."""

from copy import deepcopy

import pytest

from cohortq.events.codec import Position
from cohortq.projections import snapshot
from cohortq.projections.views.projection import Projection, StoredViews
from cohortq.projections.views.tasks import task_record
from cohortq.projections.views.text import described
from cohortq.projections.views.used import request_advice, used_lines, with_running_use
from cohortq.services.explain.explain import summary
from tests.services.stories import Story

GI = 1 << 30


class Watched(Story):
    """A story with views."""

    def __init__(self):
        self.views = Projection()
        super().__init__(n1={"cpu": 16, "gpu": 2, "memory": "64Gi"})

    def _pass(self, *messages, **options):
        outputs = super()._pass(*messages, **options)
        for event in outputs.events:
            self.views.apply(event)
        return outputs

    def record(self):
        return self.views.workloads(summary)[-1]


def test_cpu_time_is_summed_over_attempts_and_tasks_and_the_peaks_are_the_highest():
    story = Watched()
    story.submit("job", array="0-1", retries=1, resources={"cpu": 2, "gpu": 1, "memory": "4Gi"})
    assert described(story.record())["used"] is None
    gpus = {"peak_gpu_memory_bytes": 8 * GI, "gpu_busy": 1, "gpu_readings": 30}
    story.finish("job", 1, seconds=30, used={"cpu_s": 45, "peak_memory_bytes": 3 * GI, **gpus})
    gpus = {"peak_gpu_memory_bytes": GI, "gpu_busy": 0.2, "gpu_readings": 10}
    story.finish("job", seconds=10, used={"cpu_s": 14.5, "peak_memory_bytes": GI, **gpus})
    story.finish("job", seconds=0, used={"cpu_s": 0.5, "peak_memory_bytes": GI})
    used = {"cpu_s": 60, "peak_memory_bytes": 3 * GI, "peak_gpu_memory_bytes": 8 * GI, "gpu_busy": 0.8}
    assert described(story.record())["used"] == used
    assert [task_record(story.record(), index)["used"]["cpu_s"] for index in (0, 1)] == [45.5, 14.5]
    assert dict(used_lines(story.record())) == {
        "cpu time": "1m, or 1.50 of its 2 cpu on average",
        "peak memory": "3Gi of its 4Gi",
        "gpu busy": "80% of the time",
        "peak gpu memory": "8Gi",
    }


@pytest.mark.parametrize("projector_restarts", [False, True])
def test_a_cancelled_job_gets_its_figures_when_its_processes_have_exited(projector_restarts):
    story = Watched()
    story.submit("job")
    ids = {"grant": story.grant("job").id, "workload": story.job("job").id, "indexes": [0]}
    story.publish(type="workload.cancelled", workload="job")
    stored = [deepcopy(record) for record, _ in story.views.take_changes(summary).workloads]
    if projector_restarts:
        story.views = Projection(
            snapshot.load(snapshot.dump(story.cluster, Position(story.cluster.seq))).cluster, StoredViews(stored, {})
        )
    story.report("n1", type="task.finished", exit_code=143, ending="stopped", seconds=9, used={"cpu_s": 7}, **ids)
    [(record, stored_state)] = story.views.take_changes(summary).workloads
    assert (record["state"], stored_state, record["used"]) == ("cancelled", "cancelled", {"cpu_s": 7})
    assert not story.views.records and not story.views._exiting


def test_a_running_task_adds_its_figures_and_one_that_has_ended_counts_once():
    story = Watched()
    story.submit("job", retries=1, resources={"gpu": 1})
    job, first = story.job("job").id, story.grant("job").id
    story.finish("job", 1, seconds=100, used={"cpu_s": 100})
    story.report("n1", type="task.started", grant=(second := story.grant("job").id), workload=job, indexes=[0])
    task = {"workload": job, "index": 0, "rank": None, "seconds": 60, "gpu_idle_s": 45.0}
    task["used"] = {"cpu_s": 50, "gpu_busy": 0.25, "gpu_readings": 60}
    record = with_running_use(story.record(), [task | {"grant": first}, task | {"grant": second}])
    assert (record["used"]["cpu_s"], record["ran_s"], story.record()["used"]) == (150, 160, {"cpu_s": 100})
    assert dict(used_lines(record))["gpu busy"] == "25% of the time, and idle for the last 45s"


@pytest.mark.parametrize("used", [{"cpu_s": -1}, {"cpu_s": "much"}, {"watts": 1}, {"peak_memory_bytes": 1e300}, [1]])
def test_a_report_with_figures_that_make_no_sense_is_rejected(used):
    story = Watched()
    story.submit("job")
    story.finish("job", used=used)
    assert story.receipt["error"].startswith("used")


@pytest.mark.parametrize(
    ("resources", "seconds", "exit_code", "used", "advice"),
    [
        ({"memory": "32Gi"}, 100, 0, {"peak_memory_bytes": 2 * GI}, "With --mem 3Gi"),
        ({"cpu": 8}, 100, 0, {"cpu_s": 100}, "kept 1.0 of its 8 cpu busy"),
        ({"cpu": 1}, 100, 0, {"cpu_s": 600}, "Raise --cpus"),
        ({"gpu": 1}, 100, 0, {"gpu_busy": 0.03, "gpu_readings": 99}, "busy for 3% of the time"),
        ({"cpu": 4, "memory": "4Gi"}, 100, 0, {"cpu_s": 200, "peak_memory_bytes": 2 * GI}, None),
        ({"cpu": 1, "memory": "500Mi"}, 100, 0, {"cpu_s": 0, "peak_memory_bytes": 1 << 20}, None),
        ({"cpu": 8, "memory": "32Gi"}, 3, 0, {"cpu_s": 0, "peak_memory_bytes": 1 << 20}, None),
        ({"cpu": 8, "memory": "32Gi"}, 100, 1, {"cpu_s": 0, "peak_memory_bytes": 1 << 20}, None),
    ],
)
def test_only_a_request_that_was_far_off_gets_advice(resources, seconds, exit_code, used, advice):
    story = Watched()
    story.submit("job", resources=resources)
    story.finish("job", exit_code, seconds=seconds, used=used)
    assert [advice in line for line in request_advice(story.record())] == [True] * bool(advice)
