"""The reference scenarios and manifests, which are kept beside the repository."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from cohortq.events.files.documents import read_documents
from cohortq.services.simulation import VirtualCluster
from tests.harness import ROOT

CASES = ROOT.parent / "shared" / "cases"
ENV = os.environ | {"COHORTQ": str(Path(sys.executable).with_name("cohortq"))}

pytestmark = pytest.mark.skipif(not CASES.is_dir(), reason="../shared/cases is absent")


@pytest.mark.parametrize("file", sorted(CASES.glob("*/*.jsonl")), ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_every_scenario_agrees(file):
    done = subprocess.run([sys.executable, CASES / "check.py", file], env=ENV, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]


@pytest.mark.parametrize("file", sorted(CASES.glob("kueue/manifests/*.yaml")), ids=lambda file: file.stem)
def test_every_example_manifest_applies(file):
    manifests = [document.value for document in read_documents(file)]
    [receipt] = VirtualCluster().publish({"type": "quotas.applied", "manifests": manifests})
    assert len(receipt["changes"]) >= len(manifests)


def figures_of(script, *arguments):
    printed = subprocess.check_output(
        [sys.executable, CASES.parent / "traces" / script, *arguments], env=ENV, text=True
    )
    return [float(figure) for figure in re.findall(r"\d+\.\d+", printed)]


def test_backfill_beats_easy_on_the_kth_trace_and_starves_no_wide_job():
    slowdown, worst_wide_wait_h = figures_of("backfill.py")
    assert slowdown <= 71
    assert worst_wide_wait_h <= 72.8 * 1.05


def test_packing_strands_few_gpus_on_the_alibaba_trace():
    _, unallocated_percent = figures_of("gpu_packing.py", "1")
    assert unallocated_percent <= 4.2
