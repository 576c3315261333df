// The DPAS builtins of cl_intel_subgroup_matrix_multiply_accumulate, for sub-groups of 16.
//
// Lane k holds column k of A, an element for each row. Lane n holds column n of B, two rows in each
// int with the earlier in the low half, and column n of the accumulator.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

// Inlining would double the time that a product takes to build.
#define OVERLOADABLE __attribute__((overloadable, noinline))
#define WIDEN_f16(N, bits) convert_float##N(as_half##N(bits))
#define WIDEN_bf16(N, bits) as_float##N(convert_uint##N(as_ushort##N(bits)) << 16)

#define MATRIX_MAD(TYPE, ROWS)                                               \
  OVERLOADABLE float##ROWS intel_sub_group_##TYPE##_##TYPE##_matrix_mad_k16( \
      short##ROWS a, int8 b, float##ROWS sum) {                              \
    const float##ROWS left = WIDEN_##TYPE(ROWS, a);                          \
    float right[16];                                                         \
    vstore16(WIDEN_##TYPE(16, as_short16(b)), 0, right);                     \
    _Pragma("nounroll") for (uint k = 0; k < 16; ++k) {                      \
      sum += intel_sub_group_shuffle(left, k) * right[k];                    \
    }                                                                        \
    return sum;                                                              \
  }

#define MATRIX_MADS(TYPE) \
  MATRIX_MAD(TYPE, ) MATRIX_MAD(TYPE, 2) MATRIX_MAD(TYPE, 4) MATRIX_MAD(TYPE, 8)

MATRIX_MADS(f16)
MATRIX_MADS(bf16)
