"""No input makes a pass long or its commit large. Work is counted in lines of Python, so no clock is read."""

import sys

import orjson
import pytest

from cohortq.events import limits
from cohortq.events.codec import Position
from cohortq.projections import snapshot
from cohortq.projections.state.cluster import Cluster
from cohortq.services.intake.receive import Message
from cohortq.services.replay.invariants import violations
from cohortq.services.replay.verify import verify
from cohortq.services.scheduler import run_pass
from tests.services import hard_inputs
from tests.services.hard_inputs import HARD_INPUTS, Trial, cancel, job
from tests.services.stories import Story

# The inputs and the budgets are both this much smaller than in earnest. At full size, a second is 10 million lines.
SIZE = 0.02
MOST_LINES = 20_000_000 * SIZE
MOST_BYTES = 6 << 20
BUDGETS = [
    "services.passes.current.WORK_IN_STAGE",
    "services.passes.current.ADMISSIONS_IN_PASS",
    "services.cycle.wakeups.WORK_IN_STAGE",
    "services.intake.warnings.WORK_IN_STAGE",
    "services.intake.receive.WORK_OF_MESSAGE",
    "services.scheduler.DEADLINES_IN_PASS",
    "services.admission.assess.TRY_WORK",
    "services.placement.multi_bundle.SEARCH_WORK",
    "services.placement.place._ROOM_CHECKS_WORK",
    "events.errors._COMPARISONS",
    "events.limits.EXTERNAL_TASKS_AT_ONCE",
    "events.limits.MESSAGE_WEIGHT",
]


@pytest.fixture
def _small_budgets(monkeypatch):
    for budget in BUDGETS:
        module, _, name = f"cohortq.{budget}".rpartition(".")
        monkeypatch.setattr(sys.modules[module], name, round(getattr(sys.modules[module], name) * SIZE))


@pytest.fixture(autouse=True, scope="module")
def _warm():
    """Models are built on first use. That isn't the work that these tests count."""
    for name in "many_flavors", "deep_cohorts", "many_broken_groups", "many_shapes_and_nodes", "sparse_arrays":
        HARD_INPUTS[name](Trial(lambda run: (run(), 0), size=0.002))


def counting_lines(run):
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count

    sys.settrace(count)
    try:
        return run(), lines
    finally:
        sys.settrace(None)


@pytest.mark.usefixtures("_small_budgets")
@pytest.mark.parametrize("name", HARD_INPUTS)
def test_each_pass_is_bounded_and_replay_pauses_at_the_same_points_also_from_a_snapshot(name):
    trial = Trial(counting_lines, SIZE)
    trial.log = []
    HARD_INPUTS[name](trial)
    assert max(trial.costs) < MOST_LINES
    assert max(trial.commit_bytes) < MOST_BYTES + trial.largest_message_bytes
    assert list(violations(trial.cluster)) == []
    logged = [event | {"crc": ""} for event in orjson.loads(orjson.dumps(trial.log))]
    pauses = [event["seq"] for event in logged if event["type"] == "pass.paused"] or [0]
    state, seq = Cluster(), pauses[len(pauses) * 3 // 4]
    assert verify(state, logged[:seq]).difference is None
    restored = snapshot.load(snapshot.dump(state, Position(seq, 0))).cluster
    assert verify(restored, logged[seq:]).difference is None


def test_a_shape_with_too_few_victims_costs_the_end_of_a_job_only_a_glance():
    def lines(size):
        hard_inputs.too_few_victims(trial := Trial(counting_lines, size))
        return trial.costs[-1]

    assert (lines(0.04) - lines(0.02)) / 100 < 60  # A try is thousands.


def test_passing_a_waiting_group_searches_for_no_packing():
    hard_inputs.passing_a_group(trial := Trial(counting_lines))
    assert max(trial.costs[-3:]) < 15_000  # A search is millions.


def test_queues_that_reclaim_together_are_admitted_in_one_cycle():
    def lines(size):
        hard_inputs.reclaiming_from_one(trial := Trial(counting_lines, size))
        return trial.costs[-1]

    assert lines(0.2) < 3 * lines(0.1)


@pytest.mark.parametrize(
    ("fields", "refusal"),
    [
        ({"command": [hard_inputs.ARGUMENT] * 53}, "no process can be given more than 6,291,456"),
        ({"command": ["echo", *["{}"] * 60], "each": [hard_inputs.ARGUMENT]}, "no process can be given more"),
        ({"command": [hard_inputs.ARGUMENT] * 9, "replicas": 32}, "the limit for all together is 33,554,432"),
        ({"bundles": [{"cpu": 1 + number} for number in range(257)]}, "257 different sizes, and the limit is 256"),
    ],
)
def test_what_no_pass_could_start_is_refused(fields, refusal):
    story = Story()
    story.send([job(**fields)])
    assert refusal in story.receipt["error"]


@pytest.mark.usefixtures("_small_budgets")
def test_the_rest_of_a_message_that_causes_too_much_work_is_refused_to_be_sent_again():
    story = Story({"q": {}})
    story.send([job(queue="q", time=60 + number) for number in range(300)])
    changes = [{"type": "quotas.applied", "queues": {"q": {"quota": {"cpu": cpus}}}} for cpus in range(1, 6)]
    [receipts] = run_pass(story.cluster, 0, [Message("", changes)], bounded_intake=True).receipts
    assert [receipt.get("unread", False) for receipt in receipts] == [False, False, True, True, True]
    assert "Send them again" in receipts[-1]["error"]


@pytest.mark.usefixtures("_small_budgets")
def test_nothing_starts_that_a_cascade_has_yet_to_end():
    story = Story(n1={"cpu": 1})
    story.send([job(client="c")] * 1000 + [job(name="other")])
    story.publish(type="client.left", client="c")
    assert story.logged("pass.paused")[0]["endings"]
    story.send([cancel("other", indexes=[1])])
    assert list(story.cluster.workloads) == [story.job("other").id]
    assert {grant.workload for grant in story.cluster.grants.values() if not grant.stopped} == {story.job("other").id}


def test_events_are_cut_into_messages_by_their_weight():
    events = [job()] * 3 + [job(replicas=limits.BUNDLES)] * 60 + [job(each=["x"] * 2_000_000), job()]
    runs = [events[run] for run in limits.into_messages(events)]
    assert [event for run in runs for event in run] == events
    assert [len(run) for run in runs if limits.weight_of(run) > limits.MESSAGE_WEIGHT] == [1]
