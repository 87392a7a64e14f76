"""The batched augmentations against torchvision's, and the order and sharding of the data."""

import pytest
import torch
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

from wcl_train.data import augment, load_data
from wcl_train.data.pipeline import Pipeline
from wcl_train.recipe import Recipe
from wcl_train.recipe_files import load_recipe
from wcl_train.support.world import World

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("ours", "theirs", "values"),
    [
        (augment.brightness, tv.adjust_brightness, [0.2, 1.0, 1.8]),
        (augment.contrast, tv.adjust_contrast, [0.2, 1.0, 1.8]),
        (augment.saturation, tv.adjust_saturation, [0.2, 1.0, 1.8]),
        (augment.shift_hue, tv.adjust_hue, [-0.5, 0.0, 0.13]),
        (augment.blur, lambda image, sigma: tv.gaussian_blur(image, [5, 5], [sigma]), [0.1, 0.7, 2.0]),
    ],
)
def test_each_image_gets_torchvisions_result_for_its_own_draw(ours, theirs, values):
    images = torch.rand(3, 3, 48, 48, generator=torch.Generator().manual_seed(0))
    images[:, :, 0] = 0.5  # grey has no hue
    expected = torch.stack([theirs(image, value) for image, value in zip(images, values, strict=True)])
    # torchvision's red luma weight is 0.2989, not 0.299.
    torch.testing.assert_close(ours(images, torch.tensor(values).view(3, 1, 1, 1)), expected, rtol=0, atol=1e-4)


def test_crops_are_distributed_like_torchvisions():
    torch.manual_seed(0)
    ramp = (torch.arange(100) + 0.5) / 100
    image = torch.stack([ramp.expand(100, 100), ramp[:, None].expand(100, 100)])
    crops = augment.crop_and_rotate(image.expand(3000, -1, -1, -1), 2, 0.08, 0)
    width, height = 2 * (crops[:, 0, 0, 1] - crops[:, 0, 0, 0]), 2 * (crops[:, 1, 1, 0] - crops[:, 1, 0, 0])
    ours = torch.stack([crops[:, 0, 0, 0] - width / 4, width * height, width / height], 1)
    draws = [v2.RandomResizedCrop(2).make_params([image]) for _ in range(3000)]
    theirs = torch.tensor([[d["left"] / 100, d["width"] * d["height"] / 1e4, d["width"] / d["height"]] for d in draws])
    levels = torch.tensor([0.1, 0.5, 0.9])
    torch.testing.assert_close(ours.quantile(levels, 0), theirs.quantile(levels, 0), rtol=0, atol=0.03)


@pytest.mark.parametrize(
    ("keys", "share"),
    [({}, 0.0), ({"flip": True}, 0.5), ({"grey": 0.2}, 0.2), ({"color_strength": 1.0}, 0.8)],
)
def test_each_augmentation_changes_its_share_of_a_batch(keys, share):
    torch.manual_seed(0)
    images = torch.randint(256, (1, 3, 8, 8), dtype=torch.uint8).expand(2000, -1, -1, -1)
    views = augment.augment(images, Recipe(**{"image_size": 8, "flip": False} | keys), cropped=True)
    assert (views != images).flatten(1).any(1).float().mean() == pytest.approx(share, abs=0.03)


def test_ranks_share_out_each_batch_and_an_epoch_repeats_no_image():
    recipe = load_recipe("digits", {"batch_size": 100})
    data = load_data(recipe, World(CPU))
    whole = list(Pipeline(recipe, data, World(CPU)).rows(0, 13))
    shares = [Pipeline(recipe, data, World(CPU, rank, 3)).rows(0, 13) for rank in range(3)]
    for rows, *parts in zip(whole, *shares, strict=True):
        assert sorted(torch.cat(parts).tolist()) == sorted(rows.tolist())
    assert len(torch.cat(whole[:12]).unique()) == 1200
    assert not torch.equal(whole[0], whole[12])


def test_batches_from_files_depend_on_neither_the_workers_nor_the_first_step(folder, monkeypatch):
    def batches(start, workers):
        recipe = load_recipe("folder", {"data": str(folder), "image_size": 72, "batch_size": 4, "workers": workers})
        return [batch.views for batch in Pipeline(recipe, load_data(recipe, World(CPU)), World(CPU)).batches(start, 3)]

    from_start = batches(0, workers=0)
    monkeypatch.setattr("wcl_train.data.pipeline.WORKER_BATCH", 3)
    resumed = batches(1, workers=1)
    assert torch.equal(torch.stack(from_start[1:]), torch.stack(resumed))
    assert not torch.equal(*from_start[0].chunk(2))


@pytest.mark.parametrize("size", [16, 72], ids=["memory", "files"])
def test_the_two_views_of_an_image_are_half_a_batch_apart(size, folder):
    plain = {"crop_scale": 1.0, "flip": False, "color_strength": 0.0, "grey": 0.0, "blur": 0.0}
    for path in folder.glob("train/*/*"):
        shade = 20 * int(path.stem) + 100 * (path.parent.name == "dog")
        tv.to_pil_image(torch.full((3, 16, 16), shade, dtype=torch.uint8)).save(path)
    recipe = load_recipe("folder", {"data": str(folder), "image_size": size, "batch_size": 8, "workers": 0} | plain)
    (batch,) = Pipeline(recipe, load_data(recipe, World(CPU)), World(CPU)).batches(0, 1)
    first, second = batch.views[:, 0, 0, 0].chunk(2)
    assert torch.equal(first, second)
    assert len(first.unique()) == 8
    assert torch.equal(batch.labels, (first >= 100).long())
