"""follow.py LAUNCHER TRAINER DIGITS: compares the example with one process that does not use dictcomm."""

import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch  # type: ignore[import-not-found]

TRAINING_IMAGES = 1410
ROUNDING = 1e-5  # the ranks add the same f32 terms in another order


@dataclass
class Run:
    steps: list[dict[str, float]]
    predictions: list[tuple[int, int]]
    score: str


def require(condition: bool, complaint: str) -> None:
    if not condition:
        sys.exit(complaint)


def train_alone(digits: str) -> Run:
    table = torch.from_numpy(numpy.loadtxt(digits, delimiter=",", dtype=numpy.float32))
    images, labels = table[:, :64] / 16, table[:, 64].long()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 10))
    velocities = [torch.zeros_like(parameter) for parameter in net.parameters()]
    steps = []
    for epoch in range(5):
        torch.manual_seed(1000 + epoch)
        for ids in torch.randperm(TRAINING_IMAGES).split(64):
            losses = torch.nn.functional.cross_entropy(net(images[ids]), labels[ids], reduction="none")
            net.zero_grad()
            losses.mean().backward()
            # SGD with momentum, spelled out: torch.optim takes seconds to import its compiler.
            for parameter, velocity in zip(net.parameters(), velocities, strict=True):
                parameter.data.add_(velocity.mul_(0.9).add_(parameter.grad), alpha=-0.05)
            metrics = {"loss": losses, "eights": losses[labels[ids] == 8]}
            steps.append({name: values.mean().item() for name, values in metrics.items() if len(values)})
    guesses = net(images[TRAINING_IMAGES:]).argmax(1)
    right = (guesses == labels[TRAINING_IMAGES:]).sum().item()
    require(right > 0.8 * len(guesses), f"the single process has not learnt: {right} of {len(guesses)} are right")
    return Run(steps, list(enumerate(guesses.tolist(), TRAINING_IMAGES)), f"right: {right} of {len(guesses)}")


def train_on_ranks(ranks: int, launcher: str, trainer: str, digits: str) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        command = [launcher, "run", "-n", str(ranks), trainer, digits, folder]
        *lines, score = subprocess.check_output(command, text=True, timeout=150).splitlines()
        replicas = {Path(folder, f"weights.{rank}").read_bytes() for rank in range(ranks)}
        rows = [line.split(",") for line in Path(folder, "predictions.csv").read_text().splitlines()]
    require(len(replicas) == 1, f"{ranks} ranks: the replicas differ")
    require(len(replicas.pop()) > 4 * (65 * 64 + 65 * 10), f"{ranks} ranks: the files are too short for the weights")
    steps = [re.findall(r"(\w+) (\S+) \(ranks: (\d+)\)", line) for line in lines]
    lacking = {name for step in steps for name, _, holders in step if int(holders) < ranks}
    require(ranks == 1 or lacking == {"loss", "eights"}, f"{ranks} ranks: the ranks only ever lacked {lacking}")
    return Run(
        [{name: float(value) for name, value, _ in step} for step in steps],
        sorted((int(image), int(digit)) for image, digit in rows),
        score,
    )


def main(launcher: str, trainer: str, digits: str) -> None:
    alone = train_alone(digits)
    for ranks in (1, 2, 3):
        run = train_on_ranks(ranks, launcher, trainer, digits)
        require(len(run.steps) == len(alone.steps), f"{ranks} ranks took {len(run.steps)} steps")
        gaps = []
        for step, (got, expected) in enumerate(zip(run.steps, alone.steps, strict=True)):
            complaint = f"{ranks} ranks, step {step}: {got}, but one process has {expected}"
            require(got.keys() == expected.keys(), complaint)
            gaps += [abs(got[name] - expected[name]) for name in expected]
            require(all(gap <= ROUNDING for gap in gaps), complaint)
        require(run.predictions == alone.predictions, f"{ranks} ranks: the predictions differ from one process's")
        require(run.score == alone.score, f"{ranks} ranks: '{run.score}', but one process has '{alone.score}'")
        print(f"{ranks} ranks: {len(run.steps)} steps within {max(gaps):.1e}, identical replicas, {run.score}")


if __name__ == "__main__":
    main(*sys.argv[1:])
