"""The two ends of a tunnel, with a line between them that drops frames."""

import random

import pytest

from cohortq.workers.guard.tunnel import RECORD_BYTES, WINDOW_BYTES, Carries, Tunnel


@pytest.mark.parametrize("seed", range(20))
def test_each_record_arrives_once_and_in_order_however_many_frames_are_lost(seed):
    dice, ends = random.Random(seed), (Tunnel(), Tunnel())
    on_the_way, arrived = ([], []), ([], [])
    sent = [b"%d" % number for number in range(100)]
    for turn in range(100_000):
        for end in ends if turn < len(sent) else ():
            end.send(Carries.SIGNAL, sent[turn])
        side = dice.randrange(2)
        if dice.random() < 0.5:
            on_the_way[1 - side].append(ends[side].next_frame(0))
        elif on_the_way[side] and (frame := on_the_way[side].pop(0)) and dice.random() > 0.2:
            arrived[side].extend(record.body for record in [ends[side].take_frame(frame)] if record)
        if min(map(len, arrived)) >= len(sent):
            break
    assert arrived == (sent, sent)


def test_a_signal_passes_input_that_nobody_reads_and_more_input_waits_for_room():
    caller, guard = Tunnel(), Tunnel()
    for _ in range(WINDOW_BYTES // RECORD_BYTES):
        caller.send(Carries.STDIN, bytes(RECORD_BYTES))
        guard.take_frame(caller.next_frame(0))
    caller.send(Carries.SIGNAL, b"INT")
    assert guard.take_frame(caller.next_frame(0)).body == b"INT"
    caller.take_frame(guard.next_frame(0))
    assert not caller._has_room()
    guard.receive()
    caller.take_frame(guard.next_frame(0))
    assert caller._has_room()
