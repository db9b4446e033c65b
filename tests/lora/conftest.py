import pytest
from lora_support import alpaca, save_model, write_records


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """In several shards."""
    return save_model(tmp_path_factory.mktemp("llama"), shard="30KB")


@pytest.fixture(scope="session")
def records(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("records") / "alpaca.jsonl", alpaca(50))
