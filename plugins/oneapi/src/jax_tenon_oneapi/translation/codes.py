"""Numbers from the SPIR-V specification, and which of them LLVM's instructions become."""

from __future__ import annotations

from enum import IntEnum


class Code(IntEnum):
    UNDEF = 1
    EXTENSION = 10
    EXT_INST_IMPORT = 11
    EXT_INST = 12
    MEMORY_MODEL = 14
    ENTRY_POINT = 15
    EXECUTION_MODE = 16
    CAPABILITY = 17
    TYPE_VOID = 19
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_ARRAY = 28
    TYPE_POINTER = 32
    TYPE_FUNCTION = 33
    CONSTANT_TRUE = 41
    CONSTANT_FALSE = 42
    CONSTANT = 43
    CONSTANT_COMPOSITE = 44
    FUNCTION = 54
    FUNCTION_PARAMETER = 55
    FUNCTION_END = 56
    FUNCTION_CALL = 57
    VARIABLE = 59
    LOAD = 61
    STORE = 62
    PTR_ACCESS_CHAIN = 67
    DECORATE = 71
    COMPOSITE_EXTRACT = 81
    COMPOSITE_INSERT = 82
    COPY_OBJECT = 83
    U_CONVERT = 113
    BITCAST = 124
    F_NEGATE = 127
    SELECT = 169
    CONTROL_BARRIER = 224
    ATOMIC_COMPARE_EXCHANGE = 230
    PHI = 245
    LABEL = 248
    BRANCH = 249
    BRANCH_CONDITIONAL = 250
    RETURN = 253
    RETURN_VALUE = 254
    SUBGROUP_SHUFFLE_INTEL = 5571
    ATOMIC_F_ADD = 6035


class Capability(IntEnum):
    ADDRESSES = 4
    LINKAGE = 5
    KERNEL = 6
    VECTOR16 = 7
    FLOAT16 = 9
    FLOAT64 = 10
    INT64 = 11
    INT64_ATOMICS = 12
    INT16 = 22
    INT8 = 39
    SUBGROUP_DISPATCH = 58
    SUBGROUP_SHUFFLE_INTEL = 5568
    ATOMIC_FLOAT32_ADD = 6033
    ATOMIC_FLOAT64_ADD = 6034


class Decoration(IntEnum):
    BUILT_IN = 11
    CONSTANT = 22
    LINKAGE = 41
    ALIGNMENT = 44
    USER_SEMANTIC = 5635


class Storage(IntEnum):
    INPUT = 1
    WORKGROUP = 4
    CROSS_WORKGROUP = 5


class Mode(IntEnum):
    LOCAL_SIZE = 17
    CONTRACTION_OFF = 31
    SUBGROUP_SIZE = 35


class Scope(IntEnum):
    DEVICE = 1
    WORKGROUP = 2


class Semantics(IntEnum):
    RELAXED = 0
    SEQUENTIALLY_CONSISTENT = 0x10
    WORKGROUP_MEMORY = 0x100
    CROSS_WORKGROUP_MEMORY = 0x200


MAGIC = 0x07230203
KERNEL_MODEL = 6
ALIGNED = 2

ARITHMETIC = {
    "add": 128,
    "sub": 130,
    "mul": 132,
    "udiv": 134,
    "sdiv": 135,
    "urem": 137,
    "srem": 138,
    "fadd": 129,
    "fsub": 131,
    "fmul": 133,
    "fdiv": 136,
    "lshr": 194,
    "ashr": 195,
    "shl": 196,
    "or": 197,
    "xor": 198,
    "and": 199,
}
LOGIC = {"eq": 164, "ne": 165, "xor": 165, "or": 166, "and": 167}
COMPARISONS = {
    "eq": 170,
    "ne": 171,
    "ult": 176,
    "slt": 177,
    "ule": 178,
    "sle": 179,
    "uno": 163,
    "oeq": 180,
    "une": 183,
    "olt": 184,
    "ole": 188,
}
CONVERSIONS = {
    "fptoui": 109,
    "fptosi": 110,
    "sitofp": 111,
    "uitofp": 112,
    "trunc": 113,
    "zext": 113,
    "sext": 114,
    "fptrunc": 115,
    "fpext": 115,
    "bitcast": 124,
}
ATOMICS = {"add": 234, "min": 236, "umin": 237, "max": 238, "umax": 239, "and": 240, "or": 241, "xor": 242}
# LLVM's intrinsics, as functions of OpenCL's extended instruction set.
INTRINSICS = {
    "ceil": 12,
    "copysign": 13,
    "fabs": 23,
    "floor": 25,
    "fma": 26,
    "roundeven": 53,
    "sqrt": 61,
    "ctlz": 151,
    "smax": 156,
    "umax": 157,
    "smin": 158,
    "umin": 159,
    "ctpop": 166,
}
BUILT_INS = {
    "tenon.group": ("__spirv_BuiltInWorkgroupId", 26),
    "tenon.thread": ("__spirv_BuiltInLocalInvocationId", 27),
}
BARRIERS = {
    "tenon.barrier": Semantics.WORKGROUP_MEMORY,
    "tenon.device_barrier": Semantics.WORKGROUP_MEMORY | Semantics.CROSS_WORKGROUP_MEMORY,
}
