"""The ONNX reader of examples/optimal_control.py, on files as users' tools write them."""

import importlib

import jax
import numpy as np
import onnx
import onnx.parser
import pytest

JOINED = "(float[N, 3] x) => (float[N, 2] y)"
WEIGHTS = """<float[2, 3] w = {0.3, -0.7, 0.2, 0.9, 0.4, -0.5}, float[2] b = {0.1, -0.6},
    float[3, 2] v = {0.3, -0.7, 0.2, 0.9, 0.4, -0.5}, int64[1] zero = {0}, int64[1] one = {1},
    int64[1] two = {2}, int64[2] pair = {2, 0}, int64[2] sizes = {2, 1}, int64[2] keep = {0, -1}>"""
LINEAR = "h = MatMul(x, v)"


@pytest.fixture
def reader():
    with jax.enable_x64(True):
        yield importlib.import_module("learned_dynamics.network")


def write(folder, body, signature=JOINED, opset=20):
    text = f'<ir_version: 9, opset_import: ["": {opset}]> net {signature} {WEIGHTS} {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), folder / "net.onnx")
    return folder / "net.onnx"


@pytest.mark.parametrize(
    ("body", "signature", "opset"),
    [
        ("h = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, b) y = Relu(h)", JOINED, 9),
        (f"{LINEAR} a = Elu<alpha=0.3>(h) c = LeakyRelu(a) d = Softplus(c) y = Sigmoid(d)", JOINED, 20),
        (f'{LINEAR} a = Gelu(h) c = Gelu<approximate="tanh">(a) d = Erf(c) y = Tanh(d)', JOINED, 20),
        (f"{LINEAR} a = Exp(h) c = Sqrt(a) d = Pow(c, b) e = Log(d) f = Div(e, b) y = Neg(f)", JOINED, 20),
        (f"{LINEAR} y = LayerNormalization<epsilon=0.5>(h, b, b)", JOINED, 17),
        ("s, u = Split<axis=1>(x, sizes) a = Sin(s) c = Cos(u) y = Mul(a, c)", JOINED, 18),
        ("s = Slice(x, zero, two, one) g = Gather<axis=1>(x, pair) y = Sub(s, g)", JOINED, 20),
        (f"{LINEAR} a = Unsqueeze(h, one) c = Transpose<perm=[0, 2, 1]>(a) y = Reshape(c, keep)", JOINED, 20),
        (
            "x = Concat<axis=0>(s, u) h = MatMul(x, v) k = Constant<value_float=2.0>() a = Add(h, k) "
            "c = Flatten<axis=0>(a) d = Squeeze(c, zero) y = Cast<to=11>(d)",
            "(float[2] s, float[1] u) => (double[2] y)",
            20,
        ),
    ],
)
def test_a_step_equals_onnxs_own(reader, tmp_path, body, signature, opset):
    network = reader.Network(write(tmp_path, body, signature, opset))
    states, controls = np.split(np.random.default_rng(0).normal(size=(8, 3)), [2], axis=1)
    found = jax.jit(jax.vmap(network.step))(states, controls)
    assert found.dtype == np.float64
    np.testing.assert_allclose(found, network.reference_steps(states, controls), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("body", "signature", "cause"),
    [
        (f"{LINEAR} y = Floor(h)", JOINED, "it uses Floor"),
        (f"{LINEAR} i = Cast<to=6>(h) y = Cast<to=1>(i)", JOINED, "a cast to INT32"),
        ("y = MatMul(x, w)", JOINED, "not a valid ONNX model"),
        ("y = Tanh(x)", "(float[N, 3] x) => (float[N, 3] y)", "leaves no control"),
        ("y = Neg(x)", "(int64[3] x) => (int64[3] y)", "'x' has the type INT64"),
        ("y = Tanh(x)", "(float[N, 3, 8, 8] x) => (float[N, 3, 8, 8] y)", r"shape \[N, 3, 8, 8\]"),
        ("y = MatMul(x, v)", "(float[32, 3] x) => (float[32, 2] y)", r"shape \[32, 3\]"),
        ("y = Add(u, s)", "(float[1] u, float[2] s) => (float[2] y)", "first input, the state, has 1"),
        ("y = Tanh(x) z = Sin(x)", "(float[3] x) => (float[3] y, float[3] z)", "2 output"),
    ],
)
def test_an_unsuitable_model_is_refused_with_the_cause(reader, tmp_path, body, signature, cause):
    with pytest.raises(reader.UnsuitableModel, match=cause):
        reader.Network(write(tmp_path, body, signature))


def test_what_is_not_a_model_is_refused(reader, tmp_path):
    whole = write(tmp_path, "y = MatMul(x, v)").read_bytes()
    for content in (b"", b"PK\x03\x04 a zip archive", whole[: len(whole) // 2]):
        (tmp_path / "net.onnx").write_bytes(content)
        with pytest.raises(reader.UnsuitableModel, match="not a valid ONNX model"):
            reader.Network(tmp_path / "net.onnx")
    with pytest.raises(reader.UnsuitableModel, match="no such file"):
        reader.Network(tmp_path / "absent.onnx")
