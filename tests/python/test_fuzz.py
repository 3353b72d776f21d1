"""Damaged frames, with their checksums mended, give a value or one of our errors. Set ROUNDS for a longer run."""

import collections
import os
import random
import sys

import pytest
import torch
import xxhash

import dictcomm
from kinds import KINDS

pytestmark = pytest.mark.filterwarnings("ignore")  # of odd dtypes and layouts


def damaged(frame, others, choice):
    data = bytearray(frame)
    used = len(frame.rstrip(b"\0"))
    for _ in range(choice.choice([1, 1, 2, 5])):
        at, other = choice.randrange(used // 3, used), choice.choice(others)
        start = choice.randrange(len(other))
        patch = choice.choice(
            [
                bytes([choice.randrange(256)]),
                bytes([choice.randrange(17) | choice.choice([0, 0, 0x40, 0x80])]),
                bytes([(data[at] + choice.choice([-1, 1])) % 256]),
                b"\xff" * choice.randrange(1, 9),
                other[start : start + choice.randrange(1, 24)],
            ]
        )[: len(data) - at]
        data[at : at + len(patch)] = patch
    data[8:16] = xxhash.xxh3_64_intdigest(data[16:]).to_bytes(8, "little")
    return data


def test_the_decoder_survives():
    choice = random.Random(0)
    loop = ([], {})
    loop[0].append(loop)
    frames = [dictcomm.encode([value, loop, value]) for value in KINDS]
    frames += [dictcomm.encode(value) for value in KINDS]
    repr(torch.ones(1))  # an error's message may hold one, and at the first torch loads a module of its own
    outcomes, modules = collections.Counter(), set(sys.modules)
    for _ in range(int(os.getenv("ROUNDS", "200000"))):
        try:
            dictcomm.decode(damaged(choice.choice(frames), frames, choice))
            outcomes["value"] += 1
        except (dictcomm.CorruptDataError, dictcomm.InvalidArgumentError) as error:
            outcomes[error.code] += 1
    assert len(outcomes) == 3
    assert min(outcomes.values()) > outcomes.total() / 50
    assert set(sys.modules) == modules
