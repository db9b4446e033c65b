"""Under torchrun: runs train_lora.py once for each argument, a line of flags.

Each rank stands for a machine, with a working folder of its own: a relative --out_dir is on no shared disk.
One launch serves many runs because starting the processes takes far longer than a tiny run.
"""

import os
import runpy
import shlex
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

import torch.distributed as dist  # noqa: E402

os.environ["LOCAL_WORLD_SIZE"] = "1"
os.mkdir(home := f"machine{os.environ['RANK']}")
os.chdir(home)
dist.init_process_group("gloo")
leave = dist.destroy_process_group
dist.init_process_group = dist.destroy_process_group = lambda *args, **options: None
for line in sys.argv[1:]:
    sys.argv = [str(ROOT / "train_lora.py"), *shlex.split(line)]
    runpy.run_path(sys.argv[0], run_name="__main__")
leave()
