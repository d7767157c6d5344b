"""The manual's snippets and commands run."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest

import heatproof as hp
from heatproof.data.pixels import save_png
from heatproof.studies.jobs import list_jobs
from heatproof.studies.keys import expand
from heatproof.studies.spec import read_study

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STAND_INS = {  # for what needs a network, a GPU or a cluster
    "timm:resnet18.a1_in1k": "example",
    "MODEL": "example",
    "ants-bees --size 128": "example",
    "ants-bees": "example",
    "$RESNET": "--model example --data example",
    "--data cifar10-train.npz --test-data cifar10-test.npz": "",
    "--device cuda": "",
    "ADDRESS": "local",
    '--ray "$head:6379" --out /shared/defenses': "--dry-run",
}
QUICKER = {  # a later option replaces an earlier one
    "audit": "--limit 6 --steps 6",
    "harden": "--limit 64 --epochs 1 --audit-images 4 --steps 2",
    "train": "--limit 64 --epochs 1",
    "leak": "--limit 40 --queries 24 --epochs 1 --seeds 1",
    "study": "--scale smoke",
}


def blocks(language):
    found = [
        (page, block) for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
    ]
    return [pytest.param(block, id=f"{page.stem}-{number}") for number, (page, block) in enumerate(found)]


@pytest.mark.slow
@pytest.mark.parametrize("block", blocks("python"))
def test_python_snippets_run(block):
    names = {}
    exec(block, names)
    assert "hp" in names


@pytest.mark.parametrize("block", blocks("toml"))
def test_study_files_expand(block):
    Path("s.toml").write_text(block)
    assert expand(read_study("s.toml"))


def commands(page):
    """Those in shell blocks, then those in running text. A bare name in text is no command."""
    parts = page.read_text().split("```")
    in_blocks = re.findall(r"(?:^|/)heatproof (.+)", "".join(parts[1::2]), re.M)
    return in_blocks + re.findall(r"`heatproof ([a-z]+\s[^`]+)`", "".join(parts[::2]))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.stem)
def test_commands_run(page, cli, spawn, model, images, labels):
    for number, image in enumerate(images):
        save_png(image, Path("photos", f"{number}.png"))
    for name in ("RUN", "RUN…"):
        hp.write_run(hp.audit(model, images, labels, "po", steps=1), name)
    for number, line in enumerate(commands(page)):
        for written, stand_in in STAND_INS.items():
            line = line.replace(written, stand_in)
        name, *arguments = shlex.split(line, comments=True)
        arguments += QUICKER.get(name, "").split() + ["--out", f"out-{number}"] * ("--out" not in arguments)
        if "--labels" in arguments:
            label_the_maps(Path(arguments[arguments.index("--out") + 1]))
        status, printed = (spawn(name, *arguments).wait(), "") if "--ray" in arguments else cli(name, *arguments)
        assert status == ("--fail-if" in arguments), f"{line}\n{printed}"


@pytest.mark.parametrize("file", sorted(ROOT.glob("benchmarks/studies/*.toml")), ids=lambda file: file.stem)
def test_the_studies_behind_the_findings_are_valid(file):
    for scale in tomllib.loads(file.read_text()).get("scales", [None]):
        assert {job.kind for job in list_jobs(read_study(str(file), scale))} & {"audit", "leak"}


def test_the_findings_are_those_of_the_data_file(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from tables import PAGE, filled

    assert "| `anchor` |" in PAGE.read_text()
    assert filled(PAGE.read_text()) == PAGE.read_text()


def label_the_maps(folder):
    distances = json.loads((folder / "distances.json").read_text())
    for name in ("a.csv", "b.csv"):
        Path(name).write_text("map,close\n" + "".join(f"{key},{far < 0.13}\n" for key, far in distances.items()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
