// exp and log, for just the arguments that a softmax has.
#pragma once

#include <array>
#include <numbers>

#include "cpu/simd/vec.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

template <class C>
inline constexpr int kMantissaBits = std::numeric_limits<C>::digits - 1;
template <class C>
inline constexpr int kExponentBias = std::numeric_limits<C>::max_exponent - 1;
// The number whose last place is worth 1: adding it rounds to an integer, left in the low bits.
template <class C>
inline constexpr C kRounder = Integer<C>(1) << kMantissaBits<C>;

template <class C, size_t N>
Vec<C> horner(Vec<C> x, const std::array<C, N>& coefficients) {
  Vec<C> sum(coefficients[N - 1]);
#pragma GCC unroll 8
  for (size_t i = N - 1; i > 0; --i) sum = fmadd(sum, x, Vec<C>(coefficients[i - 1]));
  return sum;
}

template <class C, size_t N>
Vec<C> polynomial(Vec<C> x, const std::array<C, N>& coefficients) {
  if constexpr (N > 5) {
    // Even and odd terms apart, which halves a long chain of dependent steps.
    const auto every_other = [&]<size_t... I>(size_t first, std::index_sequence<I...>) {
      return horner(x * x, std::array{coefficients[first + 2 * I]...});
    };
    const Vec<C> rest = fmadd(every_other(2, std::make_index_sequence<(N - 1) / 2>()), x,
                              every_other(1, std::make_index_sequence<N / 2>()));
    return fmadd(rest, x, Vec<C>(coefficients[0]));
  } else {
    return horner(x, coefficients);
  }
}

// Minimax fits of (exp(r) - 1) / r for |r| <= ln(2) / 2. They give exp(r) to 9.2e-8 and 3.4e-18.
template <class C>
inline constexpr std::array<float, 5> kExpSeries = {0.999999707f, 0.499991492f, 0.166676367f,
                                                    0.0418979776f, 0.00829030157f};
template <>
inline constexpr std::array<double, 11> kExpSeries<double> = {1.0,
                                                              0.500000000000001251,
                                                              0.166666666666662168,
                                                              0.0416666666665177053,
                                                              0.00833333333354987664,
                                                              0.00138888889463880957,
                                                              0.000198412694365327404,
                                                              2.48014905970120443e-5,
                                                              2.75576268375512271e-6,
                                                              2.7631049045249451e-7,
                                                              2.49914154784316938e-8};

// x - n * ln(2), for an integer n.
template <class C>
Vec<C> minus_ln2_times(Vec<C> n, Vec<C> x) {
#if defined(__FMA__) || defined(__aarch64__)
  // The product is exact, so only the constant errs: by 0.02 eps in float, and 0.15 in double.
  return fmadd(n, Vec<C>(-std::numbers::ln2_v<C>), x);
#else
  constexpr long double kHigh = 355.0L / 512;  // Short enough that its product is exact.
  return x - n * Vec<C>(C(kHigh)) - n * Vec<C>(C(std::numbers::ln2_v<long double> - kHigh));
#endif
}

// exp(x) - Minus as 2^n * exp(r), for a whole n.
template <int Minus, class C>
Vec<C> exp_from_series(Vec<C> x) {
  // At the floor, n plus the bias is 0: the bits of 2^n are then those of zero.
  x = clamp_min(x, Vec<C>(-kExponentBias<C> * std::numbers::ln2_v<C>));
  const Vec<C> rounder(kRounder<C> + kExponentBias<C>);
  const Vec<C> biased = fmadd(x, Vec<C>(std::numbers::log2e_v<C>), rounder);
  const auto power = bit_cast<Vec<C>>(bit_cast<Bits<C>>(biased) << kMantissaBits<C>);
  const Vec<C> r = minus_ln2_times(biased - rounder, x);
  const Vec<C> series = polynomial(r, kExpSeries<C>);
  if constexpr (Minus == 0) {
    // Not power * r first: that product would be flushed while the result is still normal.
    return fmadd(series, r, Vec<C>(1)) * power;
  } else {
    return fmadd(series * r, power, power - Vec<C>(Minus));
  }
}

#ifdef CPU_CAPABILITY_AVX512
// One instruction looks up a table of two vectors. This one has the powers of 2 from 1 up to 2.
template <class C>
inline constexpr auto kRootsOfTwo = [] {
  std::array<C, 2 * kLanes<C>> roots;
  for (size_t i = 0; i < roots.size(); ++i) {
    long double sum = 1;
    for (int k = 24; k > 0; --k)
      sum = 1 + sum * std::numbers::ln2_v<long double> * i / roots.size() / k;
    roots[i] = sum;
  }
  return roots;
}();

// As kExpSeries, for the r that the table leaves. They give exp(r) to 5.4e-8 and 7e-18.
template <class C>
inline constexpr std::array<float, 2> kShortExpSeries = {1.00001468f, 0.50000056f};
template <>
inline constexpr std::array<double, 6> kShortExpSeries<double> = {
    1.00000000000000223,   0.499999999999997144,   0.166666666628492938,
    0.0416666666831273678, 0.00833349619203206385, 0.00138887700608133626};

// exp(x) as 2^n * exp(r), where the fraction of n comes from the table.
template <class C>
Vec<C> exp_from_table(Vec<C> x) {
  const C* const roots = kRootsOfTwo<C>.data();
  x = clamp_min(x, Vec<C>(-kExponentBias<C>));
  const Vec<C> rounder(C(1.5) * kRounder<C> / kRootsOfTwo<C>.size());
  const Vec<C> biased = fmadd(x, Vec<C>(std::numbers::log2e_v<C>), rounder), n = biased - rounder;
  const Vec<C> r = minus_ln2_times(n, x);
  const Vec<C> root = look_up(load<C>(roots), load<C>(roots + kLanes<C>), biased);
  return times_two_to_floor(fmadd(polynomial(r, kShortExpSeries<C>), r * root, root), n);
}
#endif

// exp(x) for x <= 0. The relative error is at most (2 + |x| / 6) eps. exp(0) is exactly 1, a result
// below the smallest normal number is 0, and NaN stays NaN.
template <class C>
Vec<C> exp_nonpositive(Vec<C> x) {
#ifdef CPU_CAPABILITY_AVX512
  return exp_from_table(x);
#else
  return exp_from_series<0>(x);
#endif
}

template <class C>
Vec<C> expm1_nonpositive(Vec<C> x) {
  return exp_from_series<1>(x);
}

// Taylor's series of (2 * atanh(s) / s - 2) / s^2 in s^2, enough for |s| <= 0.172.
template <class C>
inline constexpr auto kAtanhSeries = [] {
  std::array<C, sizeof(C) == 4 ? 4 : 10> series;
  for (size_t i = 0; i < series.size(); ++i) series[i] = C(2) / (2 * i + 3);
  return series;
}();

// log(1 + x) for finite x >= 0, within 2 eps. -1 gives -inf, and NaN stays NaN.
template <class C>
Vec<C> log1p_nonnegative(Vec<C> x) {
  // 1 + x = 2^n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  const Vec<C> one(1);
  const auto bits = bit_cast<Bits<C>>(one + x);
  const auto exponent =
      (bits - bit_cast<Integer<C>>(std::numbers::sqrt2_v<C> / 2)) >> kMantissaBits<C>;
  const Vec<C> n =
      bit_cast<Vec<C>>(exponent | bit_cast<Integer<C>>(kRounder<C>)) - Vec<C>(kRounder<C>);
  // From x itself, not from the rounded 1 + x, so that a small x keeps all its digits.
  const auto shrink = bit_cast<Vec<C>>(bit_cast<Integer<C>>(C(1)) - (exponent << kMantissaBits<C>));
  const Vec<C> f = fmadd(x, shrink, shrink - one);
  // log(1 + f) = 2 * atanh(s), and 2 * s = f - s * f.
  const Vec<C> s = f / (Vec<C>(2) + f);
  const Vec<C> log = fmadd(s, fmadd(s * s, polynomial(s * s, kAtanhSeries<C>), Vec<C>(0) - f), f);
  return if_equal(x, Vec<C>(-1), Vec<C>(-kInfinity<C>),
                  fmadd(n, Vec<C>(std::numbers::ln2_v<C>), log));
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
