"""RQ's list and its tickets, with the test in the place of the bridge's loop and of the slots."""

from itertools import count

import pytest
from rq import Queue

from cohortq.workers.rq import backlog as backlogs
from cohortq.workers.rq.backlog import Backlog, NewJobs
from cohortq.workers.rq.tickets import Ticket, Tickets


class Desk:
    def __init__(self, link, queue):
        self.queue, self.tickets, self.of, self._numbers = queue, Tickets(link), {}, count()
        self.backlog = Backlog(queue, self.tickets)

    def enqueue(self, *ids, at_front=False):
        self.queue.enqueue_many([Queue.prepare_data("os.getpid", job_id=each, at_front=at_front) for each in ids])

    def ticket_for(self, job, lead=0):
        enqueued_at = self.queue.connection.hget(f"rq:job:{job}", "enqueued_at") or b""
        return Ticket(f"ticket-{next(self._numbers)}", self.queue.name, job, enqueued_at.decode(), lead, {}, None)

    def issue(self):
        """Gives all new jobs their tickets, and returns the batches that it found."""
        batches = []
        while new := self.backlog.next_batch():
            issued = self.tickets.issue(self.queue, [self.ticket_for(job, new.lead) for job in new.ids])
            self.of |= {ticket.job: ticket for ticket in issued}
            batches.append(new)
        return batches

    def claim(self, job, grant=10):
        return self.tickets.claim(self.of[job].id, grant).verdict


@pytest.fixture
def desk(link, shop, monkeypatch):
    monkeypatch.setattr(backlogs, "COMPARED_PER_S", float("inf"))
    return Desk(link, shop.queue)


def test_a_job_is_in_the_list_exactly_while_it_waits(desk):
    desk.enqueue("a", "b", "c")
    assert desk.issue() == [NewJobs(["a", "b", "c"])]
    assert desk.queue.job_ids == ["a", "b", "c"]

    assert desk.claim("b") == "claimed"
    assert desk.queue.job_ids == ["a", "c"]

    for _ in "each bridge", "does so":
        desk.tickets.put_back([desk.of["b"]], seq=11)
    assert desk.queue.job_ids == ["b", "a", "c"]
    assert desk.issue() == []
    assert [desk.claim("b", grant=10), desk.claim("b", grant=12)] == ["superseded", "claimed"]

    desk.tickets.put_back([desk.of["b"]], seq=11)  # By a bridge that lags.
    assert desk.queue.job_ids == ["a", "c"]


def test_a_job_that_someone_else_took_out_is_neither_run_nor_failed(desk):
    desk.enqueue("popped", "removed", "refused", "kept")
    desk.issue()
    desk.queue.pop_job_id()  # As `rq worker` does.
    desk.queue.remove("removed")
    desk.queue.remove("refused")

    assert desk.claim("popped") == "withdrawn"
    assert desk.tickets.take_out(desk.of["refused"]) is None
    assert desk.backlog.compare() == ([desk.of["kept"].id], [desk.of["removed"].id])


def test_a_bridge_that_lags_issues_no_second_ticket(desk):
    desk.enqueue("started", "waiting")
    desk.issue()
    desk.claim("started")

    assert desk.tickets.issue(desk.queue, [desk.ticket_for("started"), desk.ticket_for("waiting")]) == []


def test_each_job_put_in_front_leads_those_before_it(desk):
    desk.enqueue("a")
    desk.issue()
    desk.enqueue("b")
    desk.enqueue("front", at_front=True)
    assert desk.issue() == [NewJobs(["front"], lead=1), NewJobs(["b"])]

    desk.enqueue("very-front", at_front=True)
    assert desk.issue() == [NewJobs(["very-front"], lead=2)]


def test_a_job_behind_one_that_was_put_back_is_found_by_comparing(desk):
    desk.enqueue("preempted", "waiting")
    desk.issue()
    desk.claim("preempted")
    desk.enqueue("front", at_front=True)
    desk.tickets.put_back([desk.of["preempted"]], seq=11)

    desk.backlog.compare()

    assert desk.issue() == [NewJobs(["front"], lead=1)]


def test_a_job_that_is_in_the_list_twice_runs_twice(desk):
    desk.enqueue("twice")
    desk.issue()
    outdated = desk.of["twice"]
    desk.enqueue("twice")

    for left in 1, 0:
        desk.issue()
        assert (desk.claim("twice"), len(desk.queue)) == ("claimed", left)
    assert desk.tickets.statuses([outdated]) == ["withdrawn"]


def test_a_lost_attempt_that_records_its_outcome_late_leaves_nothing_to_run_again(desk, link):
    desk.enqueue("late")
    desk.issue()
    desk.claim("late")
    desk.tickets.put_back([desk.of["late"]], seq=11)
    desk.tickets.release(desk.of["late"].id, link.redis, finished=True)

    assert desk.claim("late", grant=12) == "finished"
    desk.tickets.drop([desk.of["late"]])
    assert desk.queue.job_ids == []


def test_jobs_that_the_first_release_took_out_of_the_list_go_back_in_order(desk, link):
    desk.enqueue("a", "b")
    desk.issue()
    link.redis.delete(desk.queue.key, link.keys.own("rq", "waiting:default"))
    desk.enqueue("new")

    desk.tickets.put_back(desk.tickets.of_queues(["default"]), seq=5)

    assert desk.queue.job_ids == ["a", "b", "new"]
    assert desk.issue() == [NewJobs(["new"])]


def test_a_new_job_costs_as_many_commands_however_many_wait(desk, link):
    def commands_for(job):
        link.redis.config_resetstat()
        desk.enqueue(job)
        assert desk.issue() == [NewJobs([job])]
        assert desk.claim(job) == "claimed"
        return {name: each["calls"] for name, each in link.redis.info("commandstats").items()}

    commands_for("first")  # This loads the scripts.
    costs = []
    for waiting in range(40), range(40, 640):
        desk.enqueue(*map(str, waiting))
        assert [job for new in desk.issue() for job in new.ids] == list(map(str, waiting))
        costs.append(commands_for(f"after-{waiting.stop}"))

    assert costs[0] == costs[1]
