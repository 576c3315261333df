"""A convolution costs what it touches, and fills its vectors whatever its layout."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import matmuls_of, schedules_of
from jax import lax

CHANNELS_LAST = ("NHWC", "HWIO", "NHWC")


def arrays(*shapes, dtype=np.float32):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def stages_of(*arguments, **options):
    return [x for kernel in schedules_of(*arguments, **options) for x in kernel.tiles[0].stages]


def multiplications(*arguments):
    return sum(stage.flops * stage.repeats for stage, _ in stages_of(*arguments)) // 2


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("extra_taps", [0, 1])
def test_a_transposed_convolution_skips_zeros_in_few_stages_at_any_stride(rank, extra_taps):
    for stride in (3, 17, 40):
        x, kernel = arrays((1, *[16] * rank, 16), (*[2 * stride + extra_taps] * rank, 16, 16))
        program = (lambda x, w, stride=stride: lax.conv_transpose(x, w, (stride,) * rank, "SAME")), x, kernel
        assert multiplications(*program) < 1.5 * 16**rank * math.prod(kernel.shape)
        assert len(stages_of(*program)) <= 4 * 2**rank


def test_the_gradient_of_average_pooling_skips_zeros():
    pool = jax.grad(lambda x: (lax.reduce_window(x, 0.0, lax.add, (32, 32), (32, 32), "VALID") ** 2).sum())
    assert multiplications(pool, *arrays((256, 256))) < 4 * 256 * 256


@pytest.mark.parametrize(("groups", "features"), [(32, 2), (32, 3), (32, 4), (4, 4), (8, 8), (1, 6)])
def test_small_groups_with_channels_last_load_whole_vectors(groups, features):
    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, CHANNELS_LAST, groups)

    channels = groups * features
    stages = stages_of(convolve, *arrays((2, 32, 32, channels), (3, 3, features, channels)), target="avx512")
    ((stage, schedule),) = (x for x in stages if x[0].reductions)
    (vector,) = (axis for axis in stage.axes if schedule.split(axis).lanes >= 16)
    assert {x.access.offset.stride(vector) for x in stage.accesses if not x.operands} <= {0, 1}


def test_a_padded_image_is_copied_in_whole_rows():
    ((stage, _),) = stages_of(lambda x: jnp.pad(x, ((2, 2), (2, 2), (0, 0))), *arrays((50, 50, 3)))
    assert max(axis.extent for axis in stage.axes) == 54 * 3


def test_a_small_batch_of_bytes_does_not_transpose_the_weights():
    x, w = arrays((48, 1024), (4096, 1024), dtype=np.int8)
    (matmul,) = matmuls_of(
        lambda x, w: jnp.matmul(x, w.T, preferred_element_type=np.int32), x, w, target="avx512"
    )
    assert (matmul.dims.sizes[1], matmul.instruction.group) == (48, 4)


@pytest.mark.parametrize("layouts", [CHANNELS_LAST, ("NCHW", "OIHW", "NCHW")], ids=lambda x: x[0])
@pytest.mark.parametrize("averages", [False, True])
def test_a_depthwise_layer_jams_its_outputs_and_copies_no_map(layouts, averages):
    def block(x, expanding, depthwise, bias):
        x = lax.conv_general_dilated(x, expanding, (1, 1), "SAME", None, None, layouts)
        x = jax.nn.silu(x + jnp.expand_dims(bias, [d for d, name in enumerate(layouts[0]) if name != "C"]))
        x = lax.conv_general_dilated(x, depthwise, (1, 1), "SAME", None, None, layouts, 96)
        return x.mean([layouts[0].index(name) for name in "HW"]) if averages else x

    sizes = {"N": 1, "H": 32, "W": 32, "C": 16}, {"H": 1, "W": 1, "I": 16, "O": 96}
    sizes += ({"H": 5, "W": 5, "I": 1, "O": 96},)
    shapes = ([size[name] for name in layout] for size, layout in zip(sizes, [*layouts[:2], layouts[1]]))
    stages = stages_of(block, *arrays(*shapes, (96,)), target="avx512", threads=1)
    ((stage, schedule),) = (x for x in stages if any(len(y.reduction.axes) == 2 for y in x[0].reductions))
    assert {schedule.split(axis)[:2] for axis in stage.axes} >= {(16, 1), (1, 8)}
    assert all(x.matmul or x.reductions for x, _ in stages if x.points * x.repeats >= 32 * 32 * 96)
