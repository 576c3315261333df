"""A library for tests, whose kernels call NumPy to do just what a pattern's description says."""

import ctypes
import math
import platform

import ml_dtypes
import numpy as np
import scipy.special

from jax_tenon.codegen import (
    Declined,
    GroupedProduct,
    KernelLibrary,
    LibraryKernel,
    Machine,
    MatrixProduct,
    ScaledProduct,
    compile_object,
)

MACHINE = Machine(f"{platform.machine()}-unknown-linux-gnu", "generic", frozenset(), 16, 16)
KERNEL = """
define void @{symbol}(ptr %arguments, i64 %task, i64 %worker, ptr %stop) {{
  call void inttoptr (i64 {address} to ptr)(ptr %arguments)
  ret void
}}
"""
FUNCTIONS = {
    "convert": lambda x: x,
    "neg": np.negative,
    "abs": np.abs,
    "exp": np.exp,
    "tanh": np.tanh,
    "logistic": scipy.special.expit,
    "erf": scipy.special.erf,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
}
CALLBACKS = []  # kept for ever, so that no address, and so no symbol, is used twice


def memory(address, type, shape):
    dtype = np.dtype(getattr(ml_dtypes, type, type))
    data = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.frombuffer(data, dtype).reshape(shape)


def matrices(read, type, count, rows, columns, transposed):
    if transposed:
        return read(type, count, columns, rows).swapaxes(1, 2).astype("f")
    return read(type, count, rows, columns).astype("f")


def matrix_product(p, read):
    left = matrices(read, p.left_type, p.batch, p.rows, p.depth, p.left_transposed)
    total = left @ matrices(read, p.right_type, p.batch, p.depth, p.columns, p.right_transposed)
    shapes = {"row": (p.rows,), "column": (p.columns,), "element": total.shape}
    values = []
    for step in p.epilogue:
        if step.op in shapes:
            value = read(step.type, *shapes[step.op])
            value = value[:, None] if step.op == "row" else value
        elif step.operands:
            value = FUNCTIONS[step.op](*(values[n] for n in step.operands))
        else:
            value = {"total": total, "constant": np.float32(step.number)}[step.op]
        values.append(value.astype(getattr(ml_dtypes, step.type, step.type)).astype("f"))
    return values[-1] if values else total


def grouped_product(p, read):
    left = read(p.left_type, p.rows, p.depth).astype("f")
    right = matrices(read, p.right_type, p.groups, p.depth, p.columns, p.right_transposed)
    bounds, result = read("int32", p.groups + 1), np.zeros((p.rows, p.columns), "f")
    assert (np.diff([0, *bounds, p.rows]) >= 0).all()
    for matrix, start, stop in zip(right, bounds, bounds[1:], strict=False):
        result[start:stop] = left[start:stop] @ matrix
    return result


def scaled_product(p, read):
    def unpacked(pairs):
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(p.batch, -1, p.depth)
        return codes.view(ml_dtypes.float4_e2m1fn).astype("f")

    numbers = [unpacked(read("uint8", p.batch, n, p.depth // 2)) for n in (p.rows, p.columns)]
    scales = [read("float8_e8m0fnu", p.batch, n, p.depth // 32).astype("f") for n in (p.rows, p.columns)]
    left, right = (x * scale.repeat(32, -1) for x, scale in zip(numbers, scales, strict=True))
    return left @ right.swapaxes(1, 2)


MEANINGS = {MatrixProduct: matrix_product, GroupedProduct: grouped_product, ScaledProduct: scaled_product}


class ByTheBook(KernelLibrary):
    name = "book"
    fuses_epilogues = True

    def __init__(self):
        self.claimed, self.errors = [], []
        self.declines = lambda pattern: False
        self.arrangements = ()

    def claim(self, pattern):
        if type(pattern) not in MEANINGS:
            return None
        if self.declines(pattern):
            return Declined("it would rather not")
        self.claimed.append(pattern)

        @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p))
        def kernel(arguments):
            try:
                self._run(pattern, arguments)
            except Exception as error:
                self.errors.append(error)

        CALLBACKS.append(kernel)
        symbol, address = f"book_{len(CALLBACKS)}", ctypes.cast(kernel, ctypes.c_void_p).value
        code = compile_object(KERNEL.format(symbol=symbol, address=address), MACHINE)
        return LibraryKernel(code, symbol, reason="it can", arrangements=self.arrangements)

    def _run(self, pattern, arguments):
        positions = iter(range(16))

        def read(type, *shape):
            n = next(positions)
            wanted = self.arrangements[n] if n < len(self.arrangements) else None
            if wanted is None:
                return memory(arguments[n], type, shape)
            stored = memory(arguments[n], type, [wanted.shape[d] for d in wanted.order])
            padded = stored.transpose(np.argsort(wanted.order)).reshape(wanted.padded).copy()
            inside = padded[tuple(map(slice, shape))].copy()
            assert np.count_nonzero(padded.view("u1")) == np.count_nonzero(inside.view("u1"))
            return inside

        result = MEANINGS[type(pattern)](pattern, read)
        memory(arguments[next(positions)], pattern.result_type, result.shape)[...] = result
