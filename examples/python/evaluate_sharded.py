"""Collects predictions that would not fit in one rank's memory: rank 0 takes one shard at a time, and writes it out.

    dictcomm run -n 8 python evaluate_sharded.py masks.npy

The images are synthetic.
"""

import sys

import numpy as np
from numpy.typing import NDArray

import dictcomm

IMAGES, SIDE = 1000, 256
SHARD_BYTES = IMAGES * SIDE * SIDE

Shard = dict[str, NDArray[np.int64] | NDArray[np.uint8]]


def predict(image: int) -> NDArray[np.uint8]:
    """Your model goes here. This one finds a square of class 1, 2 or 3."""
    mask = np.zeros((SIDE, SIDE), np.uint8)
    mask[:64, :64] = 1 + image % 3
    return mask


def main(path: str) -> None:
    # With this limit, a plain gather of more than two shards is refused.
    with dictcomm.connect(max_bytes=3 * SHARD_BYTES) as comm:
        ids = np.arange(IMAGES) + comm.rank * IMAGES
        mine: Shard = {"ids": ids, "masks": np.stack([predict(image) for image in ids.tolist()])}
        if comm.rank != 0:
            comm.gather_each(mine)
            return

        pixels = np.zeros(4, np.int64)
        with open(path, "wb") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (comm.size * IMAGES, SIDE, SIDE)}
            np.lib.format.write_array_header_1_0(file, header)

            def take(rank: int, shard: Shard) -> None:  # it is called in rank order
                shard["masks"].tofile(file)
                pixels[:] += sum(np.bincount(mask.ravel(), minlength=4) for mask in shard["masks"])
                print(f"rank {rank}: images {shard['ids'][0]} to {shard['ids'][-1]}")

            comm.gather_each(mine, take=take)
        print(f"{comm.size * SHARD_BYTES >> 20} MiB in {path}; pixels of each class: {pixels.tolist()}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
