"""The reference scenarios and manifests, which are kept beside the repository."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from cohortq.events.documents import read_documents
from cohortq.services.simulation import VirtualCluster
from tests.harness import ROOT

CASES = ROOT.parent / "shared" / "cases"

pytestmark = pytest.mark.skipif(not CASES.is_dir(), reason="../shared/cases is absent")


@pytest.mark.parametrize("file", sorted(CASES.glob("*/*.jsonl")), ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_every_scenario_agrees(file):
    env = os.environ | {"COHORTQ": str(Path(sys.executable).with_name("cohortq"))}
    done = subprocess.run([sys.executable, CASES / "check.py", file], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]


@pytest.mark.parametrize("file", sorted(CASES.glob("kueue/manifests/*.yaml")), ids=lambda file: file.stem)
def test_every_example_manifest_applies(file):
    manifests = [document.value for document in read_documents(file)]
    [receipt] = VirtualCluster().publish({"type": "quotas.applied", "manifests": manifests})
    assert len(receipt["changes"]) >= len(manifests)
