"""The documented examples work. Those in `text` blocks, and the README's inference, need a GPU."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import onnx
import pytest

from emulation import run_checked
from reid import embedding_model

ROOT = Path(__file__).parents[1]
RUN_ON_A_GPU = ("inference", "deployment")  # test_engine_commands.py runs these
PAGES = sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md") if page.stem not in RUN_ON_A_GPU)
PROGRAMS = {"trtpool": [sys.executable, "-m", "trtpool"], "python": [sys.executable]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "with_python"),
    [
        ("README.md", False),
        pytest.param("README.md", True, marks=pytest.mark.gpu),
        *((page, True) for page in PAGES if blocks(page, "sh") or blocks(page, "python")),
    ],
)
def test_examples(page, with_python, tmp_path):
    if page == "docs/detection.md":
        pytest.importorskip("torchvision")
    shutil.copytree(ROOT / "models", tmp_path / "models")
    lines = [shlex.split(line) for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [[*PROGRAMS[program], *arguments] for program, *arguments in lines if program != "make"]
    commands += [[sys.executable, "-c", code] for code in blocks(page, "python") if with_python]
    assert commands
    for command in commands:
        run_checked(*command, cwd=tmp_path)


def test_the_ready_model_is_the_scripts_default():
    assert onnx.load(ROOT / "models/reid_gem.onnx").graph.node == embedding_model().graph.node
