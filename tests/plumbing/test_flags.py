import subprocess
import sys
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import pytest

from common import flags
from common.console import redact, say
from support import ROOT


@dataclass(kw_only=True)
class Config(flags.RunFlags):
    ALIASES: ClassVar = {"ckpt_dir": "out_dir", "log_wandb": "wandb"}
    # -- Model
    n_embd: int = 8
    """Width, 100% of it."""
    kind: Literal["a", "b"] = "a"
    rate: float = 0.1
    files: tuple[str, ...] = ()
    gated: bool = True


def parse(line):
    return flags.parse(Config, argv=line.split())


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("--n-embd 3", "n_embd", 3),
        ("--n_embd=2e9", "n_embd", 2_000_000_000),
        ("--rate -1e-3", "rate", -1e-3),
        ("--ckpt-dir my-run", "out_dir", "my-run"),
        ("--out-dir=a-b=c", "out_dir", "a-b=c"),
        ("--files a b --files c", "files", ("a", "b", "c")),
        ("--gated", "gated", True),
        ("--no_gated", "gated", False),
        ("--no-gated --steps 3", "gated", False),
        ("--gated False", "gated", False),
        ("--log-wandb true", "wandb", True),
        ("--no-compile", "compile", False),
        ("--no-compile true", "compile", False),
        ("--compile auto", "compile", None),
    ],
)
def test_spellings(line, name, value):
    config = parse(line)
    assert getattr(config, name) == value and config.typed(name) and not config.typed("kind")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--n_emb 3", "did you mean --n_embd"),
        ("--n_embd 2.5", "not a whole number"),
        ("--n_embd 1e999999", "not a whole number"),
        ("--rate nan", "not a finite number"),
        ("--kind c", "invalid choice"),
        ("--gated maybe", "neither true nor false"),
        ("--compile --no-compile", "both on and off"),
        ("--n_embd", "expected one argument"),
        ("stray", "stray"),
    ],
)
def test_bad_flags_get_one_line(line, cause, capsys):
    with pytest.raises(SystemExit) as stop:
        parse(line)
    (message,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and cause in message


def test_help_is_grouped_and_documented(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    text = capsys.readouterr().out
    assert text.index("Hardware:") < text.index("Model:") < text.index("Width, 100% of it. [8]")
    assert "--ckpt_dir" in text


def test_defaults_never_overrule_the_user_however_a_flag_was_set():
    assigned = Config()
    assigned.n_embd = 9
    for config, expected in [(Config(n_embd=8), 8), (replace(Config(), n_embd=9), 9), (assigned, 9), (Config(), 16)]:
        config = replace(config)
        config.fill(n_embd=16)
        assert config.n_embd == expected and config.typed("n_embd") == (expected != 16)


def test_a_choice_outlasts_later_defaults():
    config = Config()
    config.choose(n_embd=5)
    config.fill(n_embd=6, rate=1.0)
    assert (config.n_embd, config.rate, config.typed("n_embd")) == (5, 1.0, False)


def test_only_typed_idle_flags_are_named(capsys):
    Config(rate=0.1).idle("rate n_embd", "here")
    assert capsys.readouterr().err == "warning: --rate has no effect here\n"


@pytest.mark.parametrize(
    "text",
    ["https://me:SECRET@host/a.txt", "read https://host/a.txt?sig=SECRET&b=2: gone", "hf_SECRET" + "x" * 30],
)
def test_secrets_are_hidden(text):
    assert "SECRET" not in redact(text)


def test_text_cannot_steer_the_terminal(capsys):
    say("a\x1b[2Jb\nc")
    assert capsys.readouterr().out == "a\\x1b[2Jb\nc\n"


def profiled(tmp_path, script, *arguments):
    words = [sys.executable, "-m", "cProfile", "-o", tmp_path / "profile", ROOT / script, *arguments]
    done = subprocess.run(words, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(("script", "flag"), [("train_lora.py", "--steps"), ("tools/sample.py", "--prompt")])
def test_help_works_under_cprofile(tmp_path, script, flag):
    assert flag in profiled(tmp_path, script, "--help")


def test_data_workers_send_a_scripts_own_classes_under_cprofile(tmp_path):
    words = "--preset smoke --steps 2 --workers 1 --out_dir"
    assert "done: step 2/2" in profiled(tmp_path, "train_asr_finetune.py", *words.split(), tmp_path / "run")
