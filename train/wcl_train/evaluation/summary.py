"""A run's scores in words, beside those from before training."""

from typing import Any

Scores = dict[str, Any]  # of one probe
JUDGED = {"accuracy": "average accuracy", "worst_group_accuracy": "worst-group accuracy"}


def describe(results: dict[str, Any]) -> str:
    before = results["before_training"] or {}
    lines = [] if results["finished"] else [f"The run is not finished; these scores are for step {results['step']}."]
    for name, scores in results["probes"].items():
        title = "Trained classifier" if name == "classifier" else f"{name.capitalize()} probe"
        lines.append(f"{title}: {_accuracies(scores)}")
        if name in before:
            lines.append(f"  before training: {_accuracies(before[name])}")
    lines += [f"Warning: {warning}." for warning in results["warnings"]]
    return "\n".join(filter(None, [*lines, verdict(results)]))


def verdict(results: dict[str, Any]) -> str:
    """Says which scores of the chosen probe training did not raise, and is empty if there are none."""
    if not results["before_training"]:
        return ""
    probe = results["probe"]
    before, after = results["before_training"][probe], results["probes"][probe]
    if all(before[key] == after[key] == 1 for key in JUDGED):
        return f"The {probe} probe scored 100% before training too, so these test images cannot show a gain."
    unhelped = [key for key in JUDGED if after[key] is not None and after[key] <= before[key]]
    if not unhelped:
        return ""
    what = "" if len(unhelped) == len(JUDGED) else f" the {JUDGED[unhelped[0]]}"
    changes = [f"{JUDGED[key]} went from {before[key]:.1%} to {after[key]:.1%}" for key in unhelped]
    return f"Training did not help{what}: the {probe} probe's {', and its '.join(changes)}."


def _accuracies(scores: Scores) -> str:
    average, worst = f"average accuracy {scores['accuracy']:.1%}", scores["worst_group"]
    if worst is None:
        return f"{average}; the worst group is unknown, because a group has no test image"
    size = scores["groups"][worst]["count"]
    return (
        f"{average} ({scores['train_weighted_accuracy']:.1%} by training shares), "
        f"worst-group accuracy {scores['worst_group_accuracy']:.1%} ({worst}, {size:,} images)"
    )
