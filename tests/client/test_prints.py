"""What calls and actors print is shown where they were called."""

import asyncio
import contextvars
import io
import os
import sys
import time

from cohortq import Client
from cohortq.workers.node.runners.print_relay import SHOWN_BYTES
from tests.harness import eventually


class Talker:
    def __init__(self):
        print("made")
        self.go = asyncio.Event()

    async def say_later(self, text):
        await self.go.wait()
        print(text)

    async def say(self, text):
        print(text)
        self.go.set()


class Plain:
    def say(self, text):
        print(text)

    def ask(self, other):
        other.say("from a job").result(60)


class Screen(io.StringIO):
    """A terminal that notes, as a notebook does, in which cell each text is written."""

    cell = contextvars.ContextVar("cell", default=None)

    def __init__(self):
        super().__init__()
        self.by_cell = {}

    def isatty(self):
        return True

    def write(self, text):
        self.by_cell[self.cell.get()] = self.by_cell.get(self.cell.get(), "") + text


def test_prints_come_as_they_are_made_and_before_the_result_and_leave_a_piped_stdout_alone(client, capsys, tmp_path):
    def talk():
        print("working", end="")
        while not (tmp_path / "seen").exists():
            time.sleep(0.01)
        os.system("echo ' hush' >&2")

    call = client.submit(talk)
    eventually(lambda: capsys.readouterr() == ("", "working"))
    (tmp_path / "seen").touch()
    call.result(60)
    assert capsys.readouterr() == ("", " hush\n")
    list(client.map(print, range(200), timeout=60))
    assert sorted(map(int, capsys.readouterr().err.split())) == list(range(200))
    assert "hush" not in str(list(client.events()))

    client.submit(lambda: sys.stdout.write("x" * 20 * SHOWN_BYTES)).result(60)
    shown = capsys.readouterr().err
    assert len(shown) < 5 * SHOWN_BYTES and "prints too much" in shown


def test_each_print_goes_to_the_cell_that_made_its_call(client, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", object())
    monkeypatch.setattr(sys, "stdout", screen := Screen())

    def in_cell(cell, run, *args):
        screen.cell.set(cell)
        return run(*args)

    talker, plain = in_cell(1, client.actor, Talker), client.actor(Plain)
    calls = [in_cell(2, talker.say_later, "two"), in_cell(3, talker.say, "three")]
    calls += in_cell(4, plain.say, "four"), in_cell(5, plain.say, "five"), in_cell(6, client.submit, print, "six")
    assert [call.result(60) for call in calls] == [None] * 5
    assert screen.by_cell == {1: "made\n", 2: "two\n", 3: "three\n", 4: "four\n", 5: "five\n", 6: "six\n"}


def test_an_actors_prints_go_to_its_maker_and_its_caller_unless_they_decline(client, shared_cluster, capsys):
    plain = client.options(name="talker").actor(Plain)
    client.actor(Plain).ask(plain).result(60)
    assert capsys.readouterr().err == "from a job\n"
    with Client(shared_cluster.url, show_prints=False) as quiet:
        quiet.submit(print, "unseen").result(60)
        quiet.get_actor("talker").say("once").result(60)
    with Client(shared_cluster.url) as other:
        other.get_actor("talker").say("twice").result(60)
    plain.say("end").result(60)
    assert sorted(capsys.readouterr().err.split()) == ["end", "once", "twice", "twice"]
