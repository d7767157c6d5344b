"""Each label of a multi-label model is audited as a decision of its own."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Wrapped, results

import heatproof as hp

pytestmark = pytest.mark.slow
NAMES = ["trouser", "bag", "shoe"]


def findings(logits):
    return torch.stack([logits[:, 1], logits[:, 8], logits[:, [5, 7, 9]].amax(1)], 1) - 4


def build():
    return hp.Classifier(Wrapped(after=lambda z: findings(z).sigmoid()), classes=NAMES)


@pytest.fixture
def data(example):
    images, labels = example[0][:12], F.one_hot(example[1][:12], 10)
    return images, torch.stack([labels[:, 1], labels[:, 8], labels[:, [5, 7, 9]].sum(1)], 1)


def test_each_label_has_the_figures_of_its_own_binary_model(data):
    record = hp.audit(build(), *data, "po", steps=4)
    assert list(record.results.compared) == NAMES
    assert record.samples["audit"].value_counts().tolist() == [12] * 3
    for number, found in enumerate(record.results.compared.values()):
        binary = Wrapped(after=lambda z, number=number: findings(z)[:, number])
        alone = hp.audit(binary, data[0], data[1][:, number], "po", steps=4).results
        assert found.clean["accuracy"] == alone.clean["accuracy"]
        assert found.worst_case["robust_accuracy"] == alone.worst_case["robust_accuracy"]
    assert 'id="compared"' in hp.write_run(record, "a").read_text()
    assert hp.open_run("a").to_dict() == record.to_dict()


def test_a_gate_must_open_for_every_chosen_label(cli, data, tmp_path):
    np.savez("d.npz", images=data[0], labels=data[1])
    (tmp_path / "m.py").write_text(f"import runpy\nbuild = runpy.run_path({__file__!r})['build']\n")
    arguments = "--model", "m.py:build", "--data", "d.npz", "--goals", "po", "--steps", 2, "--out", "a"
    status, printed = cli("audit", *arguments, "--label", "bag,shoe", "--fail-if", "verdict!=resisted")
    assert (status, list(results("a")["compared"])) == (1, ["bag", "shoe"])
    assert "for bag" in printed and "for shoe" in printed
    assert cli("explain", *arguments[:4], "--label", "bag")[0] == 0
    assert "--label" in cli("explain", *arguments[:4], "--out", "e")[1]
