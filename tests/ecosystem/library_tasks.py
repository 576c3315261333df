"""Small real tasks, written as each library's users write them. Each returns a dict of arrays.

Run as a script, it saves the results of the task that is named, for the test to compare with.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np


def flax_classifier():
    """Trains a convolutional network to tell vertical stripes from horizontal ones."""
    import flax.linen as nn
    import optax
    from flax.training.train_state import TrainState

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.max_pool(nn.relu(nn.Conv(8, (3, 3))(x)), (2, 2), (2, 2))
            x = nn.Dropout(0.1, deterministic=False)(nn.LayerNorm()(x))
            return nn.Dense(2)(x.reshape(len(x), -1))

    rng = np.random.default_rng(0)
    labels, stripes = rng.integers(0, 2, 32), np.indices((8, 8, 1))[:2] % 2
    images = (stripes[labels] + rng.normal(size=(32, 8, 8, 1))).astype(np.float32)
    network, key = Network(), jax.random.key(0)
    optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adamw(optax.cosine_decay_schedule(1e-2, 20)))
    state = TrainState.create(apply_fn=network.apply, params=jax.jit(network.init)(key, images), tx=optimiser)

    @jax.jit
    def step(state):
        def loss(parameters):
            logits = state.apply_fn(parameters, images, rngs={"dropout": jax.random.fold_in(key, state.step)})
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        value, gradients = jax.value_and_grad(loss)(state.params)
        return state.apply_gradients(grads=gradients), value

    losses = []
    for _ in range(20):
        state, loss = step(state)
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 4
    return {"losses": losses, "kernel": state.params["params"]["Conv_0"]["kernel"]}


def equinox_sequence_model():
    """Trains a recurrent network with attention to predict the next token."""
    import equinox as eqx

    class Model(eqx.Module):
        embedding: eqx.nn.Embedding
        cell: eqx.nn.GRUCell
        attention: eqx.nn.MultiheadAttention
        head: eqx.nn.Linear

        def __call__(self, tokens):
            inputs = jax.vmap(self.embedding)(tokens)
            _, states = jax.lax.scan(lambda h, x: (self.cell(x, h),) * 2, jnp.zeros(16), inputs)
            mixed = self.attention(states, states, states, mask=jnp.tri(len(tokens), dtype=bool))
            return jax.vmap(self.head)(states + mixed)

    keys = jax.random.split(jax.random.key(0), 4)
    model = Model(
        eqx.nn.Embedding(7, 16, key=keys[0]),
        eqx.nn.GRUCell(16, 16, key=keys[1]),
        eqx.nn.MultiheadAttention(2, 16, key=keys[2]),
        eqx.nn.Linear(16, 7, key=keys[3]),
    )

    def loss(model, tokens):
        tokens = eqx.error_if(tokens, tokens >= 7, "no such token")
        scores = jax.nn.log_softmax(jax.vmap(model)(tokens[:, :-1]))
        return -jnp.take_along_axis(scores, tokens[:, 1:, None], -1).mean()

    @eqx.filter_jit
    def step(model, tokens):
        value, gradients = eqx.filter_value_and_grad(loss)(model, tokens)
        return eqx.apply_updates(model, jax.tree.map(lambda x: -0.5 * x, gradients)), value

    tokens, losses = (np.arange(7)[:, None] + 3 * np.arange(13)) % 7, []
    for _ in range(25):
        model, value = step(model, tokens)
        losses.append(float(value))
    assert losses[-1] < losses[0] / 4
    return {"losses": losses, "embedding": model.embedding.weight}


def diffrax_predators():
    """Solves the Lotka-Volterra equations with adaptive steps, and differentiates the solution."""
    import diffrax

    def field(_, y, rates):
        return jnp.array([rates[0] * y[0] - rates[1] * y[0] * y[1], rates[3] * y[0] * y[1] - rates[2] * y[1]])

    def peak(rates):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Tsit5(),
            *(0.0, 8.0, 0.1, jnp.array([4.0, 2.0]), rates),
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 8, 17)),
            stepsize_controller=diffrax.PIDController(rtol=1e-8, atol=1e-8),
        )
        return solution.ys[:, 1].max(), solution

    with jax.enable_x64():
        gradient, solution = jax.jit(jax.grad(peak, has_aux=True))(jnp.array([1.1, 0.4, 0.4, 0.1]))
    return {"path": solution.ys, "steps": solution.stats["num_steps"], "gradient": gradient}


def diffrax_stiff_kinetics():
    """Solves Robertson's reactions with an implicit method."""
    import diffrax

    def field(_, y, __):
        flows = 0.04 * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
        return jnp.stack([-flows[0], flows[0] - flows[1], flows[1]])

    with jax.enable_x64():
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Kvaerno5(),
            *(0.0, 100.0, 2e-4, jnp.array([1.0, 0.0, 0.0])),
            saveat=diffrax.SaveAt(ts=jnp.array([0.01, 1.0, 100.0])),
            stepsize_controller=diffrax.PIDController(rtol=1e-8, atol=1e-10),
        )
    return {"path": solution.ys}


def numpyro_regression():
    """Samples the posterior of a linear model with NUTS."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS

    def model(x, y):
        weights = numpyro.sample("weights", dist.Normal(0, 3).expand([2]))
        noise = numpyro.sample("noise", dist.Gamma(2, 2))
        numpyro.sample("y", dist.Normal(x @ weights, noise), obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 2))
    # A short chain in double precision, because adaptation magnifies rounding errors.
    with jax.enable_x64():
        sampler = MCMC(NUTS(model), num_warmup=30, num_samples=50, progress_bar=False)
        sampler.run(jax.random.key(0), x, x @ [1.5, -2] + rng.normal(size=100) / 2)
        samples = jax.tree.map(np.asarray, sampler.get_samples())
    np.testing.assert_allclose(samples["weights"].mean(0), [1.5, -2], atol=0.2)
    return samples


def sparse_poisson():
    """Solves Poisson's equation on a grid by conjugate gradients, and works on its sparse matrix."""
    from jax.experimental import sparse

    line = 2 * np.eye(8) - np.eye(8, k=1) - np.eye(8, k=-1)
    dense = (np.kron(line, np.eye(8)) + np.kron(np.eye(8), line)).astype(np.float32)
    source = np.random.default_rng(0).normal(size=64).astype(np.float32)

    @jax.jit
    def run(dense):
        matrix = sparse.BCOO.fromdense(dense, nse=288)
        solution, _ = jax.scipy.sparse.linalg.cg(lambda x: matrix @ x, source, tol=1e-6)
        energy = sparse.sparsify(lambda matrix: (solution @ (matrix @ solution)).sum())
        return {
            "solution": solution,
            "residual": sparse.BCSR.from_bcoo(matrix) @ solution - source,
            "sum": (matrix + matrix.T).sum_duplicates(nse=288).todense(),
            "gradient": sparse.grad(energy)(matrix).data,
        }

    results = run(dense)
    assert np.abs(results["residual"]).max() < 1e-4
    return results


if __name__ == "__main__":
    name, path = sys.argv[1:]
    np.savez(path, platform=jax.devices()[0].client.platform_version, **globals()[name]())
