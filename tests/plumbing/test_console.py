"""Lines come out whatever progress bars and other processes are doing."""

import subprocess
import sys

from tqdm import tqdm

from common.console import say
from support import ROOT

KILLED_IN_MID_LINE = """
import os, signal, sys, tqdm
from common.console import say

class Deadly:
    def write(self, text):
        os.kill(os.getpid(), signal.SIGKILL)

bar = tqdm.tqdm(total=2)
say("before")
if not os.fork():
    sys.stdout = Deadly()
    say("never")
assert os.WTERMSIG(os.wait()[1]) == signal.SIGKILL
say("after")
bar.close()
"""


def test_a_forked_process_that_is_killed_in_mid_line_does_not_hang_its_parent():
    done = subprocess.run([sys.executable, "-c", KILLED_IN_MID_LINE], capture_output=True, cwd=ROOT, timeout=60)
    assert (done.returncode, done.stdout) == (0, b"before\nafter\n")


def test_a_bar_is_cleared_for_a_line_and_drawn_again(capsys):
    with tqdm(total=2, file=sys.stdout, bar_format="BAR"):
        say("a line")
        assert capsys.readouterr().out.split("\r") == ["", "BAR", "   ", "a line\n", "BAR"]


def test_a_line_is_printed_once_though_a_bar_appears_meanwhile(capsys, monkeypatch):
    with tqdm(total=2, file=sys.stdout) as bar:
        others = []
        monkeypatch.setattr(bar, "clear", lambda nolock: others.append(tqdm(total=2, file=sys.stdout)))
        say("a line")
        others.pop().close()
    assert capsys.readouterr().out.count("a line\n") == 1
