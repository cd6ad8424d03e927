"""The processes of a chaos run: they are killed and paused, and brought back as a supervisor would."""

import random
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress
from functools import partial

from redis import RedisError

from cohortq.workers.access.health import leader_of
from tests.chaos.work import NODE_CPUS, NODE_GPUS, NODES
from tests.harness import server_program

NODE_TIMEOUT_S = 3
_ROLES = "scheduler", "node", "redis", "projector", "scheduler", "node"
# Short of and past the leader's lease and the node timeout. A pause past the sockets' timeout is rare, as it is long.
_PAUSES_S = {0.2: 10, 1: 10, 2.5: 6, 4.5: 5, 11: 1}
_DOWN_S = 0, 0, 0.5, 1.5
_LEADER_SHARE = 0.7  # Of the faults of schedulers, those that are aimed at the leader.


class Victim:
    def __init__(self, role, start):
        self.role, self._start = role, start
        self.process = None
        self.harmed_until = 0.0

    def mend(self):
        """Once its time is up, wake it or start it again. A worker also exits if it starts while Redis is away."""
        if time.monotonic() < self.harmed_until:
            return
        if self.process is None or self.process.poll() is not None:
            self.process = self._start()
        elif self.harmed_until:
            self.process.send_signal(signal.SIGCONT)
        self.harmed_until = 0.0


class Faults:
    """The seed sets which faults come. What they hit in the middle of is up to the machine."""

    def __init__(self, server, cli, log, seed):
        def worker(role, *flags):
            return Victim(role, partial(cli.start, "worker", role, *flags, stderr=log))

        redis = Victim("redis", partial(subprocess.Popen, [server_program(), "redis.conf"], cwd=server.folder))
        redis.process = server.process
        self.victims = [redis, *map(worker, ["scheduler", "scheduler", "projector"])]
        self.victims += [worker("node", "--name", n, "--resources", f"cpu={NODE_CPUS},gpu={NODE_GPUS}") for n in NODES]
        self.dealt = Counter()
        self._link = server.link
        self._random = random.Random(seed)

    def of(self, *roles):
        return [victim for victim in self.victims if victim.role in roles]

    def mend_for(self, seconds):
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            for victim in self.victims:
                victim.mend()
            time.sleep(0.05)

    def strike(self):
        """Roles take turns, so that even a short run hits each. Faults overlap, unless they have one victim."""
        turn = self.dealt.total()
        role, kills = _ROLES[turn % len(_ROLES)], turn < len(_ROLES) or self._random.random() < 0.45
        [pause_s] = self._random.choices(list(_PAUSES_S), list(_PAUSES_S.values()))
        down_s, victim = self._random.choice(_DOWN_S), self._random.choice(self.of(role))
        if self._random.random() < _LEADER_SHARE and role == "scheduler":
            victim = self._leader() or victim
        while victim.harmed_until or victim.process.poll() is not None:
            self.mend_for(0.05)
        victim.process.send_signal(signal.SIGKILL if kills else signal.SIGSTOP)
        if kills:
            victim.process.wait()
        victim.harmed_until = time.monotonic() + (down_s if kills else pause_s)
        self.dealt[f"{role} {'killed' if kills else 'paused'}"] += 1

    def _leader(self):
        """None if nobody leads, or if Redis can't be asked."""
        with suppress(RedisError):
            name = not self.of("redis")[0].harmed_until and leader_of(self._link)
            return next((each for each in self.of("scheduler") if f"{name}".endswith(f":{each.process.pid}")), None)
        return None

    def stop(self, *roles):
        """For good, as an operator would."""
        for victim in self.of(*roles):
            self.victims.remove(victim)
            victim.process.terminate()
            victim.process.wait(60)
