from contextlib import ExitStack

import pytest

from tests.support.fake_cluster import FakeCluster


@pytest.fixture
def create_cluster():
    """A function that takes the arguments of `FakeCluster`. Its clusters are closed after the test."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(FakeCluster(**options))


@pytest.fixture
def cluster(create_cluster):
    return create_cluster(node_count=2, gpus=4)
