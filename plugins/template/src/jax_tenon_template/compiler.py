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

CC = CompilerCommand("cc", "-std=c11", "-O1", "-fPIC", "-shared", "{source}.c", "-o", "{object}", "-lm")

PRODUCT = """
#include <stdint.h>

void {symbol}(void* const* arguments, uint32_t core, const volatile int32_t* stop) {{
  const float (*left)[{p.rows}][{p.depth}] = arguments[0];
  const float (*right)[{p.depth}][{p.columns}] = arguments[1];
  float (*result)[{p.rows}][{p.columns}] = arguments[2];
  for (int64_t i = 0; i < {p.rows}; ++i) {{
    for (int64_t j = 0; j < {p.columns}; ++j) {{
      float total = 0;
      for (int64_t k = 0; k < {p.depth}; ++k) total += left[core][i][k] * right[core][k][j];
      result[core][i][j] = total;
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
        return _product_kernel(pattern)


@functools.cache
def _product_kernel(p: MatrixProduct) -> LibraryKernel:
    symbol = f"product_{p.batch}_{p.rows}_{p.columns}_{p.depth}"
    return LibraryKernel(CC(PRODUCT.format(symbol=symbol, p=p)), symbol, grid=(p.batch, 1, 1))


def generator() -> CodeGenerator:
    return PortableCodeGenerator(PortableTarget(language="c", compile=CC, cores=1), libraries=[Products()])
