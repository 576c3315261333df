// Householder reflections, one at a time, with LAPACK's signs. Each column lies along the vectors.
#pragma once

#include <cfloat>

#include "linalg_blocks.h"

namespace tenon::cpu::linalg {
namespace {

// Calls `step(start, lanes)` for each vector from `begin` up to `end`.
template <typename Real, typename Step>
[[gnu::always_inline]] inline void ForVectors(int64_t begin, int64_t end, Step step) {
  for (; begin + kLanes<Real> <= end; begin += kLanes<Real>) step(begin, kLanes<Real>);
  if (begin < end) step(begin, static_cast<int>(end - begin));
}

// The products of `v` with several rows, leaving out their first elements.
template <int Count, typename Real>
[[gnu::always_inline]] inline void TailProducts(Real* products, const Real* v, Rows<const Real> c,
                                                int64_t length) {
  constexpr int kChains = Count < 4 ? 4 / Count : 1;  // to hide the latency of an addition
  Vector<Real> sums[Count][kChains] = {};
  const auto add = [&](int64_t i, int lanes, int chain) __attribute__((always_inline)) {
    const Vector<Real> x = Load(v + i, lanes);
#pragma GCC unroll 4
    for (int k = 0; k < Count; ++k) sums[k][chain] += x * Load(c[k] + i, lanes);
  };
  int64_t i = 1;
  for (; i + kChains * kLanes<Real> <= length; i += kChains * kLanes<Real>) {
#pragma GCC unroll 4
    for (int n = 0; n < kChains; ++n) add(i + n * kLanes<Real>, kLanes<Real>, n);
  }
  ForVectors<Real>(i, length, [&](int64_t start, int lanes) { add(start, lanes, 0); });
#pragma GCC unroll 4
  for (int k = 0; k < Count; ++k) {
#pragma GCC unroll 4
    for (int n = 1; n < kChains; ++n) sums[k][0] += sums[k][n];
    products[k] = SumOfLanes<Real>(sums[k][0]);
  }
}

template <int Count, typename Real>
[[gnu::always_inline]] inline void ReflectGroup(Rows<Real> c, const Real* v, Real tau,
                                                int64_t length) {
  Real weights[Count];
  TailProducts<Count>(weights, v, c.Const(), length);
#pragma GCC unroll 4
  for (int k = 0; k < Count; ++k) {
    weights[k] = tau * (weights[k] + c[k][0]);
    c[k][0] -= weights[k];
  }
  ForVectors<Real>(1, length, [&](int64_t i, int lanes) {
    const Vector<Real> x = Load(v + i, lanes);
    Vector<Real> y[Count];
#pragma GCC unroll 4
    for (int k = 0; k < Count; ++k) y[k] = Load(c[k] + i, lanes) - weights[k] * x;
#pragma GCC unroll 4
    for (int k = 0; k < Count; ++k) Store(c[k] + i, y[k], lanes);
  });
}

// The first element of `v` counts as 1.
template <typename Real>
[[gnu::noinline]] void Reflect(Rows<Real> c, const Real* v, Real tau, int64_t length,
                               int64_t count) {
  if (tau == 0) return;
  int64_t k = 0;
  for (; k + 4 <= count; k += 4) ReflectGroup<4>(c.From(k, 0), v, tau, length);
  if ((count & 2) != 0) ReflectGroup<2>(c.From(k, 0), v, tau, length);
  if ((count & 1) != 0) ReflectGroup<1>(c.From(count - 1, 0), v, tau, length);
}

template <typename Real>
void ScaleTail(Real* x, int64_t length, Real factor) {
  ForVectors<Real>(1, length,
                   [&](int64_t i, int lanes) { Store(x + i, Load(x + i, lanes) * factor, lanes); });
}

template <typename Real>
Real SquaresOfTail(const Real* x, int64_t length) {
  Real sum = 0;
  TailProducts<1>(&sum, x, Rows<const Real>{x, 0}, length);
  return sum;
}

// Replaces `x` by its image and the reflector's tail, and returns tau.
template <typename Real>
Real MakeReflector(Real* x, int64_t length) {
  constexpr Real kTiny =
      sizeof(Real) == 4 ? FLT_MIN / FLT_EPSILON / FLT_EPSILON : DBL_MIN / DBL_EPSILON / DBL_EPSILON;
  Real head = x[0], squares = SquaresOfTail(x, length);
  int exponent = 0;
  if (squares < kTiny || head * head + squares > 1 / kTiny || length == 1) {
    double largest = 0;
    // GCC 12 for AArch64 crashes as it vectorises a loop of `fmax`.
    for (int64_t i = 1; i < length; ++i) {
      largest = __builtin_fabs(x[i]) > largest ? __builtin_fabs(x[i]) : largest;
    }
    if (largest == 0) return 0;
    largest = __builtin_fmax(largest, __builtin_fabs(head));
    if (largest <= DBL_MAX) __builtin_frexp(largest, &exponent);
    for (int64_t i = 0; i < length; ++i) x[i] = static_cast<Real>(__builtin_ldexp(x[i], -exponent));
    head = x[0];
    squares = SquaresOfTail(x, length);
  }
  const Real norm = SquareRoot(head * head + squares);
  const Real image = __builtin_signbit(head) ? norm : -norm;
  ScaleTail(x, length, 1 / (head - image));
  x[0] = exponent == 0 ? image : static_cast<Real>(__builtin_ldexp(image, exponent));
  return (image - head) / image;
}

template <typename Real>
void Qr(Real* data, Real* taus, int64_t length, int64_t columns) {
  const Rows<Real> a{data, length};
  for (int64_t j = 0; j < Min(length, columns); ++j) {
    taus[j] = MakeReflector(a[j] + j, length - j);
    Reflect(a.From(j + 1, j), a[j] + j, taus[j], length - j, columns - j - 1);
  }
}

template <typename Real>
void ApplyQ(Real* c, const Real* packed, const Real* taus, int64_t length, int64_t columns,
            int64_t reflectors, int64_t transpose) {
  for (int64_t step = 0; step < reflectors; ++step) {
    const int64_t j = transpose != 0 ? step : reflectors - 1 - step;
    Reflect(Rows<Real>{c + j, length}, packed + j * length + j, taus[j], length - j, columns);
  }
}

template <typename Real>
void FormQ(Real* data, const Real* taus, int64_t length, int64_t columns, int64_t reflectors) {
  const Rows<Real> a{data, length};
  for (int64_t j = columns - 1; j >= 0; --j) {
    Real* column = a[j];
    const bool is_given = j < reflectors;
    if (is_given) {
      Reflect(a.From(j + 1, j), column + j, taus[j], length - j, columns - j - 1);
      ScaleTail(column + j, length - j, -taus[j]);
    }
    __builtin_memset(column, 0, (is_given ? j : length) * sizeof(Real));
    column[j] = is_given ? 1 - taus[j] : 1;
  }
}

}  // namespace
}  // namespace tenon::cpu::linalg
