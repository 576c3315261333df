"""What examples/fine_tune.py saves is what examples/generate.py reads."""

import jax
import numpy as np
from tokenizers import Tokenizer


def test_a_saved_model_has_its_adapters_and_the_prompt_of_its_training(tmp_path):
    import generate
    import llama
    from post_training import base, export, model

    random = np.random.default_rng(0)
    policy = model.Policy(base.TINY, base.random_weights(random), seed=0)
    policy = jax.tree.map(lambda x: x + random.normal(0, 0.05, x.shape).astype(np.float32), policy)
    tiny = base.Base(policy, lambda text: list(text.encode()), str, "Q: {}\n", end=0)
    export.save(tiny, policy, 'Is it "{{ flu }}"?', tmp_path)

    text, end = generate.chat_prompt(generate.find_model(str(tmp_path)), "café")
    tokenizer = Tokenizer.from_file(tmp_path / "tokenizer.json").compile()
    ids = np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int32)
    assert ids.tolist() == list('Q: café Is it "{{ flu }}"?\n'.encode()) and tokenizer.token_to_id(end) == 0

    shape, weights = llama.load(tmp_path, llama.Style("float32"))
    logits, _ = jax.jit(shape.logits)(weights, ids, 0, shape.empty_caches(len(ids)))
    expected = model.score(policy, model.Batch(ids[None], np.array([[[7]]], np.int32)))
    np.testing.assert_allclose(jax.nn.log_softmax(logits)[0, 7], expected.item(), atol=1e-4)
