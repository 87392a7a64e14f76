"""Values and helpers that the trainer's fixtures and tests share."""

import csv
import hashlib

import numpy as np
from PIL import Image

TINY = ["--model", "mlp", "--image-size", 8, "--batch-size", 4, "--epochs", 1, "--probe-epochs", 2]
LABELS, ATTRIBUTES = ["café", "thé", "œuf"], ["forêt", "mer", "rue"]
CIFAR_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


def write_image(path, seed, size=(20, 16)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8)).save(path)


def write_checked(path, content):
    """Returns the [name, md5] entry that makes torchvision accept the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return [path.name, hashlib.md5(content).hexdigest()]


def read_csv(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
