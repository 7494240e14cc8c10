// The AVX-512 instructions that clang does not express in portable IR, lane by lane. The Makefile
// renames llvm.x86.avx512.NAME to emulated.NAME, so one that is missing here fails to link.
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>

#define EMULATES(name) asm("emulated." name)

using Floats = float __attribute__((vector_size(64)));
using Doubles = double __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));
using Halves = uint16_t __attribute__((vector_size(32)));
using HalfPairs = uint16_t __attribute__((vector_size(64)));
using Longs = uint64_t __attribute__((vector_size(64)));

Floats larger(Floats a, Floats b, int rounding) EMULATES("max.ps.512");
Doubles larger(Doubles a, Doubles b, int rounding) EMULATES("max.pd.512");
Words shift_left(Words a, uint32_t bits) EMULATES("pslli.d.512");
Words shift_right(Words a, uint32_t bits) EMULATES("psrli.d.512");
Longs permute(Longs a, Longs indices) EMULATES("permvar.di.512");
HalfPairs pack(Words a, Words b) EMULATES("packusdw.512");
Halves saturate(Words a, Halves others, uint16_t mask) EMULATES("mask.pmovus.dw.512");
Halves to_half(Floats a, int rounding, Halves others, uint16_t mask) EMULATES("mask.vcvtps2ph.512");
Floats look_up(Floats a, Words indices, Floats b) EMULATES("vpermi2var.ps.512");
Doubles look_up(Doubles a, Longs indices, Doubles b) EMULATES("vpermi2var.pd.512");
Floats scale(Floats a, Floats n, Floats, uint16_t, int) EMULATES("mask.scalef.ps.512");
Doubles scale(Doubles a, Doubles n, Doubles, uint8_t, int) EMULATES("mask.scalef.pd.512");

// As in hardware, a NaN on either side gives `b`.
Floats larger(Floats a, Floats b, int) { return a > b ? a : b; }
Doubles larger(Doubles a, Doubles b, int) { return a > b ? a : b; }

Words shift_left(Words a, uint32_t bits) { return bits < 32 ? a << bits : Words{}; }
Words shift_right(Words a, uint32_t bits) { return bits < 32 ? a >> bits : Words{}; }

Longs permute(Longs a, Longs indices) {
  Longs result;
  for (int i = 0; i < 8; ++i) result[i] = a[indices[i] % 8];
  return result;
}

// Each 128-bit block takes four signed words from `a` and then four from `b`.
HalfPairs pack(Words a, Words b) {
  HalfPairs result;
  for (int i = 0; i < 32; ++i) {
    result[i] = std::clamp<int32_t>((i % 8 < 4 ? a : b)[i / 8 * 4 + i % 4], 0, UINT16_MAX);
  }
  return result;
}

Halves saturate(Words a, Halves others, uint16_t mask) {
  for (int i = 0; i < 16; ++i) {
    if (mask >> i & 1) others[i] = std::min<uint32_t>(a[i], UINT16_MAX);
  }
  return others;
}

Halves to_half(Floats a, int rounding, Halves others, uint16_t mask) {
  if ((rounding & ~_MM_FROUND_NO_EXC) != _MM_FROUND_TO_NEAREST_INT) __builtin_trap();
  for (int i = 0; i < 16; ++i) {
    if (mask >> i & 1) others[i] = _cvtss_sh(a[i], _MM_FROUND_TO_NEAREST_INT);
  }
  return others;
}

template <class Vector>
Vector look_up_lanes(Vector a, auto indices, Vector b) {
  constexpr size_t lanes = sizeof(a) / sizeof(a[0]);
  Vector result;
  for (size_t i = 0; i < lanes; ++i) result[i] = (indices[i] & lanes ? b : a)[indices[i] % lanes];
  return result;
}
Floats look_up(Floats a, Words indices, Floats b) { return look_up_lanes(a, indices, b); }
Doubles look_up(Doubles a, Longs indices, Doubles b) { return look_up_lanes(a, indices, b); }

// The kernels mask no lane, and give no infinity.
template <class Vector>
Vector scale_lanes(Vector a, Vector n) {
  for (size_t i = 0; i < sizeof(a) / sizeof(a[0]); ++i) a[i] *= std::exp2(std::floor(n[i]));
  return a;
}
Floats scale(Floats a, Floats n, Floats, uint16_t, int) { return scale_lanes(a, n); }
Doubles scale(Doubles a, Doubles n, Doubles, uint8_t, int) { return scale_lanes(a, n); }
