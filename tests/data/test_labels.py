"""Labels from Python and .npz files, and models that give an image several."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Wrapped, tiny_cnn
from torch.utils.data import DataLoader, TensorDataset

import heatproof as hp
from heatproof.data.sources import open_data
from heatproof.models.inputs import prepare

TABLE = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 1], [1, 0, 0]])


@pytest.fixture
def four(images):
    return images[:4]


def test_labels_under_another_key_are_used_or_named(four):
    net = tiny_cnn(4)
    items = [{"img": image, "fine_label": at, "id": 9} for at, image in enumerate(four)]
    for source in (items, DataLoader(items, 3)):
        assert prepare(net, source).data.labels.tolist() == [0, 1, 2, 3]
    assert prepare(net, [{"img": image, "id": 9} for image in four]).data.labels is None
    for extra, cause in (({"fine_label": 1, "coarse_label": 0}, "fine_label, coarse_label"), ({"grade": 1}, "grade")):
        unclear = [{"img": image, **extra} for image in four]
        with pytest.raises(hp.InputError, match=cause):
            prepare(net, unclear)
        assert prepare(net, unclear, [3, 2, 1, 0]).data.labels.tolist() == [3, 2, 1, 0]
        assert len(hp.explain(net, unclear)) == 4
    np.savez("d.npz", images=four, grade=[0, 1, 2, 3], scale=[1, 2])
    with pytest.raises(hp.InputError, match="has grade but no 'labels'"):
        prepare(net, "d.npz")


def test_labels_may_come_from_pandas(four):
    assert open_data(four, pd.Series(["b", "a", "b", "a"])).labels.tolist() == [1, 0, 1, 0]
    assert torch.equal(open_data(four, pd.DataFrame(TABLE.numpy())).labels, TABLE)


def test_a_tensor_subclass_becomes_a_plain_tensor(four):
    class Scan(torch.Tensor):
        pass

    scans, labels = four.as_subclass(Scan), torch.arange(4).as_subclass(Scan)
    for data in (open_data(scans, labels), open_data(TensorDataset(scans, labels))):
        assert type(data.read()) is type(data.labels) is torch.Tensor
        assert torch.equal(data.read(), four)


def test_multi_hot_labels_are_kept_from_every_source(four):
    np.savez("d.npz", images=four, labels=TABLE)
    lists = list(zip(four, TABLE.tolist()))
    for source in ((four, TABLE.bool()), "d.npz", TensorDataset(four, TABLE.float()), lists, DataLoader(lists, 3)):
        data = open_data(source)
        assert torch.equal(data.labels, TABLE)
        assert data.decision(2).labels.tolist() == [1, 0, 1, 0]
        assert torch.equal(data.decision(2).read(), four)


def test_a_decision_is_one_output_against_its_own_label(four):
    np.savez("d.npz", images=four, labels=TABLE, classes=["a", "b", "c"])
    model = hp.Classifier(tiny_cnn(), classes=["C", "A", "B"])
    whole = prepare(model, "d.npz", multi_label=True)
    assert whole.multi_label
    for one in (whole.decision("a"), prepare(model, "d.npz", label=1)):
        assert (one.multi_label, one.classes, one.describe()["label"]) == (False, ("not A", "A"), "A")
        assert one.data.labels.tolist() == [1, 0, 0, 1]
        assert torch.equal(one.model(four).argmax(1).bool(), model(four)[:, 1] > 0)
        assert prepare(one.model, one.data).data.labels.tolist() == [1, 0, 0, 1]
    assert prepare(model.module, "d.npz", label="b").model.classes == ("not b", "b")
    with pytest.raises(hp.InputError, match="Unknown label 'd'"):
        whole.decision("d")


def test_a_multi_label_model_is_never_taken_for_single_label(four):
    stated = hp.Classifier(tiny_cnn(), multi_label=True)
    for model, labels, options in [
        (tiny_cnn(), TABLE, {}),
        (tiny_cnn(), TABLE, {"limit": 1}),
        (tiny_cnn(), TABLE, {"labelled": False}),
        (stated, None, {}),
        (stated, [0, 1, 2, 0], {}),
        (Wrapped(after=torch.sigmoid), None, {}),
    ]:
        with pytest.raises(hp.InputError, match="--label"):
            prepare(model, four, labels, **options)
    assert not prepare(tiny_cnn(), four, torch.eye(3)[[0, 1, 2, 0]], multi_label=True).multi_label


def test_one_label_for_each_image_serves_a_multi_label_model(four):
    model = hp.Classifier(tiny_cnn(), multi_label=True)
    assert prepare(model, four, [0, 1, 2, 0], label=0).data.labels.tolist() == [1, 0, 0, 1]
    assert prepare(model, four, torch.eye(3)[[0, 1, 1, 0]], label=0).data.labels.tolist() == [1, 0, 0, 1]
    assert prepare(model, four, [0, 1, 1, 0], label=0).data.labels.tolist() == [0, 1, 1, 0]
    with pytest.raises(hp.InputError, match="not for which label"):
        prepare(model, four, [0, 1, 1, 0], multi_label=True)


def test_images_whose_label_is_unknown_are_left_out_and_counted(four):
    table = TABLE.float()
    table[0, 1], table[1, 1] = -1, torch.nan
    one = prepare(tiny_cnn(), four, table, label=1)
    assert (one.data.labels.tolist(), one.describe()["skipped"]) == ([1, 0], "images on which 1 is unknown: 2")
    assert torch.equal(one.probe, four[2:])


def test_a_table_of_another_width_is_refused(four):
    with pytest.raises(hp.InputError, match="3 labels for each image, but the model has 5"):
        prepare(tiny_cnn(5), four, TABLE, label=0)


def test_images_with_nan_logits_are_named(four):
    model = Wrapped(before=lambda x: x / x.amax((1, 2, 3), keepdim=True))
    four[3] = 0
    with pytest.raises(hp.InputError, match=r"NaN .* image 1\."):
        prepare(model, four[2:])
    with pytest.raises(hp.InputError, match=r"NaN .* image 3\."):
        hp.explain(model, four)
