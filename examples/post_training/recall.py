"""Holds out some texts of each label, and reports how many of them a model finds."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import numpy as np

from post_training.labelled import Example


def split(
    examples: Sequence[Example], most: int, random: np.random.Generator
) -> tuple[list[Example], list[Example]]:
    """Holds out half of each label's distinct texts, but at most `most`. No copy of them is trained on."""
    texts = collections.defaultdict[str, list[Example]](list)
    for example in dict.fromkeys(examples):
        texts[example.label].append(example)
    held_out = [
        own[i] for own in texts.values() for i in random.permutation(len(own))[: min(len(own) // 2, most)]
    ]
    unseen = {example.text for example in held_out}
    return [example for example in examples if example.text not in unseen], held_out


def recalls(held_out: Sequence[Example], predicted: Sequence[str]) -> dict[str, float]:
    hits = collections.defaultdict[str, list[bool]](list)
    for example, label in zip(held_out, predicted):
        hits[example.label].append(label == example.label)
    return {label: float(np.mean(own)) for label, own in hits.items()}


def report(
    counts: collections.Counter[str], held_out: Sequence[Example], before: Sequence[str], after: Sequence[str]
) -> list[float]:
    """Prints a row for each label, the commonest first. Gives the accuracy before and after."""
    columns, width = [recalls(held_out, before), recalls(held_out, after)], max(24, *map(len, counts))
    print(f"\n{'Recall':{width}}  texts  held out  before  after")
    for label, count in counts.most_common():
        answers = [answer for example, answer in zip(held_out, after) if example.label == label]
        row = f"{label:{width}}  {count:5}  {len(answers):8}"
        if not answers:
            print(f"{row}  too few texts to measure")
            continue
        old, new = (column[label] for column in columns)
        verdict = "COLLAPSED" if new <= old / 2 and old else "never found" if not new else ""
        if verdict:
            mistaken = collections.Counter(answer for answer in answers if answer != label)
            verdict += f", taken for {mistaken.most_common(1)[0][0]}"
        print(f"{row}  {old:6.2f}  {new:5.2f}  {verdict}".rstrip())
    # The held-out texts favour rare labels, so accuracy weighs each label as the whole file does.
    weights = [counts[label] for label in columns[0]]
    means, accuracy = (
        [float(np.average(list(c.values()), weights=w)) for c in columns] for w in (None, weights)
    )
    for name, (old, new) in {"Mean of the labels": means, "Accuracy": accuracy}.items():
        print(f"{name:{width + 17}}  {old:6.2f}  {new:5.2f}")
    return accuracy
