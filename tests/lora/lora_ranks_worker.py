"""Under torchrun: runs train_lora.py once for each argument, a line of flags.

One launch serves many runs because starting the processes takes far longer than a tiny run.
"""

import runpy
import shlex
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

import torch.distributed as dist  # noqa: E402

from common import metrics  # noqa: E402

dist.init_process_group("gloo")
leave = dist.destroy_process_group
dist.init_process_group = dist.destroy_process_group = metrics.draw_losses = lambda *args, **options: None
for line in sys.argv[1:]:
    sys.argv = [str(ROOT / "train_lora.py"), *shlex.split(line)]
    runpy.run_path(sys.argv[0], run_name="__main__")
leave()
