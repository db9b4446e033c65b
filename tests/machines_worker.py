"""Under torchrun, as if each rank were a machine: trains once for each argument, a script's name and its flags."""

import importlib
import os
import shlex
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch.distributed as dist

from common.console import UserError
from common.flags import parse

os.environ.update(LOCAL_WORLD_SIZE="1", LOCAL_RANK="0", GROUP_RANK=os.environ["RANK"], GROUP_WORLD_SIZE="2")
dist.init_process_group("gloo")
leave = dist.destroy_process_group
dist.init_process_group = dist.destroy_process_group = lambda *args, **options: None
for name, *flags in map(shlex.split, sys.argv[1:]):
    script = importlib.import_module(name)
    try:
        script.main(parse(script.Config, argv=flags))
    except UserError as error:
        print(f"refused: {error}", flush=True)
leave()
