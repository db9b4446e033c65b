"""The `trainsheet` command. A wheel installs this folder's code as the package of that name."""

import runpy
import shlex
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
USAGE = """\
trainsheet SCRIPT [--flag value ...]   run a script or tool (also: torchrun -m trainsheet SCRIPT ...)
trainsheet new SCRIPT FOLDER           copy a script, with common/ and data/, into a folder to hack on
"""
# A missing module, and the extra that installs it.
EXTRAS = {"torch": "torch", "jax": "jax", "flax": "jax", "optax": "jax", "orbax": "jax", "transformers": "lora"}
EXTRAS |= dict.fromkeys(("soundfile", "soxr", "jiwer", "threadpoolctl"), "speech")
OWN_EXTRAS = {"train_asr_finetune": "speech", "transcribe": "speech", "train_lora": "lora", "export": "export"}


def scripts() -> dict[str, Path]:
    paths = [*sorted(ROOT.glob("train_*.py")), ROOT / "data/prepare.py", *sorted(ROOT.glob("tools/[!_]*.py"))]
    return {path.stem: path for path in paths}


def dispatch(words: list[str]) -> None:
    from common.console import UserError, say
    from common.files import copy_code

    def script(name: str) -> Path:
        if Path(name).stem not in scripts():
            raise UserError(f"there is no script {name}; there are {', '.join(scripts())}")
        return scripts()[Path(name).stem]

    if not words or words[0] in ("-h", "--help"):
        say(f"{USAGE}\nscripts: {', '.join(scripts())}")
    elif words[0] == "new":
        if len(words) != 3:
            raise UserError("new takes a script and a folder, as in: trainsheet new train_gpt2_muon my_idea/")
        path, folder = script(words[1]), Path(words[2]).expanduser()
        if taken := [name for name in (path.name, "common", "data") if (folder / name).exists()]:
            raise UserError(f"{folder} already has {taken[0]}, which will not be overwritten; choose another folder")
        if path.parent != ROOT:
            raise UserError(f"{words[1]} is not a training script; those are the ones whose names start with train_")
        copy_code(path, folder)
        say(f"copied; now edit it, and try: python {shlex.quote(str(folder / path.name))} --preset smoke")
    else:
        path = script(words[0])
        sys.argv = [str(path), *words[1:]]
        try:
            runpy.run_path(str(path), run_name="__main__")
        except ModuleNotFoundError as error:
            if error.name not in EXTRAS:
                raise
            own = error.name in ("torch", "transformers") and OWN_EXTRAS.get(path.stem)
            advice = f"install Trainsheet again with its [{own or EXTRAS[error.name]}] extra"
            raise UserError(f"{path.stem} needs {error.name}; {advice}") from error


def main() -> None:
    sys.path.insert(0, str(ROOT))  # the scripts import `common` and `data`, ahead of any folder of those names
    from common.console import launch

    launch(lambda: dispatch(sys.argv[1:]))


if __name__ == "__main__":
    main()
