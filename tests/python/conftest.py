import pytest

import dictcomm

pytest.register_assert_rewrite("checks")


@pytest.fixture(scope="session")
def comm():
    """Under a launcher, every rank runs every test on this one communicator."""
    with dictcomm.connect(timeout=60) as communicator:
        yield communicator
