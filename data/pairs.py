"""The instruction data that every Python has: a standard-library function's signature, and its docstring's summary."""

import ast
import json
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from common.console import UserError, say
from common.files import cache_dir, digest, lock, replacing
from data import builtin


def summaries(scope: ast.Module | ast.ClassDef, prefix: str) -> Iterator[tuple[str, str]]:
    """(signature, summary) of the public functions, and of the methods of public classes."""
    for node in scope.body:
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            yield from summaries(node, f"{prefix}.{node.name}")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and not node.name.startswith("_"):
            summary = " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())
            if 20 <= len(summary) <= 300:
                yield f"{prefix}.{node.name}({ast.unparse(node.args)})", summary.encode(errors="replace").decode()


def files() -> list[Path]:
    """The training and the validation file, as alpaca records. No module and no answer is in both."""
    folder = cache_dir("pairs", digest([sys.version, sysconfig.get_path("stdlib")])[:16])
    paths = [folder / "train.jsonl", folder / "val.jsonl"]
    with lock(folder / ".lock", wait=True):  # type: ignore[union-attr]
        if not paths[-1].exists():
            say("collecting the standard library's signatures and summaries, once")
            by_answer: dict[str, tuple[str, str]] = {}
            for name, split, tree in builtin.modules():
                module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
                for signature, summary in summaries(tree, module):
                    by_answer.setdefault(summary, (split, json.dumps({"instruction": signature, "output": summary})))
            if not by_answer:
                raise UserError("this Python has no standard-library sources to make examples of; pass --data")
            for path in paths:
                with replacing(path) as file:
                    file.writelines(f"{line}\n".encode() for split, line in by_answer.values() if split == path.stem)
    return paths
