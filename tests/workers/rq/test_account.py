"""What a bridge passes on to its jobs."""

from cohortq.events.transport.connection import connect
from cohortq.workers.rq.account import environment_for_jobs


def test_jobs_get_no_variable_with_the_admins_password_on_a_shared_cluster(monkeypatch):
    link = connect("redis://:s%2Fcret@head")
    secret = {"REDIS_URL": link.url, "SOCKET": "unix:///r?password=s%2Fcret", "REDISCLI_AUTH": "s/cret"}
    for name, value in (secret | {"NOTES": "/docs/cret"}).items():
        monkeypatch.setenv(name, value)

    assert environment_for_jobs(link).keys() - environment_for_jobs(link.of("shop")).keys() == secret.keys()
