"""Sum many NumPy arrays as a tree: each call adds the results of two others.

The whole tree is submitted at once. The cluster starts each call when its two inputs are there.
"""

import numpy as np

from cohortq import Client

BLOCKS, SIDE = 32, 200


def make_block(number: int) -> np.ndarray:
    return np.full((SIDE, SIDE), number, dtype=np.float64)


if __name__ == "__main__":
    with Client() as client:
        level = [client.submit(make_block, number) for number in range(BLOCKS)]
        while len(level) > 1:
            level = [client.submit(np.add, left, right) for left, right in zip(level[::2], level[1::2], strict=True)]
        print(f"The mean of the sum is {client.submit(np.mean, level[0]).result():g}.")
