"""From a sweep's command line to those of its runs. The script is read, but never imported."""

import ast
import sys
from contextlib import suppress
from pathlib import Path

from common.console import UserError
from common.files import ROOT
from common.flags import WORDS
from tools._grid import flag_name


def split_words(words: list[str], own: set[str]) -> tuple[list[str], list[str]]:
    """The sweep's own words, and the script's."""
    ours = ["--script"] if words and not words[0].startswith("-") else []
    theirs: list[str] = []
    side = ours
    for i, word in enumerate(words):
        if word == "--":
            return ours, theirs + words[i + 1 :]
        if word.startswith("--") or word == "-h":
            side = ours if word == "-h" or flag_name(word.partition("=")[0]) in own else theirs
        side.append(word)
    return ours, theirs


def by_flag(words: list[str], aliases: dict[str, str]) -> dict[str, list[str]]:
    """A command line, whatever its order and spelling."""
    found: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            values = found.setdefault(aliases.get(flag_name(name), flag_name(name)), [])
            values += [value] * bool(equals)
        else:
            values.append(word)
    return found


def find_script(name: str) -> Path:
    if not name:
        raise UserError("name the script first, as in: sweep.py train_dragon.py --grid learning_rate=1e-3,2e-3")
    for path in (Path(name).expanduser(), ROOT / name, ROOT / f"{name}.py"):
        if path.is_file():
            return path
    raise UserError(f"there is no script {name}; name a file such as train_dragon.py")


def aliases_of(script: Path) -> dict[str, str]:
    """Its `Config.ALIASES`, where that is written out as a plain dict."""
    with suppress(SyntaxError, ValueError):  # the runs will tell what is wrong with the script
        for node in ast.walk(ast.parse(script.read_bytes())):
            if isinstance(node, ast.AnnAssign) and node.value and ast.unparse(node.target) == "ALIASES":
                return ast.literal_eval(node.value)
    return {}


def is_coord_check(shared: dict[str, list[str]]) -> bool:
    return WORDS.get("".join(shared.get("coord_check", ["false"])).lower() or "true", False)


def launcher(ranks: int, script: Path) -> list[str]:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    return [sys.executable, *torchrun * (ranks > 1), str(script)]


def places(run: Path, shared: dict[str, list[str]]) -> list[str]:
    """Flags that give a run its own folders. Runs with one mirror would resume each other."""
    words = [f"--out_dir={run}"]
    if is_coord_check(shared):
        words += [f"--coord_check_sweep_dir={run / 'coord_check'}", "--no_coord_check_verdict"]
    if shared.get("remote"):
        words.append(f"--remote={shared['remote'][-1].rstrip('/')}/{run.name}")
    return words
