import pytest
from asr_support import record


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The flags that name 16 training and 4 validation clips."""
    root = tmp_path_factory.mktemp("speech")
    return dict(data=(str(record(root / "train", 16)),), val_data=(str(record(root / "val", 4, seed=1)),))
