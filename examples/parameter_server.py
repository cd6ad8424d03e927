"""An asynchronous parameter server: workers fit a line together, and none waits for another. It needs NumPy."""

import asyncio

import numpy as np

from cohortq import Client

TRUE_WEIGHTS = np.array([2.0, -3.0, 0.5])
WORKERS, STEPS = 2, 100


class ParameterServer:
    def __init__(self, size):
        self.weights, self.updates = np.zeros(size), 0
        self.changed = asyncio.Condition()

    async def push(self, gradient):
        """Apply a worker's gradient, and return the new weights."""
        async with self.changed:
            self.weights = self.weights - 0.1 * gradient
            self.updates += 1
            self.changed.notify_all()
        return self.weights

    async def weights_after(self, updates):
        """Wait for that many updates. Other calls go on meanwhile."""
        async with self.changed:
            await self.changed.wait_for(lambda: self.updates >= updates)
        return self.weights


def train(server, seed):
    random, weights = np.random.default_rng(seed), server.weights_after(0).result()
    for _ in range(STEPS):
        inputs = random.normal(size=(32, len(weights)))
        errors = inputs @ weights - inputs @ TRUE_WEIGHTS
        weights = server.push(inputs.T @ errors / len(inputs)).result()
    print(f"Worker {seed} is done.")


async def report(server):
    for updates in 10, 50, WORKERS * STEPS:
        weights = await server.weights_after(updates)
        print(f"After {updates} updates, the weights are {weights.round(2).tolist()}.")


async def main():
    with Client() as client:
        server = client.actor(ParameterServer, len(TRUE_WEIGHTS))
        await asyncio.gather(report(server), *(client.submit(train, server, seed) for seed in range(WORKERS)))


if __name__ == "__main__":
    asyncio.run(main())
