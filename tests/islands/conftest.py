import pytest
from island_support import Fleet, start_fork_server


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, text_file):
    """Two islands that nothing disturbed."""
    start_fork_server()
    return Fleet(tmp_path_factory.mktemp("unbroken"), text_file).run(keep_last=9)


@pytest.fixture
def fleet(tmp_path, text_file):
    start_fork_server()
    yield (made := Fleet(tmp_path, text_file))
    made.kill()
