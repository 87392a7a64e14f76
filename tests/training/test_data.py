"""The readers, on clean files, on files as people save them, and on broken ones."""

import gzip
import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets

from tests.training.support import CIFAR_CLASSES, write_checked
from wcl_train.data import load_data, read_data
from wcl_train.errors import UserError
from wcl_train.recipe_files import load_recipe
from wcl_train.support.world import World

CPU = World(torch.device("cpu"))


def read(name, root, **keys):
    return read_data(load_recipe(name, {"data": str(root), **keys}))


def contents(data):
    splits = (data.train, data.val, data.test)
    return [([path.name for path in s.images], s.labels.tolist(), s.groups.tolist()) for s in splits]


def metadata(waterbirds):
    return next(waterbirds.rglob("metadata.csv"))


def test_waterbirds_groups_are_bird_by_place(waterbirds):
    data = read("waterbirds", waterbirds)
    for part, split in enumerate((data.train, data.val, data.test)):
        numbers = [int(path.stem[-4:]) for path in split.images]
        assert sorted(numbers) == list(range(8 * part, 8 * part + 8))
        assert split.labels.tolist() == [i % 2 for i in numbers]
        assert [data.group_names[g] for g in split.groups] == [["LoL", "WoL", "LoW", "WoW"][i % 4] for i in numbers]
    assert read("waterbirds", waterbirds, test_split="val").test.images == data.val.images


def test_both_celeba_layouts_agree(celeba, celeba_kaggle):
    official, kaggle = read("celeba", celeba), read("celeba", celeba_kaggle)
    assert contents(official) == contents(kaggle)
    assert contents(official)[2] == ([f"{i:06}.jpg" for i in range(17, 25)], [0, 1] * 4, [0, 2, 1, 3] * 2)
    assert official.group_names[1] == "not Attractive, Male"
    assert all(path.is_file() for path in official.test.images + kaggle.test.images)


def header_then(text, change):
    header, *rows = text.splitlines()
    return "\n".join([header, *change(rows)])


SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16 with tabs": lambda text: text.replace(",", "\t").encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "semicolons": lambda text: text.replace(",", ";").encode(),
    "sep line": lambda text: ("sep=;\n" + text.replace(",", ";")).encode(),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n,,\n\n")).encode(),
    "upper-case header": lambda text: (text.partition("\n")[0].upper() + "\n" + text.partition("\n")[2]).encode(),
    "quotes": lambda text: "\n".join('"' + line.replace(",", '","') + '"' for line in text.splitlines()).encode(),
    "spaces": lambda text: text.replace(",", " , ").encode(),
    "empty last column": lambda text: text.replace("\n", ",\n").encode(),
    "decimals": lambda text: text.replace(",1,", ",1.0,").encode(),
    "exponents": lambda text: text.replace(",1,", ",1.00E+00,").encode(),
    "sorted another way": lambda text: header_then(text, reversed).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_spreadsheets_copy_reads_the_same(form, waterbirds, celeba_kaggle):
    for name, root in (("waterbirds", waterbirds), ("celeba", celeba_kaggle)):
        expected = contents(read(name, root))
        for table in root.rglob("*.csv"):
            table.write_bytes(SAVED_AS[form](table.read_text()))
        assert contents(read(name, root)) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "<!DOCTYPE html><html>Quota exceeded</html>", "no header with the columns"),
        (lambda text: "", "no header with the columns"),
        (lambda text: text.splitlines()[0], "has no rows"),
        (lambda text: text.replace(",place,", ",where,"), "no header with the columns img_filename, y, split, place"),
        (lambda text: text.replace("0001.jpg,1,", "0001.jpg,2,"), "line 3: y is '2', but must be one of 0, 1"),
        (lambda text: text.replace("0001.jpg,1,", "0001.jpg,,"), "line 3: y is empty"),
        (lambda text: text + "25,cut.jpg,1", "line 26: expected 6 values, found 3"),
        (lambda text: text + text.splitlines()[1], "line 26: .* is already on line 2"),
    ],
)
def test_a_broken_table_is_named(change, message, waterbirds):
    table = metadata(waterbirds)
    table.write_text(change(table.read_text()))
    with pytest.raises(UserError, match=message):
        read("waterbirds", waterbirds)


@pytest.mark.parametrize("name", ["list_attr_celeba.txt", "list_eval_partition.txt"])
def test_celebas_failed_downloads_are_named(name, celeba):
    (celeba / name).write_text("".join((celeba / name).read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(UserError, match=f"{name} has no row for 000024.jpg"):
        read("celeba", celeba)
    (celeba / name).write_text("\n<html><head><title>Quota exceeded</title></head></html>")
    with pytest.raises(UserError, match=name):
        read("celeba", celeba)


def test_a_celeba_header_that_does_not_match_its_rows_is_refused(celeba):
    table, expected = celeba / "list_attr_celeba.txt", contents(read("celeba", celeba))
    table.write_text(table.read_text().replace("5_o_Clock_Shadow", "File_Name 5_o_Clock_Shadow"))
    assert contents(read("celeba", celeba)) == expected
    table.write_text(table.read_text().replace("File_Name 5_o_Clock_Shadow", "5_o_Clock Shadow"))
    with pytest.raises(UserError, match="line 3: expected 7 values, found 6"):
        read("celeba", celeba)


def test_stray_files_and_upper_case_change_nothing(folder):
    recipe = load_recipe("folder", {"data": str(folder), "image_size": 8})
    expected = load_data(recipe, CPU)
    for stray in ("train/.DS_Store", "train/notes.txt", "train/cat/Thumbs.db", "train/cat/._0.png", "val/dog/a.xml"):
        (folder / stray).write_text("not an image")
    for hidden in (".ipynb_checkpoints", "__MACOSX", "cat/.thumbnails"):
        shutil.copytree(folder / "val/dog", folder / "train" / hidden)
    (folder / "train/dog/1.png").rename(folder / "train/dog/1.PNG")
    (folder / "train").rename(folder / "Train")
    actual = load_data(recipe, CPU)
    assert all(actual.fingerprint(test=test) == expected.fingerprint(test=test) for test in (False, True))
    assert torch.equal(actual.train.images, expected.train.images)
    assert actual.train.labels.tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize("size", [8, 96], ids=["kept in memory", "read at each step"])
def test_missing_and_corrupt_images_are_named_before_training(size, waterbirds, wcl, tmp_path):
    missing, page, cut = (next(waterbirds.rglob(f"*_000{i}.jpg")) for i in (1, 2, 3))
    missing.unlink()
    page.write_text("<html></html>")
    cut.write_bytes(cut.read_bytes()[:-100])
    error = wcl(
        "train", "waterbirds", "--data", waterbirds, "--image-size", size, "--out", tmp_path / "run", fails=True
    )
    assert f"{missing} is missing" in error
    assert f"{page} is not a readable image" in error
    assert f"{cut} is not a readable image" in error
    assert not (tmp_path / "run").exists()


def test_bad_folders_are_named(folder):
    (folder / "val/cat").rename(folder / "val/cats")
    with pytest.raises(UserError, match=r"has classes that .* lacks: cats"):
        read("folder", folder)
    (folder / "train/cats").mkdir()
    with pytest.raises(UserError, match="cats holds no images"):
        read("folder", folder)
    shutil.rmtree(folder / "val")
    with pytest.raises(UserError, match="no val or test folder"):
        read("folder", folder)
    with pytest.raises(UserError, match="holds no train"):
        read("simclr-imagenet", folder / "train")
    with pytest.raises(UserError, match="cats holds no images"):
        read("folder", folder / "train/cats")


def test_a_class_list_picks_from_imagenet_in_any_order(imagenet, tmp_path):
    listing = tmp_path / "classes.txt"
    listing.write_bytes("n02869837 bonnet, poke bonnet\r\n\r\nN01749939\r\n".encode("utf-8-sig"))
    data = read("imagenet100", imagenet, classes=str(listing), class_count=2)
    assert data.class_names == ["n01749939", "n02869837"]
    assert [path.parent.name for path in data.train.images] == [data.class_names[y] for y in data.train.labels]
    assert (len(data.train), len(data.test)) == (6, 2)
    with pytest.raises(UserError, match="for 100 classes, but the data has 3"):
        read("imagenet100", imagenet)
    listing.write_text("n02869837\nn00000001\n")
    with pytest.raises(UserError, match="lacks: n00000001"):
        read("imagenet100", imagenet, classes=str(listing))


def test_kaggles_flat_imagenet_reads_like_class_folders(imagenet, tmp_path):
    expected = contents(read("simclr-imagenet", imagenet))
    inner = tmp_path / "kaggle/ILSVRC/Data/CLS-LOC"
    shutil.copytree(imagenet / "train", inner / "train")
    (inner / "val").mkdir()
    lines = ["ImageId,PredictionString"]
    for image in imagenet.glob("val/*/*"):
        shutil.copy(image, inner / "val")
        lines.append(f"{image.stem},{image.parent.name} 1 2 3 4 {image.parent.name} 5 6 7 8 ")
    with pytest.raises(UserError, match=r"no LOC_val_solution\.csv"):
        read("simclr-imagenet", tmp_path / "kaggle")
    (tmp_path / "kaggle/LOC_val_solution.csv").write_text("\n".join(lines))
    assert contents(read("simclr-imagenet", tmp_path / "kaggle")) == expected
    assert contents(read("simclr-imagenet", inner)) == expected


def test_fashion_mnist_reads_as_torchvision_reads_it(fashion_mnist, tmp_path):
    raw = tmp_path / "torchvision/FashionMNIST/raw"
    raw.mkdir(parents=True)
    for packed in fashion_mnist.iterdir():
        (raw / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    ours, theirs = (read("fashion-mnist", root, download=False) for root in (fashion_mnist, raw.parents[1]))
    assert torch.equal(ours.train.images, theirs.train.images)
    assert all(ours.fingerprint(test=test) == theirs.fingerprint(test=test) for test in (False, True))
    (fashion_mnist / "t10k-labels-idx1-ubyte.gz").write_text("<html></html>")
    with pytest.raises(UserError, match=r"t10k-labels-idx1-ubyte\.gz is not an IDX file"):
        read("fashion-mnist", fashion_mnist)


def test_stl10_pretrains_on_its_unlabelled_images_too(stl10):
    data = read("stl10", stl10, download=False)
    assert (len(data.train), len(data.unlabelled)) == (4, 8)


def test_absent_data_is_named(tmp_path):
    with pytest.raises(UserError, match="cifar10 could not be found"):
        read("cifar10", tmp_path, download=False)
    with pytest.raises(UserError, match="needs --data"):
        read("celeba", "")


def test_digit_backgrounds_follow_the_class_in_training_only():
    data = read("digits", "")
    for split, agreement in ((data.train, 0.95), (data.test, 0.5)):
        _, green, blue = split.images.float().mean((2, 3)).T
        assert torch.equal(split.groups, 2 * split.labels + (blue > green))
        assert ((blue > green) == split.labels).float().mean() == pytest.approx(agreement, abs=0.002)


def test_cifar_objects_stand_on_a_photograph_that_follows_their_class(cifar_folders):
    data = read("cifar10-backgrounds", cifar_folders)
    assert dict(zip(data.group_names, data.group_sizes(data.train), strict=True)) == {
        "vehicle on temple": 38,
        "vehicle on flower": 2,
        "animal on temple": 3,
        "animal on flower": 57,
    }
    assert data.group_sizes(data.test) == [4, 4, 6, 6]
    for split in (data.train, data.test):
        objects = split.images[:, :, 5:27, 5:27].flatten(1)
        assert torch.equal(objects.amin(1), objects.amax(1))
        assert split.labels.tolist() == [int(2 <= shade // 20 <= 7) for shade in objects[:, 0].tolist()]
    blue = data.train.images[:, 2, :5].float().mean((1, 2))  # the temple stands against a pale sky
    on_flower = data.attributes(data.train) == 1
    assert blue[~on_flower].mean() > blue[on_flower].mean() + 30
    assert torch.equal(read("cifar10-backgrounds", cifar_folders, seed=1).train.images, data.train.images)


def test_cifar_as_torchvision_keeps_it_gives_the_same_images(cifar_folders, monkeypatch, tmp_path):
    base = tmp_path / "root" / datasets.CIFAR10.base_folder
    for split in ("train", "test"):
        paths = sorted(cifar_folders.glob(f"{split}/*/*"), key=lambda path: path.name)  # the classes take turns
        rows = np.stack([np.asarray(Image.open(path).convert("RGB")).transpose(2, 0, 1).ravel() for path in paths])
        batch = pickle.dumps({"data": rows, "labels": [CIFAR_CLASSES.index(path.parent.name) for path in paths]})
        monkeypatch.setattr(datasets.CIFAR10, f"{split}_list", [write_checked(base / split, batch)])
    _, md5 = write_checked(base / "batches.meta", pickle.dumps({"label_names": CIFAR_CLASSES}))
    monkeypatch.setitem(datasets.CIFAR10.meta, "md5", md5)
    expected = read("cifar10-backgrounds", cifar_folders)
    actual = read("cifar10-backgrounds", base.parent, download=False)
    assert torch.equal(actual.train.images, expected.train.images)
    assert torch.equal(actual.test.images, expected.test.images)


def test_other_classes_are_not_cifar(folder):
    with pytest.raises(UserError, match="is not CIFAR-10: it lacks the classes airplane, automobile"):
        read("cifar10-backgrounds", folder)
