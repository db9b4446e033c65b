"""A dataclass as a command line, and the flags that all scripts share.

A script's `Config` extends `RunFlags`. Each field is a flag, the string under it is its help, and a comment of the
form `# -- Title` starts a group in `--help`. A config knows which flags were typed, on a command line or in Python,
so presets and derived defaults (`fill`) never overrule the user.
"""

import argparse
import ast
import difflib
import inspect
import itertools
import math
import re
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from decimal import Decimal, InvalidOperation
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Literal, NoReturn, TypeVar, get_args, get_origin, get_type_hints

from common.console import UserError, is_speaker, leave, warn
from common.files import remember_code
from common.remote import Store

WORDS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(kw_only=True)
class Flags:
    ALIASES: ClassVar[Mapping[str, str]] = {}  # other name -> field
    untyped: dict[str, Any] = field(default=None, repr=False, compare=False)  # type: ignore[arg-type]
    chosen: frozenset[str] = field(default=frozenset(), repr=False, compare=False)

    def __new__(cls, **given: Any) -> Any:
        self = super().__new__(cls)
        self.__dict__["_given"] = set(given)
        return self

    def __post_init__(self) -> None:
        given = self.__dict__.pop("_given")
        if self.untyped is None:  # `dataclasses.replace` passes it on
            self.untyped = {name: value for name, value in self.values().items() if name not in given}

    def values(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.compare}

    def typed(self, name: str) -> bool:
        """Did the user choose this flag's value?"""
        value = getattr(self, name)
        return name not in self.untyped or value != self.untyped[name]

    def fill(self, **defaults: Any) -> None:
        """Set those of the flags that were not typed."""
        defaults = {name: value for name, value in defaults.items() if not self.typed(name) and name not in self.chosen}
        self.untyped = self.untyped | defaults
        self.__dict__.update(defaults)

    def choose(self, **values: Any) -> None:
        """`fill`, with values that a later `fill` leaves alone: what the data or a loaded model dictates."""
        self.chosen = self.chosen.difference(values)
        self.fill(**values)
        self.chosen = self.chosen.union(values)

    def idle(self, names: str, why: str) -> None:
        """Warn about each of these space-separated flags that was typed, as it cannot act."""
        for name in filter(self.typed, names.split()):
            warn(f"{self.spell(name)} has no effect {why}")

    def require(self, names: str, holds: Callable[[Any], bool], rule: str) -> None:
        """Refuse any of these space-separated flags that has a value and breaks the rule."""
        for name in names.split():
            if (value := getattr(self, name)) is not None and not holds(value):
                raise UserError(f"{self.spell(name)} must be {rule}, not {value}")

    def spell(self, name: str) -> str:
        aliases = [f"--{alias}" for alias, target in self.ALIASES.items() if target == name]
        return f"--{name}" + (f" ({', '.join(aliases)})" if aliases else "")


@dataclass(kw_only=True)
class RunFlags(Flags):
    # -- Run
    out_dir: str | None = None
    """The run folder; the same command again resumes it. Default: a new dated folder under runs/."""
    steps: int = 1000
    """Optimizer steps: the length of the run, and so of the schedule."""
    stop_at: int | None = None
    """Save and leave after this step, with the schedule unchanged."""
    seed: int = 42
    """Seeds the weights and the order of the data."""
    dry_run: bool = False
    """Resolve the flags, check the data and print parameters, steps and memory; write no run."""
    # -- Logs and checkpoints
    log_every: int = 10
    """Steps between log lines; 0 logs the last step only."""
    val_every: int = 500
    """Steps between validations, from step 0; 0 validates the last step only."""
    save_every: int = 500
    """Steps between checkpoints; 0 saves the last step only."""
    keep_last: int = 3
    """Keep this many of the newest checkpoints."""
    keep_every: int = 0
    """Also keep each saved checkpoint whose step is a multiple of this."""
    remote: str | None = None
    """Mirror the run folder to this URL (s3://BUCKET/NAME, any fsspec store, or a path) in the background. With the
    same command, a new machine resumes from it."""
    remote_wait: float = 300.0
    """Seconds that the start and the end of a run wait for a --remote that is out of reach. Training never waits."""
    wandb: bool = False
    """Mirror the metrics to Weights & Biases."""
    wandb_project: str = "trainsheet"
    """The Weights & Biases project."""
    wandb_entity: str | None = None
    """The Weights & Biases team or user. Default: that of the login."""
    wandb_name: str | None = None
    """The run's name in Weights & Biases. Default: the run folder's."""
    tensorboard: bool = False
    """Mirror the metrics to tensorboard/ in the run folder."""
    # -- Hardware
    device: str = "auto"
    """auto, cpu, or an accelerator: cuda, cuda:N, mps (tpu under JAX)."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the matmuls; weights stay fp32. auto: bf16 with bf16 units, scaled fp16 on older GPUs, else fp32."""
    compile: bool | None = None
    """Compile the model. auto: where the run is long enough to repay it and a compiler is installed."""
    deterministic: bool = False
    """On a GPU, use only kernels that give the same bits on every run. They are slower. A CPU always does."""
    peak_tflops: float | None = None
    """One device's peak matmul rate, which MFU is a share of. Default: the data sheet's, for common accelerators."""

    def check_run_flags(self) -> None:
        self.require("steps stop_at log_every val_every save_every keep_every", lambda n: n >= 0, "0 or more")
        self.require("keep_last", lambda n: n >= 1, "1 or more")
        self.require("peak_tflops", lambda x: x > 0, "above 0")
        self.require("seed", lambda n: 0 <= n < 2**63, "from 0 to 2^63 - 1")
        if not self.save_every:
            self.idle("keep_every", "with --save_every 0")
        self.require("remote_wait", lambda x: x >= 0, "0 or more")
        if self.remote is None:
            self.idle("remote_wait", "without --remote")
        else:
            Store(self.remote)  # checks the URL and that its driver is installed, and connects to nothing
        if not self.wandb:
            self.idle("wandb_project wandb_entity wandb_name", "without --wandb")
        if self.stop_at is not None and self.stop_at > self.steps:
            self.idle("stop_at", f"past the last step, {self.steps}")


F = TypeVar("F", bound=Flags)


def whole_number(text: str) -> int:
    """1000000, 1_000_000 or 1e6."""
    try:
        number = Decimal(text)
        if number.adjusted() < 20 and number == int(number):
            return int(number)
    except (InvalidOperation, ValueError, OverflowError):
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")


def finite_number(text: str) -> float:
    try:
        if math.isfinite(float(text)):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a finite number")


def truth(text: str) -> bool:
    if text.lower() not in WORDS:
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return WORDS[text.lower()]


def _how_to_parse(hint: Any) -> dict[str, Any]:
    """argparse's options for a field's type: bool, int, float, str, Literal, a list of one, or one of them | None."""
    if type(None) in get_args(hint):
        options = _how_to_parse(next(arg for arg in get_args(hint) if arg is not type(None)))
        convert = options["type"]
        if "choices" in options:
            options["choices"] += (None,)
        return options | {"type": lambda text: None if text in ("auto", "None") else convert(text)}
    if get_origin(hint) is Literal:
        choices = get_args(hint)
        return _how_to_parse(type(choices[0])) | {"choices": choices, "metavar": "|".join(map(str, choices))}
    if get_origin(hint) in (list, tuple):
        return _how_to_parse(get_args(hint)[0]) | {"nargs": "+", "action": "extend"}
    if hint is bool:
        return {"type": truth, "nargs": "?", "const": True, "metavar": "true|false"}
    convert, metavar = {int: (whole_number, "N"), float: (finite_number, "X"), str: (str, "TEXT")}[hint]
    return {"type": convert, "metavar": metavar}


def _documentation(cls: type) -> dict[str, tuple[str, str]]:
    """Each field's group and help, from the source of its class. A field that is declared again may keep both."""
    found: dict[str, tuple[str, str]] = {}
    for base in reversed(cls.__mro__[:-1]):
        lines = inspect.getsourcelines(base)[0]
        body = ast.parse(inspect.cleandoc("\n" + "".join(lines))).body[0].body  # type: ignore[attr-defined]
        for node, after in itertools.pairwise([*body, None]):
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                titles = re.findall(r"^\s*# -- (.+)$", "".join(lines[: node.lineno]), re.MULTILINE)
                title, text = found.get(node.target.id, (titles[-1] if titles else "Flags", ""))
                if isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant):
                    text = " ".join(str(after.value.value).split())
                found[node.target.id] = title, text
    return found


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message.removeprefix("argument ") + "; see --help")


def _build_parser(cls: type[Flags], description: str | None, with_help: bool) -> tuple[_Parser, set[str]]:
    parser = _Parser(
        usage="%(prog)s [--flag value ...]",
        description=(description or "").replace("%(prog)", "%%(prog)"),
        epilog="In a flag's name, - and _ are the same. A boolean takes --x, --no_x or --x true|false.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    hints, groups, booleans = get_type_hints(cls), {}, set()
    docs = _documentation(cls) if with_help else {}
    for f in fields(cls):
        if not f.compare:
            continue
        title, text = docs.get(f.name, ("Flags", ""))
        if f.default not in (None, MISSING, "", ()):
            text += f" [{str(f.default).lower() if isinstance(f.default, bool) else f.default}]"
        names = [f.name, *(alias for alias, target in cls.ALIASES.items() if target == f.name)]
        options = _how_to_parse(hints[f.name])
        if options.get("nargs") == "?":
            booleans.update(names)
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        groups[title].add_argument(*(f"--{name}" for name in names), help=text.replace("%", "%%"), **options)
    return parser, booleans


def _register_script(cls: type) -> None:
    """cProfile runs a script outside the module `__main__`, where --help and pickle look for the script's classes."""
    if cls.__module__ != "__main__" or getattr(sys.modules["__main__"], cls.__name__, None) is cls:
        return
    callers = (frame.f_globals for frame, _ in traceback.walk_stack(inspect.currentframe()))
    if not (names := next((names for names in callers if names.get(cls.__name__) is cls), {})):
        return

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(name)
        return names[name]

    sys.modules["__main__"] = ModuleType("__main__")
    vars(sys.modules["__main__"]).update(names, __getattr__=find)  # `find` is for what the script defines later


def parse(cls: type[F], description: str | None = None, argv: Sequence[str] | None = None) -> F:
    """The command line as a `cls`. Bad flags end the process with one line and status 2."""
    _register_script(cls)
    if cls.__module__ == "__main__" and (script := getattr(sys.modules["__main__"], "__file__", None)):
        remember_code(Path(script).resolve())
    words = list(sys.argv[1:] if argv is None else argv)
    if (with_help := bool({"-h", "--help"} & set(words))) and not is_speaker():
        sys.exit(0)
    parser, booleans = _build_parser(cls, description, with_help)
    known = {*(f.name for f in fields(cls) if f.compare), *cls.ALIASES, "help"}
    switches: dict[str, bool] = {}
    try:
        for i, word in enumerate(words):
            if not word.startswith("--"):
                continue
            name, equals, value = word[2:].partition("=")
            name = name.replace("-", "_")
            following = words[i + 1] if i + 1 < len(words) else "--"
            is_switch = name in booleans or name.removeprefix("no_") in booleans
            if not equals and (following.lower() in WORDS if is_switch else re.match(r"-[\d.]", following)):
                equals, value = "=", words.pop(i + 1)  # argparse would take -1e-3 for a flag
            setting = WORDS.get(value.lower() if equals else "true")
            if is_switch and name not in known and setting is not None:
                name, equals, value, setting = name[3:], "=", str(not setting), not setting
            if name not in known:
                near = difflib.get_close_matches(name, known, n=1)
                raise UserError(f"unknown flag --{name}; " + (f"did you mean --{near[0]}?" if near else "see --help"))
            if name in booleans and setting is not None:
                target = cls.ALIASES.get(name, name)
                if switches.setdefault(target, setting) != setting:
                    raise UserError(f"--{target} is switched both on and off; keep one")
            words[i] = f"--{name}{equals}{value}"
        given = vars(parser.parse_args(words))
    except UserError as error:
        leave(error)
    hints = get_type_hints(cls)
    given |= {name: tuple(value) for name, value in given.items() if get_origin(hints[name]) is tuple}
    return cls(**given)
