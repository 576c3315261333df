"""Programs beyond the core twenty, in other sizes, layouts and types, so that no rule fits only those."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from programs.core import Workload, cross_entropy, extent, indices, layer_norm, normal, rk4, weight, workload


@workload("loops")
def lorenz_ensemble(k: float) -> Workload:
    def field(s):
        x, y, z = s[:, 0], s[:, 1], s[:, 2]
        return jnp.stack([10 * (y - x), x * (12 - z) - y, x * y - 8 / 3 * z], 1)

    return lambda s: lax.fori_loop(0, extent(500 * k), lambda _, s: rk4(field, s, 2e-3), s), (
        normal(1000, 3),
    )


@workload("loops")
def viterbi(k: float) -> Workload:
    def decode(transition, emissions):
        def forward(score, emission):
            paths = score[:, None] + transition
            return paths.max(0) + emission, paths.argmax(0)

        score, back = lax.scan(forward, emissions[0], emissions[1:])
        return lax.scan(lambda state, b: (b[state], state), score.argmax(), back, reverse=True)[1]

    return decode, (normal(24, 24), normal(extent(4000 * k), 24))


@workload("loops")
def hmm_gradient(k: float) -> Workload:
    def likelihood(transition, emissions):
        def step(alpha, emission):
            alpha = jax.nn.logsumexp(alpha[:, None] + transition, 0) + emission
            return alpha - alpha.max(), alpha.max()

        return lax.scan(step, jnp.zeros(10), emissions)[1].mean()

    return jax.value_and_grad(likelihood), (normal(10, 10), normal(extent(3000 * k), 10))


@workload("loops")
def conjugate_gradient(k: float) -> Workload:
    def solve(b):
        def apply(u):
            return 4.05 * u - sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))

        return jax.scipy.sparse.linalg.cg(apply, b, tol=0, maxiter=60)[0]

    return solve, (normal(extent(200 * k), 200),)


@workload("loops")
def gru_inference(k: float) -> Workload:
    def run(w, u, inputs):
        def step(h, x):
            (r, z, n), (hr, hz, hn) = jnp.split(w @ x, 3), jnp.split(u @ h, 3)
            z = jax.nn.sigmoid(z + hz)
            h = (1 - z) * jnp.tanh(n + jax.nn.sigmoid(r + hr) * hn) + z * h
            return h, h

        return lax.scan(step, jnp.zeros(64), inputs)[1]

    return run, (weight(192, 20), weight(192, 64), normal(extent(2000 * k), 20))


@workload("loops")
def riccati(k: float) -> Workload:
    def gains(a, b):
        def step(p, _):
            factor = jax.scipy.linalg.cho_factor(jnp.eye(2) + b.T @ p @ b)
            gain = jax.scipy.linalg.cho_solve(factor, b.T @ p @ a)
            return jnp.eye(5) + a.T @ p @ (a - b @ gain), gain

        return lax.scan(step, jnp.eye(5), length=extent(200 * k))[1]

    return jax.vmap(gains), (0.4 * weight(40, 5, 5), normal(40, 5, 2))


@workload("loops")
def edit_distance(k: float) -> Workload:
    def distance(a, b):
        def row(above, letter):
            def cell(left, known):
                value = jnp.minimum(left + 1, known)
                return value, value

            known = jnp.minimum(above[1:] + 1, above[:-1] + (b != letter))
            return jnp.append(above[0] + 1, lax.scan(cell, above[0] + 1, known)[1]), None

        return lax.scan(row, jnp.arange(b.size + 1), a)[0][-1]

    return distance, (indices(4, extent(600 * k)), indices(4, 700))


@workload("loops")
def kepler_newton(k: float) -> Workload:
    def solve(mean, eccentricity):
        def error(e):
            return e - eccentricity * jnp.sin(e) - mean

        def improve(e):
            return e - error(e) / (1 - eccentricity * jnp.cos(e))

        return lax.while_loop(lambda e: abs(error(e)) > 1e-5, improve, mean)

    count = extent(100_000 * k)
    return jax.vmap(solve), (normal(count), 0.7 * np.tanh(np.abs(normal(count))))


@workload("fusion")
def kmeans_step(k: float) -> Workload:
    def step(points, centres):
        nearest = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
        counts = jnp.bincount(nearest, length=len(centres))
        return jax.ops.segment_sum(points, nearest, len(centres)) / jnp.maximum(counts, 1)[:, None]

    return step, (np.round(8 * normal(extent(50_000 * k), 10)), np.round(8 * normal(50, 10)))


@workload("fusion")
def batch_norm_grad(k: float) -> Workload:
    def loss(x, gain):
        mean, variance = x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)
        return jax.nn.silu((x - mean) * lax.rsqrt(variance + 1e-5) * gain).sum()

    return jax.grad(loss, (0, 1)), (normal(extent(32 * k), 48, 28, 28), normal(48, 1, 1))


@workload("fusion")
def vocabulary_loss(k: float) -> Workload:
    return jax.value_and_grad(cross_entropy), (
        normal(extent(300 * k), 10_001),
        indices(10_001, extent(300 * k)),
    )


@workload("fusion")
def lennard_jones(k: float) -> Workload:
    def energy(position):
        offset = position[:, None] - position
        squared = ((offset - 9 * jnp.round(offset / 9)) ** 2).sum(-1) + 1
        return (squared**-6 - squared**-3).sum()

    return jax.value_and_grad(energy), (3 * normal(extent(1000 * k**0.5), 3),)


@workload("fusion")
def wave_3d(k: float) -> Workload:
    def step(_, state):
        old, u = state
        p = jnp.pad(u, 1)
        around = p[2:, 1:-1, 1:-1] + p[:-2, 1:-1, 1:-1] + p[1:-1, 2:, 1:-1] + p[1:-1, :-2, 1:-1]
        return u, 2 * u - old + 0.1 * (around + p[1:-1, 1:-1, 2:] + p[1:-1, 1:-1, :-2] - 6 * u)

    return lambda u: lax.fori_loop(0, 20, step, (u, u))[1], (normal(extent(60 * k), 70, 90),)


@workload("fusion")
def game_of_life(k: float) -> Workload:
    def step(_, board):
        count = lax.reduce_window(board, np.int8(0), lax.add, (3, 3), (1, 1), "SAME")
        return ((count == 3) | (board == 1) & (count == 4)).astype(jnp.int8)

    return lambda b: lax.fori_loop(0, 20, step, b), (indices(2, extent(700 * k), 900).astype(np.int8),)


@workload("fusion")
def image_rotation(k: float) -> Workload:
    def rotate(image):
        y, x = jnp.mgrid[: image.shape[0], : image.shape[1]]
        places = [0.875 * y + 0.25 * x, 0.875 * x - 0.25 * y]
        return jax.scipy.ndimage.map_coordinates(image, places, order=1, mode="nearest")

    return rotate, (normal(extent(900 * k), 1100),)


@workload("fusion")
def column_statistics(k: float) -> Workload:
    def describe(table):
        return table.mean(0), table.std(0), table.min(0), table.argmax(0), jnp.cumsum(table, 0)[::97]

    return describe, (1 + normal(extent(20_000 * k), 150),)


@workload("fusion")
def transposes(k: float) -> Workload:
    def run(images, matrix):
        return images.transpose(0, 3, 1, 2) / 255, matrix.T + 1

    return run, (normal(extent(16 * k), 224, 224, 3), normal(extent(1500 * k), 1024))


@workload("fusion")
def spectral_filter(k: float) -> Workload:
    def run(signals, response):
        return jnp.fft.irfft(jnp.fft.rfft(signals) * response)

    return run, (normal(extent(256 * k), 2048), normal(1025))


@workload("fusion")
def spectrogram(k: float) -> Workload:
    def run(frames):
        return jnp.abs(jnp.fft.rfft(frames * jnp.hanning(400))) ** 2

    return run, (normal(extent(2000 * k), 400),)


@workload("fusion")
def odd_real_fft(k: float) -> Workload:
    return lambda x: jnp.abs(jnp.fft.rfft(x)), (normal(extent(1000 * k), 441),)


@workload("fusion")
def diffraction(k: float) -> Workload:
    return lambda phase: jnp.abs(jnp.fft.fft2(jnp.exp(1j * phase))), (normal(extent(2 * k), 480, 480),)


@workload("fusion")
def cox_likelihood(k: float) -> Workload:
    def run(risks):
        return (risks - lax.cumlogsumexp(risks, 1, reverse=True)).mean(1)

    return run, (normal(extent(40 * k), 2500),)


@workload("fusion")
def histogram(k: float) -> Workload:
    return lambda x: jnp.histogram(x, 64, (-4, 4))[0], (normal(extent(500_000 * k)),)


@workload("dense")
def mlp_step(k: float) -> Workload:
    def loss(params, x, labels):
        for w, b in params:
            x = jnp.tanh(x @ w.T + b)
        return cross_entropy(x, labels)

    params = [(weight(i, o).T.copy(), normal(o)) for i, o in [(784, 300), (300, 100), (100, 10)]]
    return jax.value_and_grad(loss), (params, normal(extent(250 * k), 784), indices(10, extent(250 * k)))


@workload("dense")
def channels_first_convnet(k: float) -> Workload:
    def loss(kernels, x):
        for kernel, stride in zip(kernels, (2, 1, 2)):
            x = jnp.tanh(lax.conv(x, kernel, (stride, stride), "SAME"))
        return (x**2).mean()

    kernels = [normal(o, i, n, n, scale=1 / n / i**0.5) for o, i, n in [(24, 3, 5), (48, 24, 3), (96, 48, 3)]]
    return jax.value_and_grad(loss), (kernels, normal(extent(8 * k), 3, 56, 56))


@workload("dense")
def depthwise_block(k: float) -> Workload:
    def loss(params, x):
        numbers = ("NHWC", "HWIO", "NHWC")
        wide = jax.nn.silu(x @ params[0])
        mixed = lax.conv_general_dilated(wide, params[1], (1, 1), "SAME", None, None, numbers, 96)
        return ((x + jax.nn.silu(mixed) @ params[2]) ** 2).mean()

    params = weight(24, 96), normal(3, 3, 1, 96, scale=1 / 3), weight(96, 24)
    return jax.value_and_grad(loss), (params, normal(extent(8 * k), 28, 28, 24))


@workload("dense")
def attention_gradient(k: float) -> Workload:
    def loss(q, keys, values):
        scores = jnp.einsum("bhqd,bhkd->bhqk", q, keys) / 48**0.5
        return (jnp.einsum("bhqk,bhkd->bhqd", jax.nn.softmax(scores), values) ** 2).sum()

    return jax.grad(loss, (0, 1, 2)), tuple(normal(2, 6, extent(400 * k**0.5), 48) for _ in range(3))


@workload("dense")
def int8_batch_decode(k: float) -> Workload:
    def run(layers, x):
        for w, scale in layers:
            x = layer_norm(x @ w.T.astype(jnp.float32) * scale, 1.0)
        return x

    layers = [((30 * normal(1280, 1280)).astype(np.int8), normal(1280)) for _ in range(extent(12 * k))]
    return run, (layers, normal(3, 1280))


@workload("dense")
def bf16_batch_decode(k: float) -> Workload:
    def run(layers, x):
        for up, down in layers:
            x = layer_norm(x + jax.nn.silu(x @ up.T / 28) @ down.T / 45, 1.0)
        return x

    shapes = [(2048, 768), (768, 2048)]
    layers = [[normal(*s).astype(jnp.bfloat16) for s in shapes] for _ in range(extent(6 * k))]
    return run, (layers, normal(12, 768))


@workload("dense")
def triangle_product(k: float) -> Workload:
    def run(pairs, gates):
        return jnp.einsum("ikc,jkc->ijc", pairs * jax.nn.sigmoid(gates), pairs)

    shape = (112, 112, extent(48 * k))
    return run, (normal(*shape), normal(*shape))


@workload("dense")
def int8_matmul(k: float) -> Workload:
    def run(a, b):
        return jnp.matmul(a, b, preferred_element_type=jnp.int32)

    return run, tuple((30 * normal(*s)).astype(np.int8) for s in [(extent(512 * k), 768), (768, 640)])


@workload("dense")
def bf16_matmul(k: float) -> Workload:
    def run(a, b):
        return jnp.matmul(a.T, b, preferred_element_type=jnp.float32)

    return run, tuple(normal(*s).astype(jnp.bfloat16) for s in [(900, extent(700 * k)), (900, 500)])


@workload("dense")
def gram_matrix(k: float) -> Workload:
    def run(x, y):
        return x.T @ x, x.T @ y

    return run, (normal(extent(100_000 * k), 40), normal(extent(100_000 * k)))


@workload("dense")
def kernel_regression(k: float) -> Workload:
    def predict(train, targets, test):
        squared = (test**2).sum(1)[:, None] + (train**2).sum(1) - 2 * test @ train.T
        return jnp.exp(-squared / 32) @ targets

    return predict, (normal(3000, 16), normal(3000), normal(extent(2000 * k), 16))
