"""The manual's code runs as written, and what it points to exists.

`python` and `sh` blocks run in order, a page at a time. A `console` block needs what the tests lack, such as a GPU, a
corpus or minutes, so only its files and options are checked.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import metadata
from pathlib import Path

import pytest

from pretrained import require_encoder
from tae_fast.classify.cli.parser import parse

ROOT = Path(__file__).parents[2]
PAGES = {str(path.relative_to(ROOT)): path.read_text("utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
RUN_BY_CI = "pip ", "pytest ", "ruff "  # they make and test the environment in which these tests run


def blocks(page, *languages):
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def commands(code):
    return [re.sub(r"\s+# .*", "", line).removeprefix("$ ") for line in code.replace("\\\n", "").splitlines()]


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "python", "sh")))
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    if any("MiniLM" in code for _, code in blocks(page, "python", "sh")):
        require_encoder()
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    names, ci = {"__name__": "__main__"}, (ROOT / ".ci/run").read_text("utf-8")
    for language, code in blocks(page, "python", "sh"):
        if language == "python":
            exec(code, names)
            continue
        for command in commands(code):
            if not command.startswith(RUN_BY_CI):
                subprocess.run(["bash", "-o", "pipefail", "-ec", command], check=True)
                continue
            for part in command.split(" && "):
                assert part.startswith("pip install -e ") or part in ci, part


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "console", "sh")))
def test_a_pages_commands_name_real_files_options_and_extras(page):
    for command in (command for _, code in blocks(page, "console", "sh") for command in commands(code)):
        for path in re.findall(r"\b(?:bench|examples|tests|tools)/[\w./-]*", command):
            assert (ROOT / path).exists(), command
        for extras in re.findall(r"\.\[([\w,-]+)\]", command):
            assert set(extras.split(",")) <= set(metadata("tae_fast").get_all("Provides-Extra")), command
        for arguments in re.findall(r"(?:tae-fast|-m tae_fast) (\w[^|&>;]*)", command):
            parse(shlex.split(arguments))


@pytest.mark.parametrize("page", sorted(PAGES))
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", PAGES[page], flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings], anchor
