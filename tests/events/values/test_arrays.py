import random

from cohortq.events.values.arrays import NUMBERED_INDEXES, task_number, task_of_number


def test_a_tasks_number_leads_back_to_its_job_and_index():
    chance = random.Random(1)
    for _ in range(1000):
        job, index = str(chance.randrange(1, 10**9)), chance.randrange(NUMBERED_INDEXES)
        assert task_of_number(task_number(job, index)) == (job, index)


def test_the_tasks_of_nearby_arrays_make_different_ports_of_their_numbers():
    numbers = [task_number(str(job), index) for job in range(500, 600) for index in range(32)]
    assert len({str(number)[-4:] for number in numbers}) == len(numbers)
