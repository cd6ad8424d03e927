"""The processes of a chaos run: they are killed, paused and cut off, and brought back as a supervisor would."""

import random
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import cycle

from redis import RedisError

from cohortq.workers.access.health import leader_of
from tests.chaos.work import NODE_CPUS, NODE_GPUS, NODES
from tests.harness import server_program
from tests.workers.node.relay import Relay

_ROLES = "scheduler", "node", "redis", "node", "projector", "scheduler", "node"
_NODE_FAULTS = "killed", "stalled", "restarted", "paused", "dropped"
# Short of and past the leader's lease and the node timeout. A pause past the sockets' timeout is rare, as it is long.
_PAUSES_S = {0.2: 10, 1: 10, 2.5: 6, 4.5: 5, 11: 1}
_STALLS_S = 5.5, 5.5, 8  # Long enough for a node to be unreachable, and for its young jobs to be lost.
_DOWN_S = 0, 0, 0.5, 1.5
_LEADER_SHARE = 0.7  # Of the faults of schedulers, those that are aimed at the leader.


class Victim:
    def __init__(self, role, start, relay=None):
        self.role, self._start, self.relay = role, start, relay
        self.process = None
        self.harmed_until = 0.0

    def mend(self):
        """Once its time is up, wake it or start it again. A worker also exits if it starts while Redis is away."""
        if time.monotonic() < self.harmed_until:
            return
        if self.relay:
            self.relay.unstalled.set()
        if self.process is None or self.process.poll() is not None:
            self.process = self._start()
        elif self.harmed_until:
            self.process.send_signal(signal.SIGCONT)
        self.harmed_until = 0.0


class Faults:
    """The seed sets which faults come. What they hit in the middle of is up to the machine."""

    def __init__(self, server, cli, log, seed):
        def worker(role):
            return Victim(role, partial(cli.start, "worker", role, stderr=log))

        def node(name):
            relay = Relay(server.socket, name=name).__enter__()  # Its threads end with this process.
            flags = "--name", name, "--resources", f"cpu={NODE_CPUS},gpu={NODE_GPUS}"
            start = partial(cli.start, "worker", "node", *flags, stderr=log, env={"COHORTQ_URL": relay.url})
            return Victim("node", start, relay)

        redis = Victim("redis", partial(subprocess.Popen, [server_program(), "redis.conf"], cwd=server.folder))
        redis.process = server.process
        self.victims = [redis, *map(worker, ["scheduler", "scheduler", "projector"])]
        self.victims += map(node, NODES)
        self.dealt = Counter()
        self._node_faults = cycle(_NODE_FAULTS)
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
        """Roles take turns, and so do nodes' faults, so that even a short run has each.

        Faults overlap, unless they have one victim.
        """
        turn = self.dealt.total()
        role, kills = _ROLES[turn % len(_ROLES)], turn < len(_ROLES) or self._random.random() < 0.45
        [pause_s] = self._random.choices(list(_PAUSES_S), list(_PAUSES_S.values()))
        down_s, victim = self._random.choice(_DOWN_S), self._random.choice(self.of(role))
        if self._random.random() < _LEADER_SHARE and role == "scheduler":
            victim = self._leader() or victim
        while victim.harmed_until or victim.process.poll() is not None:
            self.mend_for(0.05)
        fault = next(self._node_faults) if role == "node" else "killed" if kills else "paused"
        match fault:
            case "killed":
                victim.process.kill()
                victim.process.wait()
            case "restarted":  # As for an upgrade. It is started again once it has exited.
                victim.process.send_signal(signal.SIGUSR1)
            case "paused":
                victim.process.send_signal(signal.SIGSTOP)
            case "stalled":
                victim.relay.unstalled.clear()
                pause_s = self._random.choice(_STALLS_S)
            case "dropped":
                victim.relay.silence()
        is_quick = fault in ("killed", "restarted") and (role != "node" or kills)
        victim.harmed_until = time.monotonic() + (down_s if is_quick else pause_s)
        self.dealt[f"{role} {fault}"] += 1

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
