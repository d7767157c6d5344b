"""Images and labels as users really have them."""

import csv
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK, results, tiny_cnn
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import heatproof as hp
from heatproof.data.pictures import decode
from heatproof.data.pixels import save_png
from heatproof.data.sources import open_data
from heatproof.models.inputs import prepare


@pytest.fixture
def folder(model, images, labels):
    for number, (image, label) in enumerate(zip(images, labels)):
        save_png(image, Path("photos", model.classes[label].replace("/", "_"), f"{number}.png"))
    return Path("photos")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x, y: ((x - 0.3) / 0.35, y), "standardised.*`mean` and `std`"),
        (lambda x, y: (x * 255, y), "Divide them by 255"),
        (lambda x, y: (x.index_fill(0, torch.tensor([5]), torch.nan), y), "NaN"),
        (lambda x, y: (x[:0], y[:0]), "no images"),
        (lambda x, y: (x[0], y), "N×C×H×W"),
        (lambda x, y: (x.permute(0, 2, 3, 1), y), "channels last"),
        (lambda x, y: (x, y + 5), "Label 14 of image 0 is out of range"),
        (lambda x, y: (x, y - 5), "Label -3 of image 1 is out of range"),
        (lambda x, y: (x, y[:3]), "6 images but 3 labels"),
        (lambda x, y: (torch.zeros(1, 1, 2100, 2100), y[:1]), "limit of 2048×2048"),
    ],
)
def test_bad_input_is_refused_with_its_cause(model, images, labels, spoil, cause):
    with pytest.raises(hp.InputError, match=cause):
        hp.audit(model, *spoil(images, labels))


def test_rounding_error_is_accepted(model, images):
    assert torch.allclose(hp.explain(model, images - 3e-8), hp.explain(model, images), atol=1e-5)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_every_npz_layout_gives_the_same_pixels(save, dtype, axes):
    stored = np.random.default_rng(0).integers(256, size=(5, 3, 8, 6), dtype=np.uint8)
    save("d.npz", images=(stored if dtype == np.uint8 else stored.astype(dtype) / 255).transpose(axes), labels=range(5))
    assert torch.equal(open_data("d.npz").read(), torch.from_numpy(stored) / 255)


def test_an_ambiguous_npz_gets_a_message():
    np.savez("d.npz", images=np.zeros((2, 3, 8, 3), np.uint8))
    with pytest.raises(hp.InputError, match="ambiguous"):
        open_data("d.npz")


def test_pictures_are_read_as_a_viewer_shows_them():
    pixels = np.zeros((4, 6, 3), np.uint8)
    pixels[:2, :, 0], pixels[2:, :3, 2] = 255, 255
    picture, expected = Image.fromarray(pixels), torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
    picture.convert("P").save("palette.png")
    picture.convert("RGBA").save("opaque.png")
    picture.convert("CMYK").save("cmyk.tif")
    turned = Image.Exif()
    turned[0x0112] = 6
    picture.rotate(90, expand=True).save("turned.png", exif=turned)
    for name in ("palette.png", "opaque.png", "cmyk.tif", "turned.png"):
        assert torch.equal(decode(Path(name)), expected), name
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save("clear.png")
    assert decode(Path("clear.png")).min() == 1
    Image.fromarray(np.array([[0, 1000, 65535]], np.uint16)).save("deep.png")
    assert decode(Path("deep.png")).flatten().tolist() == pytest.approx([0, 1000 / 65535, 1])


def test_mixed_sizes_and_modes_meet_the_model(model):
    Path("photos").mkdir()
    for name, mode, size in [("a.JPG", "RGB", (40, 30)), ("b.png", "L", (40, 30)), ("c.png", "RGBA", (9, 50))]:
        Image.new(mode, size, "grey").save(Path("photos", name))
    assert prepare(model, "photos").data.read().shape == (3, 1, 28, 28)
    assert prepare(tiny_cnn(), "photos").data.read().shape == (3, 1, 30, 40)
    assert prepare(tiny_cnn(channels=3), "photos").data.read().shape == (3, 3, 30, 40)


def test_some_classes_are_matched_by_name_and_litter_is_ignored(model, folder, labels):
    for litter in (".DS_Store", "Thumbs.db", "Trouser/._2.png", "Trouser/Thumbs.db"):
        (folder / litter).write_bytes(b"junk")
    data = prepare(model, folder).data
    assert {Path(data.name(row)).stem: int(data.labels[row]) for row in range(6)} == dict(
        zip("012345", labels.tolist())
    )


def test_some_classes_are_never_renumbered(model, folder):
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import Compose, Grayscale, ToTensor

    dataset = ImageFolder(folder, Compose([Grayscale(), ToTensor()]))
    assert torch.equal(prepare(model, dataset).data.labels, prepare(model, folder).data.labels)
    assert torch.equal(prepare(model, Subset(dataset, [0, 5])).data.labels, prepare(model, folder).data.labels[[0, 5]])
    with pytest.raises(hp.InputError, match="--classes"):
        prepare(model.module, folder)
    (folder / "Trouser").rename(folder / "Jeans")
    with pytest.raises(hp.InputError, match="Jeans"):
        prepare(model, folder)


def test_a_truncated_image_is_named_before_any_attack(model, folder):
    broken = folder / "Trouser" / "5.png"
    broken.write_bytes(broken.read_bytes()[:120])
    with pytest.raises(hp.InputError, match=r"5\.png"):
        hp.audit(model, folder, progress=lambda *_: pytest.fail("the attack began"))


def test_an_oversized_picture_is_refused_from_its_header():
    Path("photos").mkdir()
    Image.new("1", (9000, 8000)).save("photos/huge.png")
    with pytest.raises(hp.InputError, match=r"huge\.png.*64 megapixels"):
        open_data("photos")


@pytest.mark.slow
def test_without_labels_the_report_says_so(cli, images):
    for number, image in enumerate(images):
        save_png(image, Path("flat", f"{number}.png"))
    assert cli("audit", "--model", "example", "--data", "flat", *QUICK, "--out", "a")[0] == 0
    assert results("a")["clean"]["accuracy"] == 1
    assert "no labels" in Path("a/report.html").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nphotos/Trouser/2.png,Trouser\nphotos/Pullover/1.png,Pullover\n",
        "\ufeffPath;LABEL\r\n\r\nphotos/Trouser/2.png;Trouser\r\n;\r\nphotos\\Pullover\\1.png; pullover \r\n",
        'My list\n\nclass\tFile name\t\n1\t"photos/Trouser/2.png"\t\n2.0\tphotos/Pullover/1.png\t\n',
    ],
)
def test_a_spreadsheets_csv_reads_as_the_clean_one(model, folder, images, text):
    Path("list.csv").write_text(text, encoding="utf-8", newline="")
    data = prepare(model, "list.csv").data
    assert data.labels.tolist() == [1, 2]
    assert torch.equal(data.read(), images[[2, 1]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.png,1\n", "header"),
        ("path,kind\na.png,1\n", "no 'label' column"),
        ("path,label\na.png,\n", "Line 2 .* no label"),
        ("path,label\na,b.png,1\n", "Line 2 .* more cells"),
        ("path,label\nabsent.png,1\n", "absent.png"),
    ],
)
def test_a_faulty_csv_names_the_fault(text, cause):
    Path("list.csv").write_text(text)
    with pytest.raises(hp.InputError, match=cause):
        open_data("list.csv")


@pytest.mark.slow
def test_names_stay_text_in_the_page_and_the_csv(cli, images):
    for name, image in zip(["=1+1.png", "<script>a.png"], images):
        save_png(image, Path("flat", name))
    classes = ",".join(f"=<script>{number}" for number in range(10))
    for command in (("audit", *QUICK), ("explain",)):
        assert cli(*command, "--model", "example", "--data", "flat", "--classes", classes, "--out", command[0])[0] == 0
        page = Path(command[0], "report.html").read_text()
        assert "<script>" not in page
        assert "&lt;script&gt;" in page
        cells = [cell for row in csv.reader(Path(command[0], "samples.csv").read_text().splitlines()) for cell in row]
        assert "'=1+1.png" in cells
        assert not any(cell.startswith("=") for cell in cells)


@pytest.mark.slow
def test_datasets_and_loaders_give_what_tensors_give(model, images, labels):
    class Stream(IterableDataset):
        def __iter__(self):
            return ({"image": image, "label": label} for image, label in zip(images, labels))

    dataset = TensorDataset(images, labels)
    expected = hp.attack(model, images, labels, steps=2).images
    for source in (dataset, DataLoader(dataset, 4), Stream(), DataLoader(Stream(), 4)):
        assert torch.equal(hp.attack(model, source, steps=2).images, expected)
    assert torch.equal(hp.attack(model, DataLoader(dataset, sampler=[4, 1]), steps=2).images, expected[[4, 1]])


def test_a_standard_set_is_read_from_a_folder_that_holds_it(images, labels):
    raw = Path("sets/FashionMNIST/raw")
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        pixels = (images * 255).round().byte().numpy().tobytes()
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, 6, 28, 28) + pixels)
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 6) + bytes(labels.tolist()))
    data = open_data("fashion-mnist:sets")
    assert torch.equal(data.read(), images)
    assert torch.equal(data.labels, labels)
    with pytest.raises(hp.InputError, match="cifar10:FOLDER"):
        open_data("cifar10:sets")


@pytest.mark.slow
def test_100_000_images_are_read_a_batch_at_a_time(model):
    import tracemalloc

    np.savez_compressed("d.npz", images=np.zeros((100_000, 28, 28), np.uint8))
    tracemalloc.start()
    try:
        assert len(prepare(model, "d.npz").data) == 100_000
        assert tracemalloc.get_traced_memory()[1] < 100_000 * 28 * 28 / 10
    finally:
        tracemalloc.stop()


def test_accents_match_however_they_are_encoded(model, images):
    named = hp.Classifier(model.module, classes=["a", "caf\u00e9", *"cdefghij"])
    assert prepare(named, images[:2], ["cafe\u0301", "a"]).data.labels.tolist() == [1, 0]
