"""Recipe files and the checks on their keys."""

import re
import shlex
from pathlib import Path

import pytest

from wcl_train.cli import build_parser
from wcl_train.errors import UserError
from wcl_train.recipe import KEYS
from wcl_train.recipe_files import load_recipe


def test_flags_beat_the_file_and_the_file_beats_what_it_extends(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_bytes('extends = "cifar100"\r\nepochs = 7\r\nlr = 1\r\ndata = "images"\r\n'.encode("utf-8-sig"))
    recipe = load_recipe(str(path), {"lr": 0.25})
    assert (recipe.model, recipe.tau_plus, recipe.epochs, recipe.lr) == ("resnet50", 0.05, 7, 0.25)
    assert recipe.data == str(tmp_path / "images")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("temprature = 0.1", "unknown key 'temprature'; did you mean 'temperature'?"),
        ("batch-size = 8", "did you mean 'batch_size'?"),
        ("[training]\nepochs = 1", "unknown key 'training'"),
        ("epochs = 1.5", "epochs must be a whole number, not 1.5"),
        ("epochs = true", "epochs must be a whole number, not True"),
        ('flip = "no"', "flip must be true or false, not 'no'"),
        ("temperature = 0", "temperature must lie in (0, inf), not 0"),
        ("tau_plus = 1.0", "tau_plus must lie in [0, 1), not 1.0"),
        ("lr = nan", "lr must lie in (0, 1e6], not nan"),
        ("lr = 1e39", "lr must lie in (0, 1e6], not 1e+39"),
        ("weight_decay = 1e39", "weight_decay must lie in"),
        ("image_size = 9000000000000000000", "image_size must lie in"),
        ('model = "vit"', "model must be one of resnet18, resnet50, convnet, mlp or timm:NAME"),
        ('model = "timm:resnet18"\nsmall_stem = true', "small_stem needs resnet18 or resnet50"),
        ("frozen_stages = 1", "would freeze random weights"),
        ("test_share = 0.9", "leave nothing to train on"),
        ("black_level = 5", "must be above black_level"),
        ("agreement = 0.5", "agreement applies to data sets whose backgrounds wcl makes, not to 'folder'"),
        ("data_seed = 1", "data_seed applies to digits and cifar10-tinted"),
        ('method = "moco"', "method must be one of wcl, dcl"),
        ('model = "mlp"\npretrained = true', "need a ResNet"),
        ('weights = "hf:timm/resnet18.a1_in1k"', "has no effect without pretrained"),
        ("epochs = ", "is not valid TOML"),
        ('extends = "mine.toml"', "extends itself"),
        ('extends = "cifar11"', "'cifar11' is neither a file nor a packaged recipe"),
    ],
)
def test_a_wrong_recipe_is_named(text, message, tmp_path):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(UserError, match=re.escape(message)):
        load_recipe(str(tmp_path / "mine.toml"))


def test_the_help_gives_each_keys_default_and_marks_those_that_may_change(capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["train", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert [name for name in KEYS if f"--{name.replace('_', '-')}" not in text] == []
    assert "over all ranks [256] --micro-batch" in text and "0 for off [0] * --stack-views" in text


def test_the_manuals_commands_parse():
    pages = "".join(page.read_text("utf-8") for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    commands = re.findall(r"^wcl (.*)", pages.replace("\\\n", ""), re.MULTILINE)
    assert len(commands) > 5
    for command in commands:
        assert build_parser().parse_args(shlex.split(command, comments=True)).command
