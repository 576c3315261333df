"""Fine-tunes a language model with LoRA to label texts, and shows what that breaks.

python examples/fine_tune.py [--full] [--compare] [--data notes.csv] [--balance]

Without --data it uses invented clinical notes, generated from model-written phrases.
"""

from __future__ import annotations

import argparse
import collections
import io
import sys
from pathlib import Path

import numpy as np

import beside_stock
from post_training import base, export, labelled, recall, reference, session
from post_training.model import PAD, Batch, Policy, mean_loss, padded, score, score_answers
from post_training.trainer import Trainer

NOTES, PROSE = (Path(base.__file__).with_name(f"invented_{name}") for name in ("notes.csv", "prose.txt"))
ROWS = 8
LABELS_AT_ONCE = 16


def parse() -> argparse.Namespace:
    parser = session.parser(__doc__)
    parser.add_argument("--data", type=Path, default=NOTES, help="texts and labels, as CSV, TSV or JSONL")
    parser.add_argument("--text-column", default="text")
    parser.add_argument("--label-column", default="label")
    parser.add_argument("--encoding", help="of the data, if it is not Unicode")
    parser.add_argument("--question", help="what the model is asked after each text")
    parser.add_argument("--general", type=Path, default=PROSE, help="general text, a paragraph on each line")
    parser.add_argument("--max-tokens", type=session.positive, default=128, help="texts are cut to this")
    parser.add_argument("--held-out", type=session.positive, default=10, help="the most texts for a label")
    parser.add_argument("--balance", action="store_true", help="train on every label equally often")
    parser.add_argument("--save", type=Path, help="a folder for generate.py's --model")
    return parser.parse_args()


def read(options: argparse.Namespace) -> tuple[list[labelled.Example], list[str]]:
    path = options.data
    try:
        examples = labelled.load(path, options.text_column, options.label_column, options.encoding)
        lines = labelled.read_text(path := options.general, remedy="Save it in UTF-8.").splitlines()
        if not (paragraphs := [line for line in lines if len(line.split()) > 1 and line[0] != "#"]):
            raise labelled.BadFile("it has no paragraphs.")
        if path := options.save:
            path.mkdir(parents=True, exist_ok=True)
    except (labelled.BadFile, OSError) as error:
        sys.exit(f"Cannot use {path}: {error}")
    return examples, paragraphs


def predict(policy: Policy, prompts: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """For each prompt, the index of the likeliest answer."""
    parts = np.array_split(answers, -(-len(answers) // LABELS_AT_ONCE))
    batches = [Batch(prompts, np.tile(part, (len(prompts), 1, 1))) for part in parts]
    return np.asarray(np.hstack([score_answers(policy, batch) for batch in batches]).argmax(axis=1))


def main() -> None:
    options = parse()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may hold letters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    examples, paragraphs = read(options)
    random = np.random.default_rng(options.seed)
    training, held_out = recall.split(examples, options.held_out, random)
    if not held_out or not training:
        sys.exit(
            f"Cannot use {options.data}: it has too few different texts to train on some and test on others."
        )
    beside_stock.require_tenon()
    model = base.smol(options.seed) if options.full else base.tiny(options.seed)
    steps, rate = (options.steps or 60, 5e-4) if options.full else (options.steps or 300, 5e-3)
    invented = options.data == NOTES
    print(
        f"{len(training)} {'invented notes' if invented else 'texts'} to train on, {len(held_out)} held out"
    )

    question = options.question or ("What is the diagnosis?" if invented else "Which label fits?")
    encoded = [model.encode(example.text) for example in training + held_out]
    if cut := sum(len(ids) > options.max_tokens for ids in encoded):
        print(f"{cut} texts are cut to their first {options.max_tokens} tokens; see --max-tokens.")
    prompts = model.prompts([f"{model.decode(ids[: options.max_tokens])} {question}" for ids in encoded])
    counts = collections.Counter(example.label for example in examples)
    labels = sorted(counts)
    answers, targets = model.answers(labels), np.array([labels.index(example.label) for example in training])
    data = Batch(prompts[: len(training)], answers[targets, None])
    prose = padded([model.encode(paragraph)[: max(options.max_tokens, 2)] for paragraph in paragraphs])
    general = Batch(prose[:, :1], prose[:, None, 1:])

    def evaluate(policy: Policy) -> tuple[list[str], float]:
        predicted = [labels[index] for index in predict(policy, prompts[len(training) :], answers)]
        return predicted, -score_answers(policy, general).sum() / np.sum(general.answers != PAD)

    before, general_before = evaluate(model.policy)
    trainer, losses = Trainer(model.policy, mean_loss, rate, steps), []
    shares = 1 / np.bincount(targets)[targets] if options.balance else np.ones(len(targets))
    for rows in random.choice(len(targets), (steps, ROWS), p=shares / shares.sum()):
        losses.append(trainer.step(data.rows(rows)))
        session.progress("loss", losses, steps)
    after, general_after = evaluate(trainer.policy)
    accuracy = recall.report(counts, held_out, before, after)
    print(f"Loss on general text: {general_before:.3f} before, {general_after:.3f} after\n")

    first = data.rows(np.arange(ROWS) % len(targets))
    found = np.asarray(score(trainer.policy, first))
    reference.check("Log-probabilities", trainer.policy, first.prompts[0], first.answers[0], found[0])
    if options.save:
        export.save(model, trainer.policy, question, options.save)
        print(f"Saved. To label a text, run generate.py TEXT --model {options.save} --dtype float32")
    if options.compare:
        session.compare("A step of fine-tuning", session.training, trainer.policy, mean_loss, first)
    if invented and not options.steps and accuracy[1] < 0.7:
        sys.exit("The accuracy should have reached 0.7.")


if __name__ == "__main__":
    main()
