import subprocess
import sys
import textwrap

from tests.workers.rq.conftest import HERE

SITE = {
    "settings.py": """
        import os
        INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth", "django_rq"]
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}}
        RQ_QUEUES = {"default": {"URL": os.environ["SITE_REDIS"]}}
        RQ = {"JOB_CLASS": "shop.Order", "DEFAULT_RESULT_TTL": 5000}
        RQ_EXCEPTION_HANDLERS = ["shop.handle"]
    """,
    "tasks.py": """
        import django_rq, shop
        from django.contrib.auth.models import User

        @django_rq.job
        def sign_up(name):
            User.objects.create(username=name)
            return User.objects.count(), shop.job_class()
    """,
    "visit.py": """
        import django
        django.setup()
        from django.core.management import call_command
        from tasks import sign_up
        call_command("migrate", verbosity=0)
        print(*(sign_up.delay(name).id for name in ["ada", "bob", "ada"]))
    """,
}


def test_a_django_rq_site_runs_with_its_settings_and_models(make_cluster, make_server, shop):
    cluster = make_cluster(resources="cpu=1")
    for name, text in SITE.items():
        (cluster.cli.folder / name).write_text(textwrap.dedent(text))
    site = {"DJANGO_SETTINGS_MODULE": "settings", "SITE_REDIS": cluster.url, "PYTHONPATH": str(HERE)}
    ids = subprocess.check_output([sys.executable, "visit.py"], cwd=cluster.cli.folder, env=site, text=True).split()

    elsewhere = cluster.cli.refusal("worker", "rq", "default", env=site | {"SITE_REDIS": make_server().url})
    assert "RQ_QUEUES['default'] is on another Redis" in elsewhere
    cluster.cli("worker", "rq", "--burst", "default", env=site)

    ada, bob, again = map(shop.queue.fetch_job, ids)
    assert [ada.return_value(), bob.return_value()] == [(1, "Order"), (2, "Order")]
    assert shop.redis.ttl(ada.key) > 500
    assert again.get_status() == "failed"
    assert shop.marks("handled") == [f"{again.id} IntegrityError"]
