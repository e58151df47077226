"""The manual's examples run, and its links resolve."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hwgen
from hwgen.cli.main import COMMANDS

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def list_examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def get_page_name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """A model and its build directory, which every page may assume."""
    directory = tmp_path_factory.mktemp("first-steps")
    model = directory / "model.safetensors"
    hwgen.train(model, model="mlp:784-32-10", faults="saf:0.3", epochs=1, samples=2000)
    hwgen.build(model, directory / "design")
    return directory


@pytest.mark.parametrize("page", list(filter(list_examples, PAGES)), ids=get_page_name)
def test_examples_run(page, example_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "work"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    namespace = {"__name__": "example"}
    for language, text in list_examples(page):
        if language == "python":
            exec(text, namespace)
        else:
            process = subprocess.run(
                ["bash", "-ec", text], capture_output=True, text=True, check=False
            )
            assert process.returncode == 0, f"{text}\n{process.stderr}"


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def test_every_page_is_linked_and_every_command_described():
    text = "".join(page.read_text() for page in PAGES)
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in text] == []
    assert [command for command in COMMANDS if f"hwgen {command}" not in text] == []
