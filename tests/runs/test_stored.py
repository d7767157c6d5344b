"""Run folders that release 0.1.0 wrote still open."""

import shutil
from pathlib import Path

import pytest
from helpers import results
from markupsafe import escape


@pytest.mark.slow
@pytest.mark.parametrize(
    "stored", sorted((Path(__file__).parents[1] / "format-1").iterdir()), ids=lambda path: path.name
)
def test_the_page_can_be_rebuilt(cli, stored):
    shutil.copytree(stored, "run")
    assert cli("report", "run")[0] == 0
    assert escape(results("run")["verdict"]["headline"]) in Path("run/report.html").read_text()
