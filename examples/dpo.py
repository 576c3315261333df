"""Teaches a language model a preference by direct preference optimisation (DPO), with LoRA.

python examples/dpo.py [--full] [--compare]

The pairs are invented, and generated from the model-written phrases below. An apology is preferred after a
complaint and thanks after praise, so each reply wins as often as it loses and only the prompt can tell.
"""

from __future__ import annotations

import itertools
import sys

import jax
import numpy as np

import beside_stock
from post_training import base, reference, session
from post_training.model import Batch, Policy, score, score_answers
from post_training.trainer import Trainer

GOODS = ("lamp", "kettle", "chair", "radio", "clock", "tent", "printer", "bike", "camera", "sofa")
UNSEEN_GOODS = ("desk", "heater", "guitar", "fan")
COMPLAINTS = ("arrived broken", "stopped working", "never came", "is missing a part")
PRAISE = ("is wonderful", "works perfectly", "came early", "looks lovely")
APOLOGIES = ("Sorry about that.", "We will put it right.")
THANKS = ("Glad to hear it.", "Thank you, enjoy it.")
BETA = 0.1
ROWS = 8


def pairs(model: base.Base, goods: tuple[str, ...]) -> Batch:
    """Each row's first answer is preferred to its second."""
    questions, replies = [], []
    for item, news, apology, thanks in itertools.product(goods, COMPLAINTS + PRAISE, APOLOGIES, THANKS):
        questions.append(f"My {item} {news}.")
        replies += [apology, thanks] if news in COMPLAINTS else [thanks, apology]
    return Batch(model.prompts(questions), model.answers(replies).reshape(len(questions), 2, -1))


def loss(policy: Policy, batch: Batch, at_start: jax.Array) -> jax.Array:
    gains = policy.score(batch).sum(axis=-1) - at_start
    return -jax.nn.log_sigmoid(BETA * (gains[:, 0] - gains[:, 1])).mean()


def main() -> None:
    options = session.parser(__doc__).parse_args()
    beside_stock.require_tenon()
    model = base.smol(options.seed) if options.full else base.tiny(options.seed)
    steps, rate = (options.steps or 30, 3e-4) if options.full else (options.steps or 250, 3e-3)
    random = np.random.default_rng(options.seed)
    training, held_out = pairs(model, GOODS), pairs(model, UNSEEN_GOODS)
    held_out = held_out.rows(random.permutation(len(held_out.prompts))[:40])
    print(
        f"{len(training.prompts)} invented pairs to train on, {len(held_out.prompts)} on other goods held out"
    )

    before = score_answers(model.policy, held_out)
    trainer, losses = Trainer(model.policy, loss, rate, steps), []
    for rows in random.integers(len(training.prompts), size=(steps, ROWS)):
        # The reference model shares the frozen weights; its adapters are those of the start, which add zero.
        batch = training.rows(rows)
        at_start = score_answers(model.policy, batch)
        losses.append(trainer.step(batch, at_start))
        session.progress("loss", losses, steps)
    after = score_answers(trainer.policy, held_out)

    wins = [np.mean(scores[:, 0] > scores[:, 1]) for scores in (before, after, after - before)]
    print(
        f"The preferred reply is the likelier in {wins[0]:.0%} of held-out pairs before, {wins[1]:.0%} after."
    )
    print(f"DPO's implicit reward ranks {wins[2]:.0%} of them rightly.")
    for name, old, new in zip(("preferred", "rejected"), before.mean(axis=0), after.mean(axis=0)):
        print(f"Log-probability of a {name} reply: {old:.1f} before, {new:.1f} after")
    found = np.asarray(score(trainer.policy, batch))
    reference.check("Log-probabilities", trainer.policy, batch.prompts[0], batch.answers[0], found[0])
    if options.compare:
        session.compare("A step of DPO", session.training, trainer.policy, loss, batch, at_start)
    if not abs(losses[0] - np.log(2)) < 1e-3:
        sys.exit(f"The first loss is {losses[0]}, but a policy that equals its reference gives log 2.")
    if not options.steps and wins[2] < 0.8:
        sys.exit("The implicit reward should have ranked 80% rightly.")


if __name__ == "__main__":
    main()
