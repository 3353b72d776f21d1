"""The table of `./dev compare cluster`: two hosts of four ranks, on a link of 1 Gbit/s."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

RUN_LIMIT_S = 600
LINK_BYTES_PER_S = 1e9 / 8
MIB = 1 << 20
# What each call must send one way.
PAYLOADS = {"all_reduce": 16 * MIB, "all_gather": 8 * MIB, "broadcast": 16 * MIB, "losses": 0}

Samples = list[dict[str, float]]


def run(command: list[str], log: Path) -> dict[str, dict[str, Samples]]:
    with log.open("w") as errors:
        job = subprocess.run(
            [str(Path(__file__).with_name("two_hosts.sh")), "--mca", "mpi_yield_when_idle", "1", *command],
            env={**os.environ, "TWO_HOSTS_RANKS": "4", "TWO_HOSTS_RATE": "1gbit"},
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            timeout=RUN_LIMIT_S,
            check=False,
        )
        errors.write(job.stdout)
    if job.returncode != 0:
        sys.exit(f"compare: {' '.join(command)} ended with status {job.returncode}; see {log}")
    rows: dict[str, dict[str, Samples]] = json.loads(job.stdout.splitlines()[-1])
    return rows


def median(samples: Samples, *counters: str) -> float:
    """Of the largest of the counters."""
    return statistics.median(max(sample[counter] for counter in counters) for sample in samples)


def print_table(back_ends: dict[str, list[str]], folder: Path) -> None:
    """MPI's columns come from the run in which dictcomm does worst beside it."""
    runs = {
        name: run(command, folder / f"cluster-{name.split()[-1].lower()}.log") for name, command in back_ends.items()
    }
    print("| Call | Time | ÷ the link's limit | ÷ MPI | MiB one way | MPI's | Packets one way | MPI's |")
    print("|---" * 8 + "|")
    for call, payload in PAYLOADS.items():
        ratio, name = max(
            (median(rows[call]["dictcomm"], "seconds") / median(rows[call]["mpi"], "seconds"), name)
            for name, rows in runs.items()
        )
        both = [runs[name][call][peer] for peer in ["dictcomm", "mpi"]]
        seconds = median(both[0], "seconds")
        cells = [
            f"`{call}`",
            f"{seconds * 1e3:.4g} ms",
            f"{seconds * LINK_BYTES_PER_S / payload:.2f}" if payload else "",
        ]
        cells.append(f"{ratio:.3f} ({name})")
        cells += [f"{median(samples, 'tx_bytes', 'rx_bytes') / MIB:.2f}" for samples in both]
        cells += [f"{median(samples, 'tx_packets', 'rx_packets'):.2f}" for samples in both]
        print("| " + " | ".join(cells) + " |")
