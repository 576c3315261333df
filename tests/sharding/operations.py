"""Functions of two arrays of one shape with three axes, which random shardings are tried on."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _indices(x, axis):
    return (x * 7).astype(jnp.int32) % x.shape[axis]


def _window(axis, size, rest=1):
    return tuple(size if d == axis else rest for d in range(3))


def _convolution(x, y, axis):
    groups = (1, x.shape[1], 1)[axis]
    kernel = jnp.swapaxes(y[:1, :, :3] * y[0, :, :1, None], 0, 1)[:, : x.shape[1] // groups]
    return lax.conv_general_dilated(x, kernel, (1 + axis // 2,), "SAME", feature_group_count=groups)


def _pooled(x, axis):
    return lax.reduce_window(x, -jnp.inf, lax.max, _window(axis, 2), _window(axis, 2), "SAME")


def _ragged(x, y, _):
    sizes = jnp.zeros(y.shape[0], jnp.int32).at[0].set(1).at[-1].add(x.shape[1] - 1)
    return lax.ragged_dot(x[0], jnp.swapaxes(y, 1, 2), sizes)


def _cholesky(x, _, __):
    return jnp.linalg.cholesky(x @ jnp.swapaxes(x, 1, 2) + 50 * jnp.eye(x.shape[1]))


def _called_back(x, y, _):
    return y + jax.pure_callback(lambda v: np.asarray(v)[::-1], jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def _at(axis, index):
    return (slice(None),) * axis + (index,)


OPERATIONS = {
    "elementwise": lambda x, y, a: jnp.where(x > y, jnp.tanh(x), lax.erf(y / 4)) + jnp.clip(x, -1, y),
    "constant": lambda x, y, a: x + np.arange(x.size, dtype=np.float32).reshape(x.shape),
    "iota": lambda x, y, a: x + lax.broadcasted_iota(jnp.int32, x.shape, a),
    "narrow iota": lambda x, y, a: x + lax.broadcasted_iota(jnp.bfloat16, x.shape, a),
    "broadcast": lambda x, y, a: x * y[_at(a, slice(1))],
    "transpose": lambda x, y, a: jnp.moveaxis(x + y, a, a - 1),
    "flatten": lambda x, y, a: lax.collapse(x, a // 2, a // 2 + 2),
    "reshape": lambda x, y, a: x.reshape(np.roll(x.shape, a + 1)),
    "split": lambda x, y, a: x.reshape(*x.shape[:a], 2, -1, *x.shape[a + 1 :]),
    "slice": lambda x, y, a: x[_at(a, slice(1, None, a + 1))],
    "first half": lambda x, y, a: x[_at(a, slice(x.shape[a] // 2))],
    "empty": lambda x, y, a: jnp.concatenate([x[_at(a, slice(0))] * 2, y], a),
    "pad": lambda x, y, a: lax.pad(
        x, y[0, 0, 0], [(2 * (d == a), 2 * (d == a), d == a == 1) for d in range(3)]
    ),
    "shift": lambda x, y, a: lax.pad(x, 1.0, [(d == a, -(d == a), 0) for d in range(3)]) * y,
    "reverse": lambda x, y, a: jnp.flip(x, a) + y,
    "roll": lambda x, y, a: jnp.roll(x, 1, a) + y,
    "concatenate": lambda x, y, a: jnp.concatenate([x, y], a),
    "dynamic slice": lambda x, y, a: lax.dynamic_slice_in_dim(x, _indices(y, a)[0, 0, 0], 2, a),
    "update": lambda x, y, a: lax.dynamic_update_slice_in_dim(
        x, y[_at(a, slice(2))], _indices(y, a)[0, 0, 0], a
    ),
    "take": lambda x, y, a: jnp.take(x, _indices(y, a)[0], a),
    "take along": lambda x, y, a: jnp.take_along_axis(x, _indices(y, a), a),
    "take's gradient": lambda x, y, a: jax.grad(lambda v: jnp.sum(jnp.take(v, _indices(y, a)[0], a) ** 2))(x),
    "scatter add": lambda x, y, a: x.at[_at(a, _indices(y, a)[_at(a, slice(None))].max((a - 1, a - 2)))].add(
        y
    ),
    "scatter max": lambda x, y, a: x.at[_indices(y, 0)[:, 0, 0]].max(y),
    "scatter set": lambda x, y, a: x.at[_at(a, np.arange(x.shape[a])[::-1])].set(y),
    "batched scatter": lambda x, y, a: jax.vmap(lambda u, v: u.at[_indices(v, 0)[:, 0]].add(v))(x, y),
    "sum": lambda x, y, a: (x.sum(a), y.sum(), (x > 0).sum((a, a - 1))),
    "extremes": lambda x, y, a: (x.max(a), y.min((a, a - 1)), jnp.any(x > 2, a), jnp.all(y > -3, a)),
    "product": lambda x, y, a: jnp.prod(1 + x / 8, a),
    "initial value": lambda x, y, a: (
        lax.reduce(x, 3.0, lax.add, (a,)),
        lax.reduce(y, x[0, 0, 0], lax.max, (a,)),
    ),
    "argmax": lambda x, y, a: jnp.argmax(x, a),
    "softmax": lambda x, y, a: jax.nn.softmax(x, a),
    "cumulative": lambda x, y, a: (jnp.cumsum(x, a), lax.cummax(y, a, reverse=True)),
    "sort": lambda x, y, a: lax.sort((x, y), a, is_stable=True),
    "top k": lambda x, y, a: lax.top_k(x, 2 if a else x.shape[2]),
    "window": lambda x, y, a: lax.reduce_window(x, 0.0, lax.add, _window(a, 3), (1, 1, 1), "SAME"),
    "pool": lambda x, y, a: _pooled(x, a),
    "pool's gradient": lambda x, y, a: jax.grad(lambda v: jnp.sum(_pooled(v, a) ** 2))(x),
    "convolution": _convolution,
    "convolution's gradient": lambda x, y, a: jax.grad(lambda *v: jnp.sum(_convolution(*v, a) ** 2), (0, 1))(
        x, y
    ),
    "dot": lambda x, y, a: jnp.einsum(
        ("abc,abd->acd", "abc,dbc->ad", "abc,cba->b")[a], x, y.T if a == 2 else y
    ),
    "padded dot": lambda x, y, a: jnp.einsum(
        "abc,dbc->ad", jnp.pad(x, ((1, 1), (0, 0), (0, 0)), constant_values=1), y
    ),
    "ragged dot": _ragged,
    "fft": lambda x, y, a: jnp.fft.rfft(x, axis=a),
    "cholesky": _cholesky,
    "bitcast": lambda x, y, a: lax.bitcast_convert_type(x, jnp.uint8),
    "random": lambda x, y, a: (
        x + jax.random.uniform(jax.random.key(a, impl=("threefry2x32", "rbg")[a % 2]), x.shape)
    ),
    "scan": lambda x, y, a: lax.scan(lambda c, row: (c / 2 + row, c.sum(0)), y[0], x),
    "while": lambda x, y, a: lax.while_loop(lambda c: c[0].max() < 9, lambda c: (c[1] + 2, c[0] + 1), (x, y)),
    "cond": lambda x, y, a: lax.cond(x.sum() > 0, lambda: jnp.flip(x, a), lambda: y * 2),
    "checkpoint": lambda x, y, a: jax.grad(jax.checkpoint(lambda v: jnp.sum(jnp.sin(v * y))))(x),
    "callback": _called_back,
}
