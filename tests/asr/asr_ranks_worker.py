"""Under torchrun: several runs in one launch and one process group. Each argument is a run's flags as JSON."""

import json
import sys
from pathlib import Path
from unittest.mock import patch

sys.path.append(str(Path(__file__).resolve().parents[2]))

import torch.distributed as dist
from asr_support import train

from common.console import UserError

dist.init_process_group("gloo")
with patch.object(dist, "init_process_group"), patch.object(dist, "destroy_process_group"):
    for flags in map(json.loads, sys.argv[1:]):
        try:
            train(**flags)
        except UserError as error:
            Path(flags["out_dir"], f"error{dist.get_rank()}").write_text(str(error))
dist.destroy_process_group()
