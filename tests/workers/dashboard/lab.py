"""Six hours in the life of a lab, and a dashboard to look at it with."""

import random
import subprocess
from urllib.parse import urlsplit

from cohortq.services.simulation import Run
from tests.projections.stage import Stage

WORK = {
    "vision": ("ana", ["resnet", "vit-base", "segment", "detect"], {"cpu": 8, "gpu": 2}),
    "speech": ("bo", ["whisper-ft", "tts", "diarize"], {"cpu": 4, "gpu": 1}),
    "analytics": ("chen", ["etl", "report", "embed"], {"cpu": 12, "memory": "24Gi"}),
}


def busy_lab():
    dice = random.Random(5)
    stage = Stage(run_of=lambda workload, index: Run(dice.uniform(1500, 5400), int(dice.random() < 0.08)))
    for name in ("gpu-1", "gpu-2", "gpu-3"):
        stage.join(name, {"cpu": 32, "gpu": 4, "memory": "256Gi"}, labels={"gpu.model": "A100"})
    stage.join("cpu-1", {"cpu": 48, "memory": "128Gi"})
    quotas = {"vision": {"cpu": 32, "gpu": 6}, "speech": {"cpu": 32, "gpu": 6}, "analytics": {"cpu": 48}}
    queues = {name: {"cohort": "lab", "quota": quota, "reclaim": True} for name, quota in quotas.items()}
    stage.tell("quotas.applied", queues=queues)
    for number in range(72):
        vision, speech = (1, 5) if 24 < number < 44 else (5, 2)
        [queue] = dice.choices(list(WORK), [vision, speech, 3])
        user, names, resources = WORK[queue]
        name = dice.choice(names)
        command = ["python", f"{name}.py", "--seed", str(number)]
        stage.submit(f"{name}-{number}", queue=queue, user=user, resources=resources, command=command)
        stage.wait(dice.uniform(60, 540))
    stage.submit("big-model", queue="vision", user="ana", resources={"cpu": 16, "gpu": 4}, replicas=3)
    stage.tell("node.cordoned", node="cpu-1", reason="new fans", **{"from": "in 30d", "for": "2h"})
    return stage


class Dashboard:
    def __init__(self, cli, *arguments, **options):
        self.process = cli.start("dashboard", *arguments, "--port", 0, stdout=subprocess.PIPE, **options)
        self.address = self.process.stdout.readline().strip()
        parts = urlsplit(self.address)
        self.port, self.token = parts.port, parts.query.removeprefix("token=")
