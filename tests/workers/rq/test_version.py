import pytest
import rq.version

from cohortq.events.errors import Refused
from cohortq.workers.rq.version import require_supported_rq

NEEDED = "needs RQ 3.1 or a later 3.x"


def install_old_rq(folder):
    (folder / "rq").mkdir()
    (folder / "rq" / "__init__.py").touch()
    (folder / "rq" / "version.py").write_text("VERSION = '2.6.1'")


@pytest.mark.parametrize("version", ["1.16.2", "2.10.0", "3.0.9", "4.0", "4.0.0rc1"])
def test_other_versions_are_refused(monkeypatch, version):
    monkeypatch.setattr(rq.version, "VERSION", version)
    with pytest.raises(Refused, match=f"{NEEDED}, but .* has RQ {version}"):
        require_supported_rq()


@pytest.mark.parametrize("version", ["3.1", "3.1.0", "3.10.2.dev1"])
def test_supported_versions_pass(monkeypatch, version):
    monkeypatch.setattr(rq.version, "VERSION", version)
    require_supported_rq()


@pytest.mark.parametrize(
    ("part", "changed", "named"),
    [
        ("rq.Worker._finalize_success", None, "Worker._finalize_success"),
        ("rq.Worker.prepare_execution", lambda self, job, queue: None, "Worker.prepare_execution"),
        ("rq.job.Job.__init__", lambda self: None, "Job._success_callback_name"),
        ("rq.executions.ExecutionRegistry.key_template", "rq:runs:{0}", "the keys of executions"),
        ("rq.executions.Execution.__init__", lambda self: None, "takes 1 positional argument"),
    ],
)
def test_a_newer_rq_that_has_changed_its_private_parts_is_refused(monkeypatch, part, changed, named):
    monkeypatch.setattr(part, changed)
    with pytest.raises(Refused, match=f"has changed what cohortq relies on: .*{named}.* install 'rq==3.1"):
        require_supported_rq()


def test_an_old_rq_on_a_node_or_at_the_bridge_is_named(cluster, shop, start_bridge, tmp_path_factory):
    packages = tmp_path_factory.mktemp("packages")
    start_bridge(cluster, env={"PYTHONPATH": str(packages)})
    install_old_rq(packages)  # The bridge has imported its RQ already, and a node has yet to.

    job = shop.enqueue("add", 1, 2)

    assert shop.ended(job) == "failed"
    assert NEEDED in job.latest_result().exc_string
    assert NEEDED in cluster.cli.refusal("worker", "rq", env={"PYTHONPATH": str(packages)})
