"""The compiler half. Tenon writes portable C for all that no library claims, and `CC` compiles it."""

import functools

from jax_tenon.codegen import (
    CodeGenerator,
    CompilerCommand,
    Declined,
    KernelLibrary,
    LibraryKernel,
    MatrixProduct,
    Pattern,
    PortableCodeGenerator,
    PortableTarget,
)

_ARGUMENTS = ("-std=c11", "-fPIC", "-shared", "{source}.c", "-o", "{object}", "-lm")
CC = CompilerCommand("cc", "-O1", *_ARGUMENTS)  # Tenon has already tiled and unrolled its own kernels
LIBRARY_CC = CompilerCommand("cc", "-O3", *_ARGUMENTS)

# Each core takes one matrix of the batch. Summing in blocks keeps the rounding error small.
PRODUCT = """
#include <stdint.h>

void {symbol}(void* const* arguments, uint32_t core, const volatile int32_t* stop) {{
  const float (*restrict left)[{p.rows}][{p.depth}] = arguments[0];
  const float (*restrict right)[{p.depth}][{p.columns}] = arguments[1];
  float (*restrict result)[{p.rows}][{p.columns}] = arguments[2];
  for (int64_t i = 0; i < {p.rows}; ++i) {{
    for (int64_t j = 0; j < {p.columns}; ++j) result[core][i][j] = 0;
    for (int64_t start = 0; start < {p.depth}; start += 256) {{
      float block[{p.columns}] = {{0}};
      for (int64_t k = start; k < start + 256 && k < {p.depth}; ++k)
        for (int64_t j = 0; j < {p.columns}; ++j) block[j] += left[core][i][k] * right[core][k][j];
      for (int64_t j = 0; j < {p.columns}; ++j) result[core][i][j] += block[j];
    }}
  }}
}}
"""


class Products(KernelLibrary):
    name = "template products"

    def claim(self, pattern: Pattern) -> LibraryKernel | Declined | None:
        if not isinstance(pattern, MatrixProduct):
            return None
        if {pattern.left_type, pattern.right_type, pattern.result_type} != {"float32"}:
            return Declined("it is not all float32")
        if pattern.left_transposed or pattern.right_transposed:
            return Declined("a factor is transposed")
        if not 16 <= pattern.columns <= 8192 or pattern.depth > 4096:
            return Declined("its rows do not suit vectors and the stack, or its sums are too long")
        return _product_kernel(pattern)


@functools.cache
def _product_kernel(p: MatrixProduct) -> LibraryKernel:
    symbol = f"product_{p.batch}_{p.rows}_{p.columns}_{p.depth}"
    return LibraryKernel(LIBRARY_CC(PRODUCT.format(symbol=symbol, p=p)), symbol, grid=(p.batch, 1, 1))


def generator() -> CodeGenerator:
    return PortableCodeGenerator(PortableTarget(language="c", compile=CC, cores=1), libraries=[Products()])
