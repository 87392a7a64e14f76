"""The report on the cosines of negative pairs, taken our way and the WCL authors' way, with t-SNE maps."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from sklearn.manifold import TSNE
from torch import Tensor

from wcl_train.errors import UserError
from wcl_train.experiments import plots
from wcl_train.experiments.grids import DCL
from wcl_train.experiments.results import Grid, Report, differences, tabulated
from wcl_train.support.seeding import generator
from wcl_train.training.features import extract

NEGATIVE_PAIRS = 200_000
TSNE_IMAGES = 2000
OURS, AUTHORS = "Embeddings, all pairs", "Features, different groups"


def negative_cosines(embeddings: Tensor, labels: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """The cosines of random pairs of different rows, and whether each pair's labels differ."""
    random, n = generator(seed, "pairs"), len(embeddings)
    first = torch.randint(n, (NEGATIVE_PAIRS,), generator=random)
    second = (first + torch.randint(1, n, (NEGATIVE_PAIRS,), generator=random)) % n
    unit = F.normalize(embeddings)
    cosines = [(unit[i] * unit[j]).sum(1) for i, j in zip(first.split(10_000), second.split(10_000), strict=True)]
    return torch.cat(cosines), labels[first] != labels[second]


def cosines(grid: Grid) -> Report:
    test, shown = grid.data.test, grid.data.test.sample(TSNE_IMAGES)
    if len(test) < 4 or len(test.groups.unique()) < 2:
        raise UserError("the cosine analysis needs four or more test images, from two or more groups")
    columns: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    samples: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    maps = {}
    for cell in grid.cells:
        for seed in grid.seeds:
            network = grid.run(cell, seed).networks(grid.device)[0]["main"]
            ours, other_class = negative_cosines(extract(network, test, grid.base, head=True), test.labels, seed)
            of_features, other_group = negative_cosines(extract(network, test, grid.base), test.groups, seed)
            authors = of_features[other_group]
            statistics = {
                "Median": ours.median(),
                "Mean": ours.mean(),
                "Mean, different classes": ours[other_class].mean(),
                "Mean, same class": ours[~other_class].mean(),
                "Authors' median": authors.median(),
                "Authors' mean": authors.mean(),
            }
            for title, value in statistics.items():
                columns[title][cell.name].append(value.item())
            samples[OURS][cell.name].append(ours)
            samples[AUTHORS][cell.name].append(authors)
            if seed == grid.seeds[0]:
                tsne = TSNE(metric="cosine", perplexity=min(30, (len(shown) - 1) / 3), random_state=0)
                maps[cell.name] = tsne.fit_transform(extract(network, shown, grid.base).numpy())

    figures = [grid.out / "cosines.png", grid.out / "tsne.png"]
    pooled = {title: {name: torch.cat(parts) for name, parts in each.items()} for title, each in samples.items()}
    plots.plot_cosines(pooled, figures[0])
    plots.plot_maps(maps, shown.groups, grid.data.group_names, figures[1])
    note = (
        f"Cosine between the head's embeddings of {NEGATIVE_PAIRS:,} random pairs of test images a seed. The authors' "
        "columns take the encoder's features, and of those pairs the ones from different groups. The supplement "
        "gives no numbers: on CelebA it finds most of WCL's cosines lower than the others'. "
        f"The t-SNE maps show the features of seed {grid.seeds[0]}."
    )
    paired = tabulated("Difference", differences(columns, DCL.name), digits=3, paired=True)
    return Report(tabulated("Method", columns, digits=3), note, figures, paired)
