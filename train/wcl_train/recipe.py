"""Every setting of a run. A key has the same name in a TOML file and, with dashes, on the command line."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from wcl_train.errors import UserError

DATASETS = (
    "table",
    "folder",
    "imagenet",
    "waterbirds",
    "celeba",
    "cifar10",
    "cifar100",
    "cifar10-backgrounds",
    "cifar10-tinted",
    "stl10",
    "fashion-mnist",
    "digits",
)
REDRAWN = ("digits", "cifar10-tinted")  # the data sets that `data_seed` and `agreement` make anew
METHODS = (
    "wcl",
    "dcl",
    "hcl",
    "simclr",
    "nt-logistic",
    "margin-triplet",
    "supervised",
    "constant-weight",
    "oracle-weight",
    "reversed-weight",
    "guide-weight",
    "attribute-oracle",
)
TWO_ENCODERS = ("wcl", "reversed-weight", "guide-weight")  # the methods that also train a biased encoder
MODELS = ("resnet18", "resnet50", "convnet", "mlp")
TIMM = "timm:"  # starts the name of a model from timm
# Larger values only overflow inside PyTorch.
RATE, WIDTH = "(0, 1e6]", "[0, 1e6]"


def key(default: Any, doc: str, allowed: str | tuple[str, ...] | None = None, *, free: bool = False) -> Any:
    """Declare a key. `allowed` is an interval or the choices. A `free` key may change when a run resumes."""
    return field(default=default, metadata={"doc": doc, "allowed": allowed, "free": free})


@dataclass(frozen=True)
class Recipe:
    # Data
    dataset: str = key("folder", "reader for the data", DATASETS)
    data: str = key("", "folder or table that holds the data", free=True)
    classes: str = key("", "file that lists the class folders to keep", free=True)
    class_count: int = key(0, "number of classes the data must have; 0 accepts any", "[0, inf)")
    target: str = key("Attractive", "CelebA attribute to predict")
    attribute: str = key("Male", "CelebA attribute that splits each class into groups")
    agreement: float = key(0.95, "share of a made-up data set's backgrounds that follow the class", "[0, 1]")
    data_seed: int = key(0, f"seed of the colours in {' and '.join(REDRAWN)}", "[0, 4294967296)")
    test_split: str = key("test", "split that the probe is scored on", ("test", "val", "tuning"), free=True)
    test_share: float = key(0.2, "share of each group for testing, if a table has no split column", "(0, 1)", free=True)
    val_share: float = key(0.1, "the same for validation", "[0, 1)", free=True)
    split_seed: int = key(0, "seed of that split, and of the test digits", "[0, 4294967296)", free=True)
    split_by: str = key("", "column, such as a patient, whose rows stay in one split, or none", free=True)
    detect_split: bool = key(True, "look for a split under names other than split and train", free=True)
    score_trained_images: bool = key(False, "also score the test images that the encoder was trained on", free=True)
    black_level: float = key(0.0, "pixel value that is black in images of more than 8 bits", "(-inf, inf)", free=True)
    white_level: float = key(0.0, "the value that is white; 0 takes them as 16-bit images", "(-inf, inf)", free=True)
    download: bool = key(True, "let torchvision download a missing data set", free=True)
    check_images: bool = key(True, "decode every image file before training; scoring always does", free=True)
    # Augmentation
    image_size: int = key(224, "side of the images, in training and evaluation", "[4, 16384]")
    crop_scale: float = key(0.08, "least share of the area that a random crop keeps", "(0, 1]")
    flip: bool = key(True, "mirror half of the views")
    rotation: float = key(0.0, "largest random rotation, in degrees", "[0, 180]")
    color_strength: float = key(0.0, "SimCLR's s: jitter of 0.8 s (hue 0.2 s) on 80 percent of the views", "[0, 2.5]")
    grey: float = key(0.0, "probability of dropping the colour", "[0, 1]")
    blur: float = key(0.0, "probability of a Gaussian blur", "[0, 1]")
    noise: float = key(0.0, "standard deviation of Gaussian noise on pixels that run from 0 to 1", "[0, 1]")
    auto_augment: str = key("none", "AutoAugment policy", ("none", "imagenet", "cifar10"))
    # Model
    model: str = key("resnet18", f"encoder: {', '.join(MODELS)} or {TIMM}NAME")
    small_stem: bool = key(False, "give a ResNet a 3×3 stem without max-pool")
    pretrained: bool = key(False, "start a ResNet or a timm model from trained weights")
    weights: str = key("torchvision", "source of those weights, if not the model's library: hf:OWNER/MODEL or a file")
    frozen_stages: int = key(0, "first stages of a pretrained encoder that do not train, counting its stem", "[0, inf)")
    feature_dim: int = key(0, "width of a linear layer that ends the encoder; 0 for none", WIDTH)
    head_hidden: int = key(512, "hidden width of the projection head; 0 for none", WIDTH)
    embedding_dim: int = key(128, "width that the loss sees; 0, with head_hidden 0, for no head", "[0, 4096]")
    # Loss
    method: str = key("wcl", "training objective", METHODS)
    temperature: float = key(0.5, "temperature", "(0, inf)")
    tau_plus: float = key(0.1, "class prior τ⁺ of the debiased losses", "[0, 1)")
    beta: float = key(1.0, "HCL's hardness", "[0, inf)")
    difficulty: str = key("similarity", "WCL's difficulty score", ("similarity", "distance"))
    bias_negatives: str = key("sum", "how the bias-amplifying loss pools negatives", ("sum", "mean"))
    negative_weight: float = key(1.5, "weight of every negative in the constant-weight control", "(0, inf)")
    weight_strength: float = key(4.0, "k of reversed-weight, guide-weight and attribute-oracle", "(0, 50]")
    margin: float = key(0.4, "margin of the triplet loss", "[0, inf)")
    mining: str = key("all", "negatives of nt-logistic and margin-triplet", ("all", "semi_hard"))
    backend: str = key("auto", "back end of the loss", ("auto", "triton", "torch", "reference"), free=True)
    precision: str = key("auto", "precision of the loss", ("auto", "fast", "exact"))
    # Optimisation
    epochs: int = key(100, "passes over the data; 0 keeps the encoder untrained", "[0, inf)")
    max_steps: int = key(0, "stop after this many steps; 0 for no limit", "[0, inf)")
    batch_size: int = key(256, "pairs in a step, over all ranks", "[2, inf)")
    micro_batch: int = key(0, "most images in a forward pass, by gradient caching; 0 for off", "[0, inf)", free=True)
    stack_views: bool = key(False, "send both views through one forward pass, so that batch norm mixes them")
    optimizer: str = key("adam", "optimiser", ("adam", "sgd", "lars"))
    dcl_optimizer: str = key("shared", "authors gives the dcl method plain SGD at 0.001", ("shared", "authors"))
    lr: float = key(1e-3, "learning rate", RATE)
    biased_lr: float = key(1e-3, "learning rate of the biased encoder", RATE)
    scale_lr: bool = key(False, "multiply both learning rates by batch_size / 256")
    momentum: float = key(0.9, "momentum of SGD and LARS", "[0, 1)")
    weight_decay: float = key(1e-6, "weight decay", "[0, 1e6]")
    schedule: str = key("constant", "learning rate after the warm-up", ("constant", "step", "cosine"))
    warmup_epochs: int = key(0, "epochs of linear warm-up", "[0, inf)")
    drop_epoch: int = key(350, "epoch at which the step schedule drops tenfold", "[0, inf)")
    amp: str = key("auto", "mixed precision; auto is on for CUDA only", ("auto", "off", "bf16", "fp16"))
    seed: int = key(0, "seed of the weights, the order of the data and the augmentations", "[0, 4294967296)")
    # Evaluation
    knn_every: int = key(10, "epochs between runs of the kNN monitor; 0 for off", "[0, inf)", free=True)
    probe_optimizer: str = key("adam", "optimiser of the linear probe", ("adam", "sgd", "lbfgs"), free=True)
    probe_lr: float = key(1e-3, "learning rate of an Adam or SGD probe", RATE, free=True)
    probe_weight_decay: float = key(1e-6, "its weight decay", "[0, 1e6]", free=True)
    probe_epochs: int = key(100, "epochs of the probe, or iterations of L-BFGS", "[1, inf)", free=True)
    probe_standardize: bool = key(False, "give each feature zero mean and unit variance before the probe", free=True)
    # Machine
    device: str = key("auto", "device; auto is CUDA where there is one", ("auto", "cpu", "cuda"), free=True)
    workers: int = key(-1, "processes a rank that decode image files; -1 picks by core count", "[-1, inf)", free=True)
    log_every: int = key(50, "steps between reads of the loss from the device", "[1, inf)", free=True)
    checkpoint_seconds: float = key(300.0, "least time between checkpoints", "[0, inf)", free=True)

    def __post_init__(self) -> None:
        for name in KEYS:
            _check(name, getattr(self, name))
        if self.model not in MODELS and not self.model.startswith(TIMM):
            raise UserError(f"model must be one of {', '.join(MODELS)} or {TIMM}NAME, not {self.model!r}")
        if self.pretrained and not self.model.startswith(("resnet", TIMM)):
            raise UserError(f"pretrained weights need a ResNet or a timm model, not {self.model}; add --no-pretrained")
        if self.small_stem and not self.model.startswith("resnet"):
            raise UserError(f"small_stem needs resnet18 or resnet50, not {self.model}; add --no-small-stem")
        if self.frozen_stages and not self.pretrained:
            raise UserError("frozen_stages would freeze random weights; add --pretrained, or --frozen-stages 0")
        if self.pretrained and self.small_stem and self.weights == "torchvision":
            raise UserError("torchvision's pretrained weights have a 7×7 stem; add --no-small-stem")
        if self.weights != "torchvision" and not self.pretrained:
            raise UserError(f"weights = {self.weights!r} has no effect without pretrained; add --pretrained")
        if self.classes and self.dataset not in ("folder", "imagenet"):
            raise UserError(f"classes applies to the folder and imagenet data sets, not to {self.dataset!r}")
        if self.subject_column and self.dataset != "table":
            raise UserError(
                f"split_by names a column of your own table, and the {self.dataset} data set has none; "
                "list the images in a table, or give --split-by ''"
            )
        if self.agreement != Recipe.agreement and self.dataset not in (*REDRAWN, "cifar10-backgrounds"):
            raise UserError(f"agreement applies to data sets whose backgrounds wcl makes, not to {self.dataset!r}")
        if self.data_seed and self.dataset not in REDRAWN:
            raise UserError(f"data_seed applies to {' and '.join(REDRAWN)}, not to {self.dataset!r}")
        if self.test_share + self.val_share >= 1:
            raise UserError(f"test_share {self.test_share} and val_share {self.val_share} leave nothing to train on")
        if (self.black_level or self.white_level) and self.white_level <= self.black_level:
            raise UserError(f"white_level is {self.white_level}, but must be above black_level, {self.black_level}")
        if 0 < self.micro_batch < 4:
            raise UserError(f"micro_batch is {self.micro_batch}; batch norm needs it to be at least 4, or 0 for off")

    @property
    def subject_column(self) -> str:
        """The column that `split_by` names, or nothing."""
        return "" if self.split_by.lower() == "none" else self.split_by

    @property
    def is_public(self) -> bool:
        """Whether the data is a public set, with a protocol to keep."""
        return self.dataset not in ("table", "folder")

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> "Recipe":
        for name in values:
            if name not in KEYS:
                close = get_close_matches(name.lower().replace("-", "_"), KEYS, n=1)
                hint = f"did you mean {close[0]!r}?" if close else "`wcl train --help` lists the keys"
                raise UserError(f"unknown key {name!r}; {hint}")
        return cls(**values)


KEYS = {entry.name: entry for entry in fields(Recipe)}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


def _check(name: str, value: Any) -> None:
    kind: Any = type(KEYS[name].default)
    allowed = KEYS[name].metadata["allowed"]
    if type(value) is not kind and not (kind is float and type(value) is int):
        raise UserError(f"{name} must be {_KINDS[kind]}, not {value!r}")
    if isinstance(allowed, tuple) and value not in allowed:
        raise UserError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
    if isinstance(allowed, str):
        low, high = (float(end) for end in allowed[1:-1].split(","))
        on_open_end = (value == low and allowed[0] == "(") or (value == high and allowed[-1] == ")")
        if not low <= value <= high or on_open_end:
            raise UserError(f"{name} must lie in {allowed}, not {value!r}")
