"""Folders: their splits, their links, and what else lies in them."""

import os
from pathlib import Path

import pytest
import torch
from helpers import QUICK, results, tiny_cnn
from PIL import Image

import heatproof as hp
from heatproof.data.sources import has_splits, is_standard, open_data
from heatproof.models.inputs import prepare


def make(*folders):
    for folder in folders:
        Path(folder).mkdir(parents=True, exist_ok=True)
        Image.effect_noise((8, 8), 50).save(Path(folder, "0.png"))


@pytest.mark.parametrize(
    ("train", "held_out", "others"),
    [
        ("train", "val", []),
        ("Training", "Validation", []),
        ("train", "test", ["valid/cat", "valid/dog"]),
        ("train", "valid", ["test"]),
        ("train", "val", ["test/unknown"]),
        ("seg_train/seg_train", "seg_test/seg_test", ["seg_pred"]),
        ("training_set", "test_set", []),
        ("train", "test1", []),
        ("archive/train2017", "archive/val2017", []),
    ],
)
def test_split_folders_are_not_classes(train, held_out, others):
    make(*(f"d/{split}/{name}" for split in (train, held_out) for name in ("cat", "dog")), *(f"d/{o}" for o in others))
    assert has_splits("d")
    assert not is_standard("d")
    for split, folder in (("train", train), ("test", held_out)):
        data = open_data("d", split=split)
        assert (data.source, data.classes, data.labels.tolist()) == (f"d/{folder}", ("cat", "dog"), [0, 1])


@pytest.mark.slow
def test_training_learns_the_classes_inside_the_splits():
    make(*(f"d/{split}/{name}" for split in ("train", "val") for name in ("ant", "bee", "fly")))
    assert hp.train(tiny_cnn(), "d", epochs=1).classes == ("ant", "bee", "fly")


def test_validation_and_test_images_are_told_apart():
    make("d/train/a", "d/val/a", "d/test/a")
    assert [open_data("d", split=split).source for split in ("val", "test")] == ["d/val", "d/test"]


def test_splits_may_lie_below_the_classes():
    make("d/cat/train", "d/cat/test", "d/dog/train", "d/dog/test")
    data = open_data("d")
    assert (data.source, data.names, data.labels.tolist()) == ("d/*/test", ["cat/test/0.png", "dog/test/0.png"], [0, 1])


def test_a_held_out_split_that_lacks_a_class_keeps_the_numbers():
    make("d/train/a", "d/train/b", "d/train/c", "d/val/a", "d/val/c")
    assert prepare(tiny_cnn(), "d").data.labels.tolist() == [0, 2]


def test_unlabelled_test_images_are_audited_but_do_not_judge_hardening():
    make("d/train/a", "d/train/b", "d/test/unknown")
    assert (open_data("d").source, open_data("d").labels, has_splits("d")) == ("d/test", None, False)


def test_held_out_images_are_never_trained_on():
    make("d/val/a", "d/test/a")
    with pytest.raises(hp.InputError, match="no training images"):
        open_data("d", split="train")


def test_a_train_can_be_a_vehicle():
    make("d/bus", "d/train", "d/bullet_train", "d/test_tube")
    assert open_data("d").classes == ("bullet_train", "bus", "test_tube", "train")
    assert not has_splits("d")
    make("e/train/cat", "e/extra/cat")
    with pytest.raises(hp.InputError, match="a class or a split"):
        open_data("e")


def test_a_study_is_keyed_by_the_contents_of_each_split():
    from heatproof.studies.keys import _data_contents

    make("d/train/a", "d/val/a")
    before = [_data_contents("d", split, None) for split in ("train", "test")]
    Image.new("L", (8, 8)).save("d/train/a/0.png")
    assert [_data_contents("d", split, None) == old for split, old in zip(("train", "test"), before)] == [0, 1]


@pytest.mark.slow
def test_the_report_says_which_split_was_audited(cli):
    make("d/train/Bag", "d/val/Bag")
    assert cli("audit", "--model", "example", "--data", "d", *QUICK, "--out", "a")[0] == 0
    assert results("a")["settings"]["data"] == "d/val"
    assert "d/val" in Path("a/report.html").read_text()


def test_numbered_folders_keep_an_image_folders_labels_and_are_never_guessed():
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import ToTensor

    make(*(f"d/{number}" for number in range(12)))
    net, dataset = tiny_cnn(12, 3), ImageFolder("d", ToTensor())
    assert prepare(net, dataset).data.labels.tolist() == dataset.targets
    with pytest.raises(hp.InputError, match=r"sorted as text.*--classes"):
        prepare(net, "d")
    in_order = [int(name) for name in dataset.classes]
    assert prepare(hp.Classifier(net, classes=range(12)), "d").data.labels.tolist() == in_order
    assert prepare(tiny_cnn(20, 3), "d").data.labels.tolist() == in_order


def test_labels_that_a_data_set_has_renumbered_stand():
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import ToTensor

    make("d/a", "d/b")
    dataset = ImageFolder("d", ToTensor(), target_transform=lambda label: 2 - label)
    assert prepare(hp.Classifier(tiny_cnn(3, 3), classes=["c", "b", "a"]), dataset).data.labels.tolist() == [2, 1]


def test_a_link_back_into_the_tree_adds_no_images():
    make("d/a", "d/b", "elsewhere")
    for link, target in {"d/a/latest": ".", "d/a/up": "../..", "d/a/other": "../b", "d/c": "../elsewhere"}.items():
        Path(link).symlink_to(target)
    data = open_data("d")
    assert data.names == ["a/0.png", "b/0.png", "c/0.png"]
    assert "a/latest/" in data.describe()["skipped"]


def test_rarer_suffixes_are_read_and_other_files_are_named():
    Path("d").mkdir()
    for name in ("a.jpe", "b.jp2", "c.avif"):
        Image.new("L", (8, 8), 128).save(Path("d", name))
    Path("d/notes.txt").touch()
    Path("d/IM0001").touch()
    with pytest.warns(UserWarning, match="IM0001"):
        inputs = prepare(tiny_cnn(), "d")
    assert torch.allclose(inputs.data.read(), torch.full((3, 1, 8, 8), 0.5), atol=0.01)
    assert inputs.describe()["skipped"] == "not images: IM0001, notes.txt"


@pytest.mark.slow
def test_a_latin_1_name_reaches_the_report(cli):
    folder = os.fsdecode(b"donn\xe9es")
    make(folder)
    Path(folder, "0.png").rename(Path(folder, os.fsdecode(b"caf\xe9.png")))
    assert cli("audit", "--model", "example", "--data", folder, *QUICK, "--out", "a")[0] == 0
    assert r"caf\xe9.png" in Path("a/samples.csv").read_text()
