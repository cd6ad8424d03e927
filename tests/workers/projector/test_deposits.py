"""The projector's copies of the large arguments of detached work."""

from pathlib import Path

from cohortq.workers.access.values.references import ValueFile
from cohortq.workers.access.values.transfer import Deposit, deposit
from cohortq.workers.projector import deposits
from tests.harness import eventually


def test_work_that_ends_while_its_arguments_are_fetched_is_not_refused_and_leaves_no_file(link, tmp_path, monkeypatch):
    def download_during_a_sweep(link, file, copy):
        with server._changing:
            server._sweep(Path(copy.name).parent)

    monkeypatch.setenv("COHORTQ_ARCHIVE", str(tmp_path))
    monkeypatch.setattr(deposits, "download", download_during_a_sweep)
    file = ValueFile(f"{'0' * 64}.{'0' * 16}", 0, f"client-{'0' * 16}")
    with deposits.Deposits(link) as server:
        deposit(link, [Deposit(file, "1", "a payload that has gone with its work", False)])
        [folder] = tmp_path.glob("*+values/*")
        eventually(lambda: not list(folder.iterdir()))
