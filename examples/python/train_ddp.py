"""Trains a digit classifier with DistributedDataParallel, and uses dictcomm for its metrics and its evaluation.

    pip install torch scikit-learn
    torchrun --standalone --nproc-per-node 2 train_ddp.py

The data is the UCI optical digits set (E. Alpaydin and C. Kaynak), which scikit-learn ships.
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import dictcomm
from dictcomm.torch import all_gather, reduce_dict

TRAINING_IMAGES = 1400


def train(model: nn.Module, data: TensorDataset) -> None:
    sampler: DistributedSampler[int] = DistributedSampler(data)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(5):
        sampler.set_epoch(epoch)
        for step, (_, images, labels) in enumerate(DataLoader(data, batch_size=16, sampler=sampler)):
            each = nn.functional.cross_entropy(model(images), labels, reduction="none")
            losses = {"class": each.mean()}
            if (labels == 8).any():  # not in every rank's batch, which would hang a helper that stacks the values
                losses["eights"] = 0.1 * each[labels == 8].mean()
            optimizer.zero_grad()
            torch.stack(list(losses.values())).sum().backward()
            optimizer.step()

            means = reduce_dict(losses)
            if step == 0 and dist.get_rank() == 0:
                terms = ", ".join(f"{name} {mean:.3f}" for name, mean in means.items())
                print(f"epoch {epoch}: total {sum(means.values()):.3f} ({terms})")


@torch.no_grad()
def evaluate(model: nn.Module, data: TensorDataset) -> None:
    ids, images, labels = data[torch.tensor(list(DistributedSampler(data, shuffle=False)))]
    mine = {"id": ids, "label": labels, "guess": model(images).argmax(1)}
    # The sampler repeats images to make the shards equally long, and unique_by drops the repeats.
    rows = dictcomm.concat(all_gather(mine), unique_by="id")
    if dist.get_rank() == 0:
        print(f"{int((rows['guess'] == rows['label']).sum())} of {len(rows['id'])} test images are right")


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    columns = torch.arange(len(labels)), torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    train(nn.parallel.DistributedDataParallel(model), TensorDataset(*(column[:TRAINING_IMAGES] for column in columns)))
    evaluate(model, TensorDataset(*(column[TRAINING_IMAGES:] for column in columns)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
