"""Unpacks the header-only libraries of a pip build from conda-forge into a prefix: fetch_headers.py PREFIX SPEC...

PyPI has no packages of them by their makers.
"""

import asyncio
import sys

import rattler


async def fetch(prefix: str, specs: list[str]) -> None:
    names = {spec.split()[0] for spec in specs}
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    # Without what they depend on, as conda's C++ runtime must not reach the linker.
    wanted = [record for record in records if record.name.normalized in names]
    await rattler.install(wanted, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(fetch(sys.argv[1], sys.argv[2:]))
