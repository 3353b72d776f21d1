"""Saves and restores a sharded model with torch.distributed.checkpoint, and no rank unpickles what another sends.

    torchrun --standalone --nproc-per-node 2 checkpoint.py FOLDER

DICTCOMM_PATCH_TORCH=strict does the same for a script that you cannot change. The checkpoint's files are torch's own,
and its .metadata is still a pickle.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dictcomm.torch


class Trainer:
    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16))
        fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)

    def step(self) -> float:
        self.optimizer.zero_grad()
        loss = nn.functional.mse_loss(self.model(torch.eye(16)), torch.eye(16))
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def save(self, folder: str) -> None:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        save({"model": model, "optimizer": optimizer}, checkpoint_id=folder)

    def load(self, folder: str) -> None:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        load({"model": model, "optimizer": optimizer}, checkpoint_id=folder)
        set_state_dict(self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer)


def main(folder: str) -> None:
    dist.init_process_group("gloo")
    dictcomm.torch.patch(allow_pickle=False)

    first, restored = Trainer(seed=0), Trainer(seed=1)
    for _ in range(5):
        first.step()
    first.save(folder)
    restored.load(folder)
    losses = [[trainer.step() for _ in range(3)] for trainer in (first, restored)]
    if dist.get_rank() == 0:
        print(f"going on: {losses[0]}\nrestored: {losses[1]}\ndictcomm carried {dictcomm.torch.patched_calls()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
