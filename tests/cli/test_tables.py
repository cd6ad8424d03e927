import sys

import pytest

from cohortq.cli.render.tables import table


@pytest.fixture
def terminal(monkeypatch):
    def open_with(columns):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setenv("NO_COLOR", "1")

    return open_with


def test_in_a_pipe_a_table_is_whole_and_plain():
    assert table(["ID", "STATE", "DETAIL"], [[1, "failed", "x" * 500], [22, "running", None]]).splitlines() == [
        "ID  STATE    DETAIL",
        "1   failed   " + "x" * 500,
        "22  running  -",
    ]


def test_in_a_terminal_the_widest_columns_are_cut_to_fit(terminal):
    terminal(columns=26)
    assert table(["ID", "NAME", "DETAIL"], [[1, "訓練" * 9, "x" * 50]]).splitlines() == [
        "ID  NAME        DETAIL",
        "1   訓練訓練…   xxxxxxxxx…",
    ]


def test_states_are_coloured_unless_no_color_is_set(terminal, monkeypatch):
    terminal(columns=80)
    assert "\x1b" not in table(["STATE"], [["failed"]])
    monkeypatch.delenv("NO_COLOR")
    assert "\x1b[31mfailed" in table(["STATE"], [["failed"]])


def test_a_users_text_cannot_move_the_cursor_or_add_a_row():
    assert table(["NAME"], [["a\x1b[2J\r\nb"]]).splitlines() == ["NAME", r"a\x1b[2J\r\nb"]


def test_a_table_that_could_not_fit_however_it_were_cut_is_left_whole(terminal):
    terminal(columns=12)
    assert table(["NAME", "DETAIL"], [["n" * 20, "x" * 20]]).splitlines()[1] == "n" * 20 + "  " + "x" * 20
