import pytest

from cohortq.services.admission.backfill import Reservations
from cohortq.services.admission.hypothetical import Hypothesis
from cohortq.services.replay.invariants import violations
from tests.services.stories import Story


@pytest.fixture
def story():
    story = Story({"lab": {"quota": {"cpu": 4}}}, n1={"cpu": 4})
    story.submit("running", queue="lab", resources={"cpu": 3}, time=60)
    story.submit("waiting", queue="lab", resources={"cpu": 2})
    return story


def test_the_books_are_put_back_whatever_ends_the_block(story):
    grant = story.grant("running")
    with pytest.raises(ZeroDivisionError), Hypothesis(story.cluster) as suppose:
        suppose.remove([grant])
        suppose.charge(grant.queue, grant.charge)
        suppose.take(grant.placements[0].node, {"cpu": 4000}, [])
        assert story.free() == {"n1": 0}
        raise ZeroDivisionError
    assert list(violations(story.cluster)) == []


def test_nothing_can_be_supposed_outside_the_block(story):
    grant = story.grant("running")
    with Hypothesis(story.cluster) as ended:
        pass
    for hypothesis in (ended, Hypothesis(story.cluster)):
        with pytest.raises(AttributeError):
            hypothesis.remove([grant])
    assert list(violations(story.cluster)) == []


def test_a_reservation_is_worked_out_again_for_each_state_of_the_books(story):
    reservations, shape = Reservations(story.cluster, story.now), story.job("waiting").shape
    assert not reservations.of(shape).fits_now
    with Hypothesis(story.cluster) as suppose:
        suppose.remove([story.grant("running")])
        assert reservations.of(shape).fits_now
    assert not reservations.of(shape).fits_now
    assert reservations.of(shape).start.time == 60
    assert reservations.of(shape) is reservations.of(shape)
