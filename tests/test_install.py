"""The pins, the wheel, and the `trainsheet` command outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

from support import ROOT, curve, free_port

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
# What torch's wheel for Linux on PyPI requires, of the packages that we pin. The CPU build's metadata lacks Triton.
TORCH_REQUIRES = {"2.13.0": ["triton==3.7.1", "setuptools>=77.0.3", "fsspec>=0.8.5"]}


def pins(name):
    return dict(re.findall(r"(?m)^([\w-]+)(?:\[\w+\])?==([\w.]+)", (ROOT / name).read_text().lower()))


def test_the_pins_can_be_installed_beside_the_torch_of_pypi():
    pinned = pins("requirements.txt")
    for wanted in map(Requirement, TORCH_REQUIRES[pinned["torch"]]):  # for a new torch, add its row and `make pins`
        assert pinned[wanted.name] in wanted.specifier, wanted


@pytest.mark.parametrize("name", ["requirements.txt", "requirements-tpu.txt"])
def test_the_pins_are_within_the_wheels_ranges(name):
    project, pinned = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"], pins(name)
    ranges = [line for lines in (project["dependencies"], *project["optional-dependencies"].values()) for line in lines]
    shared = [wanted for wanted in map(Requirement, ranges) if wanted.name in pinned]
    assert len(shared) > 10 and not [wanted for wanted in shared if pinned[wanted.name] not in wanted.specifier]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The project's files in a fresh git repository, with a corpus kept in data/ as users will."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT, folder, dirs_exist_ok=True, ignore=lambda at, names: [n for n in names if not wanted(at, n)])
    (folder / "data/corpus.txt").write_text("not code")
    for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
        subprocess.run(["git", *words.split()], cwd=folder, check=True)
    return folder


def wanted(folder, name):
    top = {"common", "data", "tools", "tests", "pyproject.toml", "README.md", "LICENSE"}
    return name.endswith(".py") or (folder == str(ROOT) and name in top)


def run(site, *words, status=0):
    done = subprocess.run(
        list(map(str, words)),
        cwd=site.parent,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stderr
    return done


def test_the_wheel_has_one_top_level_name_and_trains_under_torchrun(repository, tmp_path):
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path, repository], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    names = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    assert all(name.startswith("trainsheet/") and name.endswith(".py") and "tests" not in name for name in names)
    subprocess.run([*PIP, "install", *OFFLINE, "--target", tmp_path / "site", wheel], check=True)
    (tmp_path / "data").mkdir()  # a user's folder of the same name as a package
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]
    run(tmp_path / "site", *torchrun, "-m", "trainsheet", "train_gpt2_muon", "--preset", "smoke", "--out_dir", "run")
    assert curve(tmp_path / "run", "val_bpb")[-1] < 4.5


@pytest.mark.slow
def test_from_a_git_url_it_trains_and_copies_a_script_to_hack_on(repository, tmp_path):
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, f"git+{repository.as_uri()}"], check=True)
    trainsheet = site / "bin/trainsheet"
    assert "--n_embd" in run(site, trainsheet, "train_gpt2_muon", "--help").stdout
    assert "there are train_" in run(site, trainsheet, "train_nothing", status=2).stderr
    run(site, trainsheet, "train_gpt2_muon", "--preset", "smoke", "--out_dir", "installed")
    run(site, trainsheet, "new", "train_gpt2_muon", "idea")
    assert "will not be overwritten" in run(site, trainsheet, "new", "train_gpt2_muon", "idea", status=2).stderr
    shutil.rmtree(site)
    run(site, sys.executable, "idea/train_gpt2_muon.py", "--preset", "smoke", "--out_dir", "copied")
    assert curve(tmp_path / "copied") == curve(tmp_path / "installed") and len(curve(tmp_path / "copied")) == 20
