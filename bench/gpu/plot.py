"""Draws the rows that dictcomm_gpu_bench has written with --json."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

LABELS = {
    "direct": "dictcomm, direct",
    "staged": "dictcomm, staged",
    "bare": "NCCL, bare",
    "packed": "NCCL, packed",
    "padded": "NCCL, padded",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the benchmark's JSON")
    parser.add_argument("picture", type=Path, help="the PNG to write")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    workloads = list(dict.fromkeys(row["workload"] for row in results["rows"]))

    figure = Figure(figsize=(13, 5), layout="constrained")
    caveat = "; they share a GPU, so this is no comparison of speed" if results["shares_gpu"] else ""
    figure.suptitle(f"{results['ranks']} ranks on {results['gpu']}{caveat}", parse_math=False)
    times = figure.add_subplot(1, 3, (1, 2), title="One call", ylabel="time, µs", yscale="log")
    rates = figure.add_subplot(1, 3, 3, title="All-reduce of one tensor", xlabel="bytes", ylabel="busbw, GB/s")
    width = 1 / (len(LABELS) + 1)
    for column, (peer, label) in enumerate(LABELS.items()):
        rows = [row for row in results["rows"] if row["peer"] == peer]
        if not rows:
            continue
        places = [workloads.index(row["workload"]) + (column - 2) * width for row in rows]
        times.bar(places, [row["time_us"] for row in rows], width, color=f"C{column}", label=label)
        single = [row for row in rows if row["workload"].endswith("/1")]
        rates.loglog([row["size"] for row in single], [row["busbw"] for row in single], ".-", color=f"C{column}")
    times.set_xticks(range(len(workloads)), workloads, rotation=30, horizontalalignment="right")
    times.legend()
    rates.grid(alpha=0.3)
    figure.savefig(arguments.picture, dpi=90)


if __name__ == "__main__":
    main()
