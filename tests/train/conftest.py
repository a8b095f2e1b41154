import pytest
from support import Workspace, write_pictures


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    from caches import make_cache

    return make_cache(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def work(tmp_path, data):
    workspace = Workspace(tmp_path, data)
    yield workspace
    workspace.kill_stragglers()


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, data):
    """The tiny run on one rank and one thread, which every other way of running it must equal."""
    return Workspace(tmp_path_factory.mktemp("unbroken"), data).train(ranks=1, threads=1)
