"""A trainer streams its weights to an inference process, which tells it at the end how they scored.

    dictcomm run -n 3 python stream_weights.py

The last rank serves, and the others train together. The data is synthetic.
"""

import dataclasses

import torch
from torch import nn

import dictcomm

STEPS, STEPS_PER_UPDATE = 200, 50


@dataclasses.dataclass
class Update:
    step: int
    weights: dict[str, torch.Tensor]


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))


def loss_on_a_batch(model: nn.Module) -> torch.Tensor:
    inputs = torch.randn(256, 8)
    return nn.functional.mse_loss(model(inputs), inputs[:, :2].prod(1, keepdim=True))


def train(world: dictcomm.Communicator, trainers: dictcomm.Communicator) -> None:
    model, server = make_model(), world.size - 1
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    torch.manual_seed(1 + trainers.rank)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        loss_on_a_batch(model).backward()
        trainers.all_reduce_in_place([each.grad for each in model.parameters()], op="mean")
        optimizer.step()
        if step % STEPS_PER_UPDATE == 0 and trainers.rank == 0:
            world.send(Update(step, model.state_dict()), server)  # it returns once the weights may change again
    if trainers.rank == 0:
        world.send(None, server)
        for step, loss in world.recv(server).items():
            print(f"the weights of step {step} were served with a loss of {loss:.3f}")


@torch.no_grad()
def serve(world: dictcomm.Communicator) -> None:
    model, losses = make_model(), {}
    while (update := world.recv(0)) is not None:
        model.load_state_dict(update.weights, assign=True)  # the received tensors become the model's, with no copy
        losses[update.step] = loss_on_a_batch(model).item()
    world.send(losses, 0)


def main() -> None:
    with dictcomm.connect() as world:
        if world.size < 2:
            raise SystemExit(__doc__)
        is_server = world.rank == world.size - 1
        with world.split(int(is_server)) as peers:
            serve(world) if is_server else train(world, peers)


if __name__ == "__main__":
    main()
