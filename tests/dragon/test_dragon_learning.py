"""Every letter and every optimizer learns: 60 steps of the smoke preset clearly beat the letter frequencies."""

from typing import get_args, get_type_hints

import pytest
from dragon_support import train, two_layers

import train_dragon as dragon
from support import ROOT, curve

SHAKESPEARE = ROOT.parent / "shared/data/text/tinyshakespeare/input.txt"
OPTIMIZERS = set(get_args(get_type_hints(dragon.Config)["optim"])) - {"adamw", "muon_moonlight"}
RUNS = [f"--layers_config {two_layers(letter)}" for letter in dragon.LETTERS]
RUNS += [f"--layers_config ww --optim {optim}" for optim in sorted(OPTIMIZERS)]
RUNS += [f"--layers_config ww {flags}" for flags in ("--second_order_optim snoo", "--use_uscaling --moe")]


@pytest.mark.parametrize("flags", RUNS)
def test_it_learns(flags, tmp_path):
    # Letter frequencies alone give 4.8 bits a byte on Tiny Shakespeare, and 4.7 on the built-in corpus.
    data = f"--data {SHAKESPEARE}" if SHAKESPEARE.exists() else ""
    run = train(f"--preset smoke --steps 60 {data} --val_every 0 --out_dir {tmp_path} {flags}")
    print("bits per byte:", flags, curve(run, "val_bpb"))
    assert curve(run, "val_bpb")[-1] < (4.2 if data else 4.4)  # the built-in text is harder, and varies with Python
