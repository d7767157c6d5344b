"""Lists as competitions ship them."""

from pathlib import Path

import pytest
from helpers import tiny_cnn
from PIL import Image

import heatproof as hp
from heatproof.data.sources import has_splits, open_data
from heatproof.models.inputs import prepare


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8)).save(name)


def listed(text, name="d/train.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


def named(*classes):
    return hp.Classifier(tiny_cnn(len(classes)), classes=classes)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("image_id,label\n1,2\n2,0", ["train_images/1.jpg", "train_images/2.png"]),
        ("id;label\n1;2,0\n2;0E+00", ["1.png", "2.png"]),
        ("id,no_mask,half_mask,mask,fold\n1,0,0,1,0\n2,1,0,0,1", ["1.png", "2.png"]),
        ("id,target\n1.jpg,2\n2.png,0", ["train/1.jpg", "train/2.png"]),
        ("id_code,diagnosis\n1.2.840,2\n1.2.841,0", ["1.2.840.png", "1.2.841.png"]),
        ("image_name,patient_id,diagnosis,target\n1,7,x,2\n2,7,y,0", ["jpeg/train/1.jpg", "jpeg/train/2.jpg"]),
        ("Image Index,label\n1.png,2\n2.png,0", ["images_001/images/1.png", "images_002/images/2.png"]),
        ("image,MEL,NV,BCC\n1,0.0,0.0,1.0\n2,1.0,0.0,0.0", ["photos/1.JPG", "photos/2.JPG"]),
        ("Path,label\nd/all/1.png,2\nd/all/2.png,0", ["../d/all/1.png", "../d/all/2.png"]),
    ],
)
def test_ids_find_their_files(text, found):
    make("d/test_images/3.jpg", *(f"d/{name}" for name in found))
    data = prepare(tiny_cnn(), listed(text)).data
    assert (data.names, data.labels.tolist()) == (found, [2, 0])


def test_images_may_lie_next_to_the_lists_folder():
    make("d/images/1.png")
    assert open_data(listed("id,label\n1,0", "d/labels/all.csv")).names == ["../images/1.png"]


def test_an_id_is_never_taken_from_another_split_or_by_chance():
    make("d/train/1.png", "d/test/1.png", "d/test/2.png")
    assert open_data(listed("id,label\n1,0")).names == ["train/1.png"]
    with pytest.raises(hp.InputError, match=r"Line 3 .* names 2,"):
        open_data(listed("id,label\n1,0\n2,0"))
    with pytest.raises(hp.InputError, match=r"any of test/1\.png, train/1\.png"):
        open_data(listed("id,label\n1,0", "d/all.csv"))


def test_a_split_column_picks_the_rows():
    make("d/1.png", "d/2.png", "d/3.png")
    name = listed("id,label,split\n1,a,train\n2,b,Train\n3,b,valid", "d/all.csv")
    assert has_splits(name)
    assert open_data(name, split="train").names == ["1.png", "2.png"]
    data = prepare(tiny_cnn(2), name).data
    assert (data.source, data.names, data.labels.tolist()) == ("all.csv (valid)", ["3.png"], [1])


@pytest.mark.parametrize(
    "text",
    [
        "Image Index,Finding Labels,Patient Age\n1.png,Edema|Lung Mass,50\n2.png,No Finding,60\n3.png,Edema,70",
        "image,labels\n1,lung_mass edema\n2,\n3,edema",
        "image,tags\n1,\"['Edema', 'Lung Mass']\"\n2,none\n3,['Edema']",
        "Id,Target\n1,2 0\n2,\n3,2",
        "id,Edema,Hernia,Lung Mass,PatientID\n1,1,0,1,1\n2,0,0,0,0\n3,1,0,0,1",
        "id,Edema,Hernia,Lung Mass,Tube\n1,TRUE,FALSE,TRUE,1\n2,FALSE,FALSE,FALSE,1\n3,TRUE,FALSE,FALSE,0",
        "id,Edema,Hernia,Lung Mass\n1,1,-1,1\n2,-1,-1,-1\n3,1,-1,-1",
    ],
)
def test_findings_are_matched_to_the_models_labels(text):
    make("d/1.png", "d/2.png", "d/3.png")
    model = named("Lung Mass", "Hernia", "Edema")
    inputs = prepare(model, listed(text), multi_label=True)
    assert inputs.data.labels.tolist() == [[1, 0, 1], [0, 0, 0], [0, 0, 1]]
    assert ("Tube" in text) == ("Tube" in inputs.describe().get("skipped", ""))
    with pytest.raises(hp.InputError, match="--label"):
        prepare(model, listed(text))


def test_a_space_in_a_class_name_does_not_make_two_findings():
    make("d/1.png", "d/2.png", "d/3.png")
    name = listed("id,label\n1,red oak\n2,oak\n3,pine")
    assert prepare(named("pine", "oak", "red oak"), name).data.labels.tolist() == [2, 1, 0]
    with pytest.raises(hp.InputError, match="classes or lists of findings"):
        prepare(tiny_cnn(), name)
    assert prepare(tiny_cnn(), listed("id,label\n1,red oak\n2,elm\n3,pine")).data.labels.tolist() == [2, 0, 1]


def test_yes_or_no_columns_may_be_one_label():
    make("d/1.png", "d/2.png")
    assert prepare(tiny_cnn(1), listed("id,has_cactus\n1,1\n2,0")).data.labels.tolist() == [1, 0]
    inputs = prepare(named("b", "a"), listed("id,a,b,indoors\n1,1,0,1\n2,0,1,0"))
    assert (inputs.data.labels.tolist(), inputs.describe()["skipped"]) == (
        [1, 0],
        "labels that the model lacks: indoors",
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,label\n1,a\n2,b\n1,b", "Lines 2 and 4 .* different labels"),
        ("path,\n1.png,a\n2.png,b", "a column without a name"),
        ('id,label,note\n1,a,"open\n2,b,', "Line 2 .* quote"),
        ("id,a,b,c\n1,1,0,0\n2,0,0,0", r"2\.png has no sure label"),
        ("id,a,b,c\n1,1,0,0\n2,0,1,0\n3,0,0,1\n4,0,0,l", "Line 5 .* 'l' under 'c'"),
        ("id,label\n1,0\n2,NaN\n3,1", "Line 3 .* no label"),
        ("id,a,b,c", "only a header"),
        ("id,label\n1,a|b\n2,d", "not the model's: d"),
        ("id,label,split\n1,a,train\n2,b,test\n3,b,", "Line 4 .* under 'split'"),
    ],
)
def test_nothing_in_a_list_is_passed_over(text, cause):
    make("d/1.png", "d/2.png", "d/3.png", "d/4.png")
    with pytest.raises(hp.InputError, match=cause):
        prepare(named("a", "b", "c"), listed(text), multi_label=True)
