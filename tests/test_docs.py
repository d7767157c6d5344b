"""The manual's snippets run, and its commands are understood."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from heatproof.cli.main import app
from heatproof.studies.jobs import expand
from heatproof.studies.spec import read_study

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    found = [
        (page, block) for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
    ]
    return [pytest.param(block, id=f"{page.stem}-{number}") for number, (page, block) in enumerate(found)]


@pytest.mark.parametrize("block", blocks("python"))
def test_python_snippets_run(block):
    names = {}
    exec(block, names)
    assert "hp" in names


@pytest.mark.parametrize("block", blocks("toml"))
def test_study_files_expand(block):
    Path("s.toml").write_text(block)
    assert expand(read_study("s.toml"))


@pytest.mark.parametrize("block", blocks("sh"))
def test_commands_have_only_real_options(block):
    commands = typer.main.get_command(app).commands
    for line in re.findall(r"heatproof (\w.*)", block):
        name, *arguments = shlex.split(line, comments=True)
        assert commands[name].make_context(name, arguments).params is not None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
