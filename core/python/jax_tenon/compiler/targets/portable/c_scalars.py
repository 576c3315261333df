"""LLVM's operations on one lane, as C expressions that are defined for every operand.

Integers are unsigned, so they wrap. An address is an integer too, since one may be formed and never used.
Where LLVM gives poison, any value will do. An expression rounds at most once, so C cannot contract it.
"""

from __future__ import annotations

import math
import struct

C_TYPES = {
    "i1": "_Bool",
    **{f"i{bits}": f"uint{bits}_t" for bits in (8, 16, 32, 64)},
    "float": "float",
    "double": "double",
    "ptr": "uintptr_t",
    "void": "void",
}
BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "float": 32, "double": 64}

PRELUDE = """\
/* Kernels from Tenon. Compile them as C11, with no option that changes floating-point results. */
#include <float.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __FAST_MATH__
#error "these kernels need IEEE arithmetic, so do not compile them with -ffast-math"
#endif
#if defined __FINITE_MATH_ONLY__ && __FINITE_MATH_ONLY__
#error "these kernels need infinities and NaNs, so do not compile them with -ffinite-math-only"
#endif
#if defined __GNUC__ && !defined __clang__ && !defined __STRICT_ANSI__
#error "compile these kernels with -std=c11: in its own dialects GCC fuses separate statements"
#endif
#if defined __BYTE_ORDER__ && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "arrays are little-endian"
#endif
_Static_assert(FLT_MANT_DIG == 24 && DBL_MANT_DIG == 53, "floats must be IEEE binary32 and binary64");
_Static_assert(FLT_EVAL_METHOD == 0 || FLT_EVAL_METHOD == 16, "floats must be computed in their own type");
_Static_assert((unsigned)-1 == UINT32_MAX, "int must have 32 bits");
_Static_assert((int32_t)UINT32_MAX == -1 && (int32_t)UINT32_MAX >> 1 == -1, "signed integers must wrap");

void* memcpy(void* restrict, const void* restrict, size_t);
float sqrtf(float), fmaf(float, float, float);
double sqrt(double), fma(double, double, double);

typedef union { float number; uint32_t bits; } Float;
typedef union { double number; uint64_t bits; } Double;
"""

_COUNT_ONES = """\
static uint64_t count_ones(uint64_t x) {
  x -= x >> 1 & 0x5555555555555555u;
  x = (x & 0x3333333333333333u) + (x >> 2 & 0x3333333333333333u);
  return ((x + (x >> 4)) & 0x0f0f0f0f0f0f0f0fu) * 0x0101010101010101u >> 56;
}
"""
_BIT_LENGTH = """\
static uint64_t bit_length(uint64_t x) {
  uint64_t length = 0;
  for (int step = 32; step; step /= 2)
    if (x >> step) x >>= step, length += (uint64_t)step;
  return length + x;
}
"""
HELPERS = {"count_ones": _COUNT_ONES, "bit_length": _BIT_LENGTH}

_FLOAT_OPERATORS = {"fadd": "+", "fsub": "-", "fmul": "*", "fdiv": "/"}
_UNSIGNED_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "udiv": "/", "urem": "%", "and": "&", "or": "|", "xor": "^",
}  # fmt: skip
_SIGNED_OPERATORS = {"sdiv": "/", "srem": "%"}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
BINARY = frozenset({*_FLOAT_OPERATORS, *_UNSIGNED_OPERATORS, *_SIGNED_OPERATORS, "shl", "lshr", "ashr"})
CONVERSIONS = frozenset({"trunc", "zext", "sext", "fpext", "fptrunc", "sitofp", "uitofp", "fptosi", "fptoui"})


def is_float(type: str) -> bool:
    return type in ("float", "double")


def literal(text: str, type: str) -> str:
    if text in ("poison", "undef", "zeroinitializer", "null", "false"):
        text = "0"
    if not is_float(type):
        bits = BITS.get(type, 32)
        number = (1 if text == "true" else int(text)) % (1 << bits)
        return f"UINT64_C({number})" if bits == 64 else f"{number}u"
    (value,) = struct.unpack(">d", int(text, 16).to_bytes(8, "big"))
    if not math.isfinite(value):
        pattern = int.from_bytes(struct.pack(">f" if type == "float" else ">d", value), "big")
        return from_bits(f"{pattern:#x}u", type)
    digits, _, exponent = value.hex().partition("p")
    return f"({digits.rstrip('0')}p{exponent}{'f' * (type == 'float')})"


def to_bits(x: str, type: str) -> str:
    return f"({type.title()}){{{x}}}.bits" if is_float(type) else x


def from_bits(x: str, type: str) -> str:
    return f"({type.title()}){{.bits = {x}}}.number" if is_float(type) else x


def signed(x: str, type: str) -> str:
    return f"(-(int32_t){x})" if type == "i1" else f"(int{BITS[type]}_t){x}"


def _wrapped(x: str, type: str) -> str:
    return f"({x}) & 1" if type == "i1" else f"({C_TYPES[type]})({x})"


def binary(opcode: str, type: str, a: str, b: str) -> str:
    if opcode in _FLOAT_OPERATORS:
        return f"{a} {_FLOAT_OPERATORS[opcode]} {b}"
    bits = BITS[type]
    if opcode in _SIGNED_OPERATORS:
        return _wrapped(f"{signed(a, type)} {_SIGNED_OPERATORS[opcode]} {signed(b, type)}", type)
    if opcode == "ashr":
        return _wrapped(f"{signed(a, type)} >> ({b} & {bits - 1})", type)
    left = a if bits >= 32 else f"(uint32_t){a}"  # or it would become an int, which can overflow
    if opcode in _UNSIGNED_OPERATORS:
        result = f"{left} {_UNSIGNED_OPERATORS[opcode]} {b}"
    else:
        result = f"{left} {'<<' if opcode == 'shl' else '>>'} ({b} & {bits - 1})"
    return result if bits >= 32 else _wrapped(result, type)


def comparison(predicate: str, type: str, a: str, b: str) -> str:
    if predicate == "uno":
        return f"({a} != {a}) | ({b} != {b})"
    if is_float(type) and predicate not in ("oeq", "une", "olt", "ole"):
        raise NotImplementedError(f"no C for fcmp {predicate}")
    if predicate[0] == "s":
        a, b = signed(a, type), signed(b, type)
    return f"{a} {_RELATIONS[predicate[-2:]]} {b}"


def conversion(opcode: str, source: str, target: str, x: str) -> str:
    if opcode in ("fptosi", "fptoui"):
        bits, suffix = BITS[target], "f" * (source == "float")
        if opcode == "fptoui":
            return f"{x} > 0 && {x} < 0x1p{bits}{suffix} ? ({C_TYPES[target]}){x} : 0"
        limit = f"0x1p{bits - 1}{suffix}"
        inside = f"{x} > -{limit} && {x} < {limit}"
        return _wrapped(f"{inside} ? {signed(x, target)} : INT{bits}_MIN", target)
    return _wrapped(signed(x, source) if opcode in ("sext", "sitofp") else x, target)


def intrinsic(name: str, type: str, *operands: str) -> str:
    a, bits = operands[0], BITS[type]
    sign, size = f"{1 << bits - 1:#x}u", f"{(1 << bits - 1) - 1:#x}u"
    match name:
        case "sqrt" | "fma":
            return f"{name}{'f' * (type == 'float')}({', '.join(operands)})"
        case "fabs":
            return from_bits(f"{to_bits(a, type)} & {size}", type)
        case "copysign":
            return from_bits(f"({to_bits(a, type)} & {size}) | ({to_bits(operands[1], type)} & {sign})", type)
        case "smin" | "umin" | "smax" | "umax":
            b = operands[1]
            less = comparison(f"{name[0]}lt", type, a, b)
            return f"{less} ? {a} : {b}" if name.endswith("min") else f"{less} ? {b} : {a}"
        case "ctpop":
            return _wrapped(f"count_ones({a})", type)
        case "ctlz":
            return _wrapped(f"{bits} - bit_length({a})", type)
    raise NotImplementedError(f"no C for llvm.{name}")
