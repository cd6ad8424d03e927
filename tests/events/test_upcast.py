import pytest

from cohortq.events.codec import Position, decode, encode
from cohortq.events.errors import DamagedLog


def read_back(event):
    lines, _ = encode([{"seq": 1, **event}], Position())
    [read] = decode(lines, Position())
    return {name: value for name, value in read.items() if name not in ("seq", "crc")}


def test_a_field_of_format_1_is_read_under_its_present_name():
    requeued = {"type": "cohort.requeued", "cohort": "lab", "queues": []}
    assert read_back(requeued | {"pardons": True}) == requeued | {"clears_shields": True}
    assert read_back(requeued | {"clears_shields": True}) == requeued | {"clears_shields": True}
    assert read_back(requeued) == requeued


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(DamagedLog, match=r"format 99.*Upgrade"):
        read_back({"type": "term.started", "format": 99})
