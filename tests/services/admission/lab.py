"""A simulated lab, in which each job says how long it really runs."""

from collections import Counter

from cohortq.services.simulation import Run, VirtualCluster

MINUTE, HOUR, DAY = 60, 3600, 86_400


class Lab:
    def __init__(self, queues=None, fair_sharing=False, **nodes):
        self.virtual = VirtualCluster(run_of=self._run_of)
        self.cluster, self._runs, self.starts = self.virtual.cluster, {}, []
        if queues:
            self.publish(type="quotas.applied", queues=queues, fair_sharing=fair_sharing)
        for name, resources in nodes.items():
            self.virtual.join(name, resources)

    def _run_of(self, workload, index):
        self.starts.append((self.virtual.now, workload.name))
        return self._runs[workload.name]

    def publish(self, **event):
        [receipt] = self.virtual.publish(event)
        assert "error" not in receipt, receipt
        return receipt

    def submit(self, user, name, runs, exit_code=0, **fields):
        self._runs[name] = Run(runs, exit_code)
        program = {} if fields.get("external") else {"command": ["work"]}
        return self.publish(type="workload.submitted", user=user, name=name, **program | fields)

    def wait(self, seconds):
        self.virtual.advance(self.virtual.now + seconds)
        self.virtual.rest()

    def teach(self, user, runs, **fields):
        """Give a user a history of three such runs."""
        for _ in range(3):
            self.submit(user, "lesson", runs, **fields)
            self.wait(runs)

    def job(self, name):
        return next(each for each in self.cluster.workloads.values() if each.name == name)

    def start_of(self, name):
        return next((time for time, started in self.starts if started == name), None)

    def started_since(self, time):
        return Counter(name for at, name in self.starts if at >= time)
