"""The manual's commands run, at smoke size and in order, and its links lead somewhere."""

import io
import itertools
import json
import re
import runpy
import shlex
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from string import Template
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from common import flags
from support import ROOT, prose

runpy.run_path(str(ROOT / "tests/tpu_jax/conftest.py"))  # the same devices, whichever tests are chosen

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
# Commands that need other machines, a store, the MLPerf data or minutes. Only their flags are checked here.
NOT_RUN = re.compile(r"^bench/|--(master_ip|s3_bucket|topology|mllog)\b|gs://|runs/merged|/scratch/")
SMALLER = {  # what stands in for a flag's values; None leaves the flag out
    "--preset": None, "--steps": None, "--model": None, "--d_model": None, "--val_iterations": None,
    "--sequence_length": None, "--remote": ["mirror"], "--train_sentencepiece": ["300"], "--max_data_tokens": ["9000"],
}  # fmt: skip
PASSES_ON = {"bench/lora.py": "train_lora.py", "bench/asr.py": "train_asr_finetune.py"}  # its other flags
LOCAL = re.compile(r"fineweb10B|HuggingFaceFW/\S+|tinyshakespeare|my_text/|novels/|general/|shards/|eltec_eng/?")


class Parsed(Exception):
    pass


def steps_of(page):
    """Each `cp`, each diff, and each call of one of our programs, as a list of words."""
    variables = {"k": "0"} | dict(re.findall(r'^(\w+)="(.*)"$', (ROOT / page).read_text(), re.MULTILINE))
    for kind, block in re.findall(
        r"^```(sh|bash|diff)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE
    ):
        if kind == "diff":
            yield ["diff", *("".join(re.findall(rf"^\{sign}(.*\n)", block, re.MULTILINE)) for sign in "-+")]
            continue
        for line in Template(block.replace("\\\n", " ")).safe_substitute(variables).splitlines():
            words = shlex.split(
                line.split("--command=")[-1].strip("'") if "--command=" in line else line, comments=True
            )
            words = list(itertools.takewhile(lambda word: word not in (">", "&"), words))
            if words[:1] == ["cp"]:
                yield words
            elif words[:1] == ["trainsheet"]:
                yield ["__main__.py", *words[1:]]
            elif {"python", "torchrun"} & set(words) and "-m" not in words:
                yield list(itertools.dropwhile(lambda word: not word.endswith(".py"), words))


def shrunk(words):
    """With small data, the smoke preset and two steps, and the first two values of a grid's first flag."""
    kept, groups = [], [[]]
    for word in words:
        groups += [[]] * word.startswith("--")
        groups[-1] = [*groups[-1], "my_texts/" if LOCAL.fullmatch(word) else word]
    for flag, *values in groups:
        if flag == "--grid":
            from tools._grid import parse_grid

            values = [f"{a.name}={','.join(a.values[: 1 if i else 2])}" for i, a in enumerate(parse_grid(values))]
        elif (values := SMALLER.get(flag, values)) is None or (flag == "--init_from" and not Path(*values).exists()):
            continue
        kept += [flag, *values]
    if any("train_" in word for word in words[:2]):
        kept += ["--preset", "smoke", "--steps", "2", "--device", "cpu"]
        kept += ["--coord_check_steps", "2"] if "--coord_check" in words else ["--val_every", "0"]
    return kept


def run(words):
    """As `python` would, but in this process. Returns the exit status and all that was printed."""
    said, status = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), 0
    with patch("sys.argv", words), patch("sys.path", sys.path.copy()), redirect_stdout(said), redirect_stderr(said):
        try:
            runpy.run_path(words[0], run_name="__main__")
        except SystemExit as leaving:
            status = leaving.code or 0
    return status, said.buffer.getvalue().decode()


def parse_only(*arguments, parse=flags.parse):
    parse(*arguments)
    raise Parsed


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A folder with the project's code and the files that the manual supposes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("common.coord_verdict._draw", lambda *_: None)
    monkeypatch.setattr("tools._pool.run_all", lambda runs, *_: ((name, *run(runs[name][1:])) for name in runs))
    for path in [*ROOT.glob("*.py"), *(ROOT / name for name in ("common", "data", "tools", "bench"))]:
        Path(path.name).symlink_to(path)
    for name in ("my_texts", "crawl", "chats", "interviews", "voices", "cv"):
        Path(name).mkdir()
    Path("my_texts/a.txt").write_text(prose(12_000), "utf-8")
    with pa.output_stream("crawl/a.jsonl.zst") as file:
        file.write(json.dumps({"text": prose(500)}).encode())
    Path("reviews.csv").write_text("stars,body\n" + "".join(f'5,"{prose(300, i)}"\n' for i in range(20)), "utf-8")
    clips = [f"interviews/{i}.wav" for i in range(8)]
    for i, name in enumerate([*clips, "talk.mp3"]):
        soundfile.write(name, np.sin(np.arange(16000) * (i + 5) / 100) / 2, 16000)
    Path("cv/clips").symlink_to("../interviews")
    for split, part in (("train", clips[:6]), ("validation", clips[6:])):
        records = [{"audio_filepath": clip, "text": "go on", "instruction": clip, "output": "yes"} for clip in part]
        Path(f"{split}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        rows = "".join(f"a\t{Path(clip).name}\tgo on\n" for clip in part)
        Path("cv", "train.tsv" if split == "train" else "dev.tsv").write_text("client_id\tpath\tsentence\n" + rows)
    audio = [{"bytes": Path(clips[0]).read_bytes(), "path": "0.wav"}]
    pq.write_table(pa.table({"audio": audio, "text": ["no"]}), "voices/train-0.parquet")
    chats = [[{"role": "user", "content": f"{i}?"}, {"role": "assistant", "content": "yes"}] for i in range(20)]
    for name in ("my_examples.jsonl", "chats/a.jsonl"):
        Path(name).write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


@pytest.mark.parametrize("page", [page for page in PAGES if any(steps_of(page))])
def test_the_commands_of_a_page_run(page, clone):
    for words in steps_of(page):
        if words[0] == "cp":
            copy = Path(shutil.copyfile(*words[1:]))
        elif words[0] == "diff":
            assert copy.read_text().count(words[1]) == 1
            copy.write_text(copy.read_text().replace(*words[1:]))
        elif words[0].startswith("bench/"):
            known = run([words[0], "--help"])[1]
            if words[0] in PASSES_ON:
                known += run([PASSES_ON[words[0]], "--help"])[1]
            ours = itertools.takewhile(lambda word: word != "--", words)
            assert [word for word in ours if word.startswith("--") and word not in known] == [], words
        else:
            if words[1:2] != ["new"] and words[0] != "tools/sweep.py":
                with patch("common.flags.parse", parse_only), pytest.raises(Parsed):
                    pytest.fail(f"{words}: {run(words)}")
            if not NOT_RUN.search(" ".join(words)):
                status, said = run(shrunk(words))
                assert status == 0 or "verdict: FAIL" in said, f"{shlex.join(words)}\n{said[-2000:]}"


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", (ROOT / page).read_text(), flags=re.DOTALL)
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', text):
        name, _, heading = link.partition("#")
        path = (ROOT / page).parent / (name or Path(page).name)
        assert path.exists(), link
        if heading:
            titles = re.findall(r"^#+ (.*)$", path.read_text().lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], link
