"""The corpus that every Python has: the docstrings of its standard library (PSF licence). Parsed, never imported."""

import ast
import fnmatch
import json
import os
import sys
import sysconfig
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

from common.console import UserError, say
from common.files import cache_dir, digest, lock, replacing

SKIPPED = ("site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "tkinter", "turtle*", "distutils")
SKIPPED += ("ensurepip", "venv", "pydoc_data", "encodings", "config-*", "_sysconfigdata*", "sitecustomize*")  # type: ignore[assignment]
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def modules() -> Iterator[tuple[str, str, ast.Module]]:
    """Each module's relative path, its split (train or val) and its syntax tree, in sorted order."""
    root, names = Path(sysconfig.get_path("stdlib")), []
    for folder, subfolders, files in os.walk(root):
        for entries in (subfolders, files):
            entries[:] = [name for name in entries if not any(fnmatch.fnmatch(name, skip) for skip in SKIPPED)]
        names += [Path(folder, name).relative_to(root).as_posix() for name in files if name.endswith(".py")]
    for name in sorted(names):
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse((root / name).read_bytes())
        except (SyntaxError, ValueError, OSError):
            continue
        yield name, "val" if zlib.crc32(name.encode()) % 10 == 0 else "train", tree


def _docstrings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, DOCUMENTED) and (text := ast.get_docstring(node)):
        yield text.encode(errors="replace").decode()
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _docstrings(child)


def docstring_files() -> tuple[Path, Path]:
    """The training and the validation file: JSON lines, a module's distinct docstrings to a line."""
    folder = cache_dir("builtin", digest([sys.version, sysconfig.get_path("stdlib")])[:16])
    paths = {split: folder / f"{split}.jsonl" for split in ("train", "val")}
    with lock(folder / ".lock", wait=True):  # type: ignore[union-attr]
        if not all(path.exists() for path in paths.values()):
            say("collecting the standard library's docstrings, once")
            seen: set[str] = set()
            lines: dict[str, list[str]] = {"train": [], "val": []}
            for _, split, tree in modules():
                if fresh := [text for text in dict.fromkeys(_docstrings(tree)) if text not in seen]:
                    seen.update(fresh)
                    lines[split].append(json.dumps({"text": "\n\n".join(fresh)}) + "\n")
            if not all(lines.values()):
                raise UserError("this Python has no standard-library sources to make a corpus of; pass --data")
            for split, path in paths.items():
                with replacing(path) as file:
                    file.write("".join(lines[split]).encode())
    return paths["train"], paths["val"]
