"""A program that installs conda-forge's valkey-server in the folder that it is given."""

import asyncio
import sys

import rattler


async def install(prefix: str) -> None:
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], ["valkey-server"], virtual_packages=machine)
    await rattler.install(packages, prefix, show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(install(sys.argv[1]))
    except Exception as error:
        sys.exit(str(error))
