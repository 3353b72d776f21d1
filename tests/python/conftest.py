import pytest

import dictcomm

pytest.register_assert_rewrite("checks")


@pytest.fixture(scope="session")
def comm():
    """Under a launcher, every rank runs every test on this one communicator."""
    with dictcomm.connect(timeout=60) as communicator:
        yield communicator


@pytest.fixture(scope="module")
def rank():
    """In torch's default group, of 3 ranks under torchrun."""
    import torch.distributed as dist

    dist.init_process_group("gloo")
    assert dist.get_world_size() == 3
    yield dist.get_rank()
    dist.destroy_process_group()
