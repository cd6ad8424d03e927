"""Kueue's example manifests and public cluster traces. They are other people's, so they lie beside the repository."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from cohortq.events.files.documents import read_documents
from cohortq.services.simulation import VirtualCluster
from tests.harness import ROOT

PUBLIC_DATA = ROOT.parent / "shared"
KTH = PUBLIC_DATA / "traces" / "kth-sp2.swf.gz"
ENV = os.environ | {"COHORTQ": str(Path(sys.executable).with_name("cohortq"))}

pytestmark = pytest.mark.skipif(not PUBLIC_DATA.is_dir(), reason="the public manifests and traces aren't in ../shared")


@pytest.mark.parametrize("file", sorted(PUBLIC_DATA.glob("cases/kueue/manifests/*.yaml")), ids=lambda file: file.stem)
def test_every_example_manifest_applies(file):
    manifests = [document.value for document in read_documents(file)]
    [receipt] = VirtualCluster().publish({"type": "quotas.applied", "manifests": manifests})
    assert len(receipt["changes"]) >= len(manifests)


def figures_of(script, *arguments):
    printed = subprocess.check_output([sys.executable, PUBLIC_DATA / "traces" / script, *arguments], env=ENV, text=True)
    return [float(figure) for figure in re.findall(r"\d+\.\d+|(?<=forecasts: )\d+", printed)]


def test_backfill_beats_easy_on_the_kth_trace_starves_no_wide_job_and_has_its_starts_foreseen():
    slowdown, worst_wide_wait_h, forecast_error_min = figures_of("backfill.py", KTH, "--forecasts", "10")
    assert slowdown <= 50 and worst_wide_wait_h <= 110
    assert forecast_error_min <= 28


def test_backfill_does_nearly_as_well_on_the_kth_trace_with_no_time_limits():
    slowdown, worst_wide_wait_h = figures_of("backfill.py", KTH, "--no-limits")
    assert slowdown <= 66 and worst_wide_wait_h <= 175


def test_packing_strands_few_gpus_on_the_alibaba_trace():
    _, unallocated_percent = figures_of("gpu_packing.py", "1")
    assert unallocated_percent <= 4.2
