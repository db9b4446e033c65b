"""Set before JAX starts: eight virtual devices, and a CPU compiler that answers quickly."""

import json
import os

import pytest

from support import prose

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"


@pytest.fixture(scope="session")
def documents_file(tmp_path_factory):
    """JSON lines with short documents, so that every sequence packs several."""
    path = tmp_path_factory.mktemp("documents") / "documents.jsonl"
    path.write_text("".join(json.dumps({"text": prose(10 + i % 50, seed=i)}) + "\n" for i in range(300)))
    return path
