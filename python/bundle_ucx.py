"""Gives an installed package a private copy of NVIDIA's UCX: bundle_ucx.py NM PACKAGE_FOLDER USER_OF_UCX...

The loader serves a library's name, and often a symbol, from whichever file had it first. So the copy shares no name
with any other UCX, and an MPI in the same process gets its own, in either order of loading.
"""

import importlib.metadata
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

LIBRARIES = ("libucm", "libucs", "libuct", "libucp")
MODULES = ("libuct_cma", "libuct_cuda")
MODULE_ENTRY = "ucs_module_global_init"  # UCX asks each module for it by name
SETTINGS = """\
# Only one library in a process can hook mmap() and cudaFree(). An MPI needs that to keep its RDMA registrations true.
UCX_MEM_EVENTS=n
UCX_MEMTYPE_CACHE=n

"""


def installed(distribution: str, ending: str) -> Path:
    for file in importlib.metadata.files(distribution) or []:
        if file.as_posix().endswith(ending):
            return Path(str(file.locate()))
    sys.exit(f"dictcomm: the package {distribution} has no file {ending}")


def private_name(library: str) -> str:
    # UCX takes what follows the first dot for its modules' ending, and dictcomm knows UCX's files by their start.
    return f"{library}-dictcomm.so.0"


def copy_ucx(folder: Path) -> tuple[list[Path], list[Path]]:
    """The libraries and the modules, laid out as UCX expects."""
    (folder / "lib/ucx").mkdir(parents=True)
    (folder / "etc/ucx").mkdir(parents=True)
    (folder / "etc/ucx/ucx.conf").write_text(SETTINGS + installed("libucx-cu12", "/ucx.conf").read_text())
    shutil.copy(installed("libucx-cu12", "/LICENSE"), folder)
    libraries = {name: folder / "lib" / private_name(name) for name in LIBRARIES}
    modules = {name: folder / "lib/ucx" / f"{name}.so.0" for name in MODULES}
    for name, copy in (libraries | modules).items():
        shutil.copy(installed("libucx-cu12", f"/{name}.so.0"), copy)
    return list(libraries.values()), list(modules.values())


def main(nm: str, package: str, *users: str) -> None:
    def patch(file: Path, *arguments: str) -> None:
        subprocess.run([installed("patchelf", "bin/patchelf"), *arguments, file], check=True)

    libraries, modules = copy_ucx(Path(package, "ucx"))
    for file in libraries + modules:
        patch(file, "--set-soname", file.name if file in libraries else private_name(file.name.split(".")[0]))
        patch(file, "--set-rpath", "$ORIGIN" if file in libraries else "$ORIGIN/..")
    listing = subprocess.check_output([nm, "--dynamic", "--defined-only", "--portability", *libraries, *modules])
    symbols = {words[0] for line in listing.decode().splitlines() if len(words := line.split()) >= 3}
    with tempfile.NamedTemporaryFile("w") as renames:
        renames.writelines(f"{symbol} dictcomm_{symbol}\n" for symbol in sorted(symbols - {MODULE_ENTRY}))
        renames.flush()
        for file in (*libraries, *modules, *(Path(package, user) for user in users)):
            patch(
                file, *(word for name in LIBRARIES for word in ("--replace-needed", f"{name}.so.0", private_name(name)))
            )
            patch(file, "--rename-dynamic-symbols", renames.name)


if __name__ == "__main__":
    main(*sys.argv[1:])
