"""Runs the benchmark under each MPI back end, and reports every ratio against the peer at its best."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import cluster
from matplotlib.figure import Figure

RUN_LIMIT_S = 1200
PEERS = ["mpi", "mpi+cereal", "f32", "gloo", "floor"]
OWN = ["--mca", "pml", "ob1", "--mca", "coll", "^ucc"]
UCX = ["--mca", "pml", "ucx", "--mca", "pml_ucx_tls", "any", "--mca", "pml_ucx_devices", "any"]
UCC = [*UCX, "--mca", "coll_ucc_enable", "1", "--mca", "coll_ucc_priority", "100"]

Repetitions = list[dict[str, float]]
Run = dict[str, Repetitions]


@dataclass
class Setting:
    """One table: the same flags under each back end."""

    flags: list[str]
    back_ends: dict[str, list[str]]


def settings(bench: Path, mpich: Path) -> dict[str, Setting]:
    two_hosts = str(Path(__file__).with_name("two_hosts.sh"))
    local = ["mpirun", "-n", "2", "--mca", "btl", "self,vader"]
    crowd = ["mpirun", "-n", str(4 * (os.cpu_count() or 1)), "--oversubscribe", "--bind-to", "none"]
    tcp = ["--mca", "btl", "self,vader,tcp", *OWN]
    one_host = {
        "Open MPI": [*local, *OWN, str(bench)],
        "Open MPI, UCX": [*local, *UCX, str(bench)],
        "Open MPI, UCC": [*local, *UCC, str(bench)],
        "MPICH": [str(mpich / "bin/mpiexec"), "-n", "2", "-bind-to", "core", f"{bench}_mpich"],
    }
    return {
        "workloads": Setting([], one_host),
        "gloo": Setting(
            ["--gloo", "--benchmark_repetitions=3", "--benchmark_filter=losses/it|eval|features/i|grads/.*/1/"],
            {"Open MPI": [*local, "--bind-to", "none", *OWN, str(bench)]},
        ),
        "tcp": Setting(
            ["--benchmark_filter=losses/it|grads/64MiB/1/"],
            {
                "Open MPI": [two_hosts, "--mca", "btl", "self,tcp", *OWN, str(bench)],
                "Open MPI, UCX": [two_hosts, *UCX, str(bench)],
            },
        ),
        "cluster": Setting(
            [str(bench.with_name("dictcomm_cluster_bench"))],
            {
                "Open MPI": tcp,
                "Open MPI, HAN": [*tcp, "--mca", "coll_han_priority", "100"],
                "Open MPI, tuned": [*tcp, "--mca", "coll_han_priority", "0"],
                "Open MPI, UCX": UCX,
                "Open MPI, UCC": UCC,
            },
        ),
        "crowded": Setting(
            ["--benchmark_filter=losses/it"], {"Open MPI": [*crowd, "--mca", "btl", "self,vader", *OWN, str(bench)]}
        ),
        "sweep": Setting(
            ["--sweep", "--benchmark_repetitions=3"], {name: one_host[name] for name in ["Open MPI", "MPICH"]}
        ),
    }


def run(command: list[str], stem: Path) -> Run:
    """Leaves the program's output and its JSON beside `stem`."""
    results, log = stem.with_suffix(".json"), stem.with_suffix(".log")
    with log.open("w") as output:
        status = subprocess.run(
            [*command, f"--benchmark_out={results}"],
            env={"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo", **os.environ},
            stdout=output,
            stderr=subprocess.STDOUT,
            timeout=RUN_LIMIT_S,
            check=False,
        ).returncode
    if status != 0:
        sys.exit(f"compare: {' '.join(command)} ended with status {status}; see {log}")
    workloads: Run = defaultdict(list)
    for row in json.loads(results.read_text())["benchmarks"]:
        if row["run_type"] == "iteration" and "dictcomm_p50_us" in row:
            workloads[row["run_name"].split("/iterations")[0]].append(row)
    return workloads


def median(repetitions: Repetitions, counter: str) -> float:
    return statistics.median(each[counter] for each in repetitions)


def ratio(repetitions: Repetitions, peer: str) -> float:
    return statistics.median(each["dictcomm_p50_us"] / each[f"{peer}_p50_us"] for each in repetitions)


def duration(microseconds: float) -> str:
    return f"{microseconds:.3g} µs" if microseconds < 999.5 else f"{microseconds / 1000:.4g} ms"


def print_table(runs: dict[str, Run]) -> None:
    """A peer's column is dictcomm's time over the peer's, in the run where that is highest."""
    first = next(iter(runs.values()))
    peers = [peer for peer in PEERS if any(f"{peer}_p50_us" in rows[0] for rows in first.values())]
    print("| Workload | p50 | p99 | " + " | ".join(peers) + " |\n" + "|---" * (3 + len(peers)) + "|")
    for workload, rows in first.items():
        ours = [each for results in runs.values() for each in results[workload]]
        cells = [f"`{workload}`", duration(median(ours, "dictcomm_p50_us")), duration(median(ours, "dictcomm_p99_us"))]
        for peer in peers:
            if f"{peer}_p50_us" not in rows[0]:
                cells.append("")
            elif peer.startswith("mpi"):
                highest, name = max((ratio(results[workload], peer), name) for name, results in runs.items())
                cells.append(f"{highest:.3g} ({name})")
            else:
                cells.append(f"{ratio(ours, peer):.3g}")
        print("| " + " | ".join(cells) + " |")


def bytes_in(size: str) -> int:
    units = {"MiB": 1 << 20, "KiB": 1 << 10, "B": 1}
    return next(int(size.removesuffix(unit)) * factor for unit, factor in units.items() if size.endswith(unit))


def plot(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    first = next(iter(runs.values()))
    lines = [("dictcomm", first, "dictcomm"), *((name, results, "mpi") for name, results in runs.items())]
    for column, (prefix, title) in enumerate([("reduce/", "all_reduce_in_place"), ("gather/", "all_gather")]):
        axes = figure.add_subplot(1, 2, column + 1, title=f"{title}, one f32 tensor, 2 ranks")
        names = [name for name in first if name.startswith(prefix)]
        for label, results, peer in [*lines, ("floor", first, "floor")]:
            timed = [name for name in names if f"{peer}_p50_us" in results[name][0]]
            sizes = [bytes_in(name.removeprefix(prefix)) for name in timed]
            times = [median(results[name], f"{peer}_p50_us") for name in timed]
            axes.loglog(sizes, times, "k:" if peer == "floor" else ".-", label=label)
        axes.set(xlabel="bytes on each rank", ylabel="p50, µs")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="the build folder; results go to its compare/")
    parser.add_argument("--mpich", type=Path, required=True, help="MPICH's prefix")
    parser.add_argument("tables", nargs="*", help="some of: workloads gloo tcp cluster crowded sweep; all by default")
    arguments = parser.parse_args()
    known = settings(arguments.build / "bin/dictcomm_bench", arguments.mpich)
    if unknown := set(arguments.tables) - set(known):
        parser.error(f"there is no table {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    folder = arguments.build / "compare"
    folder.mkdir(exist_ok=True)
    for table in arguments.tables or known:
        print(f"\n## {table}\n", flush=True)
        if table in ["tcp", "cluster"] and os.geteuid() != 0:
            print("Skipped: only root can make the namespaces.")
            continue
        commands = {name: command + known[table].flags for name, command in known[table].back_ends.items()}
        if table == "cluster":
            cluster.print_table(commands, folder)
            continue
        runs = {
            name: run(command, folder / f"{table}-{name.split()[-1].lower()}") for name, command in commands.items()
        }
        print_table(runs)
        if table == "sweep":
            plot(runs, folder / "sizes.png")


if __name__ == "__main__":
    main()
