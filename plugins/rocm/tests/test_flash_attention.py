"""Flash attention: through plain JAX on the stand-in against stock JAX, and compiled at true sizes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_tenon.codegen import Attention, Declined, LibraryKernel
from jax_tenon.tuning import Worker
from jax_tenon_rocm.chips import MI300X, MI355X
from jax_tenon_rocm.flydsl_kernels.attention import claim_attention

pytestmark = pytest.mark.standin
CHIPS = "gfx942", "gfx950"
on_both_chips = pytest.mark.parametrize("attend", CHIPS, indirect=True)


class Case(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    width: int
    type: str = "bfloat16"
    offset: int | None = None
    weight_type: str | None = None

    def arguments(self):
        random = np.random.default_rng(0)
        shapes = (self.queries, self.heads), *[(self.keys, self.key_heads)] * 2
        return [random.normal(size=(self.batch, *x, self.width)).astype(self.type) for x in shapes]

    def __call__(self, q, k, v):
        if self.weight_type is None and self.offset in (None, 0):
            return jax.nn.dot_product_attention(q, k, v, is_causal=self.offset == 0)
        k, v = (jnp.repeat(x, self.heads // self.key_heads, axis=2) for x in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type="float32") / self.width**0.5
        if self.offset is not None:
            scores = jnp.where(jnp.tri(self.queries, self.keys, self.offset, bool), scores, -jnp.inf)
        weights = jax.nn.softmax(scores).astype(self.weight_type or self.type)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


attention = jax.jit(Case.__call__, static_argnums=0)


def run(case, *arguments):
    """In a worker. Returns the launches' names too."""
    compiled = attention.lower(case, *arguments).compile()
    return np.asarray(compiled(*arguments)), [x for x in compiled.as_text().splitlines() if "launch" in x]


def stock(case, *arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        return np.array(attention(case, *(x.astype("f") for x in arguments)))


@pytest.fixture(scope="module")
def gpus():
    """A process sees one chip."""
    with Worker({"STANDIN_CHIP": CHIPS[0]}) as older, Worker({"STANDIN_CHIP": CHIPS[1]}) as newer:
        yield dict(zip(CHIPS, (older, newer), strict=True))


@pytest.fixture
def attend(gpus, request):
    def attend(case, *arguments):
        result, launches = gpus[request.param].call(run, case, *arguments)
        assert "flydsl_attention" in launches[-1]
        assert len(launches) == 1 or case.width % 8
        return result.astype("f")

    return attend


def assert_close(case, got, expected):
    tolerance = {"bfloat16": 1e-2, "float16": 1.5e-3, "float32": 3e-6}[case.weight_type or case.type]
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


CAUSAL = Case(1, 150, 150, 1, 1, 64, offset=0)
DECODING = Case(2, 1, 200, 8, 2, 72, "float16")
ON_BOTH = Case(2, 47, 131, 6, 2, 128, offset=0), DECODING


@pytest.mark.parametrize(
    ("attend", "case"),
    [
        *((chip, case) for chip in CHIPS for case in ON_BOTH),
        ("gfx942", Case(1, 70, 97, 3, 1, 5, "float16", offset=20)),
        ("gfx942", Case(1, 40, 70, 2, 1, 24, "bfloat16", 30, "float32")),
        ("gfx950", Case(1, 33, 65, 2, 2, 250)),
        ("gfx950", Case(1, 9, 64, 1, 1, 32, "float16", None, "float32")),
    ],
    indirect=["attend"],
    ids=str,
)
def test_awkward_shapes(attend, case):
    arguments = case.arguments()
    assert_close(case, attend(case, *arguments), stock(case, *arguments))


@on_both_chips
@pytest.mark.parametrize("size", [1, 8, 2.0**30])
def test_large_scores(attend, size):
    q, k, v = CAUSAL.arguments()
    q, k = ((np.round(x.astype("f") * 2) * size / 2).astype(x.dtype) for x in (q, k))  # so scores are exact
    assert_close(CAUSAL, attend(CAUSAL, q, k, v), stock(CAUSAL, q, k, v))


@on_both_chips
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_query_or_key_spoils_the_rows_that_it_does_in_stock(attend, poison):
    q, k, v = CAUSAL.arguments()
    q[0, 3, 0, 5] = k[0, 140, 0, 7] = poison
    expected = stock(CAUSAL, q, k, v)
    assert 1 < np.isnan(expected).any(-1).sum() <= 11
    assert_close(CAUSAL, attend(CAUSAL, q, k, v), expected)


@on_both_chips
def test_a_whole_tile_of_scores_may_be_minus_infinity(attend):
    q, k, v = CAUSAL.arguments()
    q[..., 0], k[0, :70, 0, 0] = 1, -np.inf
    expected = stock(CAUSAL, q, k, v)
    assert np.isfinite(expected).all()
    expected[0, :70] = np.nan  # they see nothing else. Stock gives them the mean of the hidden values
    assert_close(CAUSAL, attend(CAUSAL, q, k, v), expected)


@on_both_chips
def test_a_bad_value_does_not_reach_rows_that_skip_its_tile(attend):
    """In stock it spoils its column in every row, since zero times NaN is NaN."""
    q, k, v = CAUSAL.arguments()
    expected = stock(CAUSAL, q, k, v)
    v[0, 100, 0, 9] = expected[0, 64:, 0, 9] = np.nan
    assert_close(CAUSAL, attend(CAUSAL, q, k, v), expected)


@on_both_chips
def test_padding_brings_nothing_from_the_next_head_or_batch(attend):
    case = DECODING
    arguments = case.arguments()
    expected = stock(case, *arguments)[0, :, :4]
    for x in arguments:
        x[1] = x[:, :, x.shape[2] // 2 :] = np.nan
    assert_close(case, attend(case, *arguments)[0, :, :4], expected)


def mixtral(width=128, type="bfloat16", batch=1):
    return Attention(batch, 32768, 32768, 32, 8, width, type, type, type, width**-0.5, 0)


@pytest.mark.parametrize(("width", "chip"), [(128, MI300X), (128, MI355X), (256, MI300X)])
def test_true_sizes_fit_the_chip(width, chip):
    """A kernel that spills, or that needs more LDS than there is, is declined."""
    assert isinstance(claim_attention(mixtral(width), chip), LibraryKernel)


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        (mixtral(257), "up to 256 wide, not 257"),
        (mixtral(128, "float32"), "not float32"),
        (mixtral(batch=4096), "too large"),
    ],
)
def test_what_is_declined(pattern, reason):
    answer = claim_attention(pattern, MI355X)
    assert isinstance(answer, Declined)
    assert reason in answer.reason
