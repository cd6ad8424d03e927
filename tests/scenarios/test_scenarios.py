"""Every scenario in these folders, played on the real core and checked against what it expects."""

from pathlib import Path

import pytest

from cohortq.events.files.documents import read_documents
from cohortq.services.simulation.play import play
from cohortq.services.simulation.scenarios import scenarios_in

FILES = sorted(Path(__file__).parent.glob("*/*.jsonl"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_every_scenario_goes_as_it_expects(file):
    scenarios = [scenario for document in read_documents(file) for _, scenario in scenarios_in(document)]
    differences = [
        f"{scenario.name}, step {played.number + 1}: {difference}"
        for scenario in scenarios
        for played in play(scenario)
        for difference in played.differences
    ]
    assert scenarios and differences == []
