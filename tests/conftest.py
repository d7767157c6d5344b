import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import heatproof as hp
from heatproof.cli.main import main


@pytest.fixture(autouse=True)
def scratch_surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.manual_seed(0)


@pytest.fixture
def model():
    return hp.load()


@pytest.fixture(scope="session")
def example():
    return hp.example_data()


@pytest.fixture
def images(example):
    return example[0][:6].clone()


@pytest.fixture
def labels(example):
    return example[1][:6].clone()


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("HEATPROOF_TEST_DATA")):
        pytest.skip("HEATPROOF_TEST_DATA is unset, so there is no CIFAR-10 or checkpoint to test with")
    return Path(folder)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command in this process; give its exit status and all that it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["heatproof", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        return stop.value.code, printed.out + printed.err

    return run


@pytest.fixture
def spawn():
    """Start the command in a process of its own."""
    started = []

    def start(*arguments):
        started.append(subprocess.Popen([sys.executable, "-m", "heatproof", *map(str, arguments)]))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
