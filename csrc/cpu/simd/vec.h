// at::vec, and the few primitives that it lacks.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <c10/core/ScalarType.h>

#include <limits>

#include "cpu/plan.h"
#include "cpu/simd/native.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// Throughout, C is the compute type, float or double, and T is a type in memory.
template <class C>
using Vec = at::vec::Vectorized<C>;

template <class C>
inline constexpr int64_t kLanes = Vec<C>::size();

template <class C>
inline constexpr C kInfinity = std::numeric_limits<C>::infinity();

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
inline constexpr InstructionSet kInstructionSet{.vector_bytes = sizeof(Vec<float>),
                                                .can_stream = true};
#elif defined(__x86_64__)
inline constexpr InstructionSet kInstructionSet{.vector_bytes = sizeof(Vec<float>),
                                                .is_emulated = true};
#else
inline constexpr InstructionSet kInstructionSet{.vector_bytes = sizeof(Vec<float>)};
#endif

template <class C, size_t N>
using Vecs = std::array<Vec<C>, N>;

template <class T, int N = kLanes<T>>
using Native = typename NativeOf<T, N>::type;

template <class C>
using Integer = std::conditional_t<sizeof(C) == 4, uint32_t, uint64_t>;
template <class C>
using Bits = Native<Integer<C>, kLanes<C>>;

// A mask is a vector whose lanes have every bit set or none, as comparisons give.
template <class C>
Vec<C> select(Vec<C> mask, Vec<C> chosen, Vec<C> otherwise) {
#ifdef CPU_CAPABILITY_AVX512
  // One instruction, where blendv first makes a mask register.
  const auto bits = bit_cast<Bits<C>>(mask);
  return bit_cast<Vec<C>>((bits & bit_cast<Bits<C>>(chosen)) |
                          (~bits & bit_cast<Bits<C>>(otherwise)));
#else
  return Vec<C>::blendv(otherwise, chosen, mask);
#endif
}

// select(a == b, chosen, otherwise), with no mask in between where the processor has none.
template <class C>
Vec<C> if_equal(Vec<C> a, Vec<C> b, Vec<C> chosen, Vec<C> otherwise) {
#ifdef CPU_CAPABILITY_AVX512
  using V = Native<C>;
  return bit_cast<Vec<C>>(bit_cast<V>(a) == bit_cast<V>(b) ? bit_cast<V>(chosen)
                                                           : bit_cast<V>(otherwise));
#else
  return select(a == b, chosen, otherwise);
#endif
}

#ifdef CPU_CAPABILITY_AVX512
// The lanes of `a` and on into `b` that the lowest bits of `index` name.
inline Vec<float> look_up(Vec<float> a, Vec<float> b, Vec<float> index) {
  return _mm512_permutex2var_ps(a, bit_cast<__m512i>(index), b);
}
inline Vec<double> look_up(Vec<double> a, Vec<double> b, Vec<double> index) {
  return _mm512_permutex2var_pd(a, bit_cast<__m512i>(index), b);
}

inline Vec<float> times_two_to_floor(Vec<float> x, Vec<float> n) { return _mm512_scalef_ps(x, n); }
inline Vec<double> times_two_to_floor(Vec<double> x, Vec<double> n) {
  return _mm512_scalef_pd(x, n);
}
#endif

template <class C>
C mask_of(bool condition) {
  return bit_cast<C>(-Integer<C>(condition));
}

// The vector whose lane `i` is lane(i).
template <class T, int N, class Lane>
Native<T, N> native_from_lanes(const Lane& lane) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return Native<T, N>{static_cast<T>(lane(I))...};
  }(std::make_integer_sequence<int, N>());
}

template <class C, class Lane>
Vec<C> from_lanes(const Lane& lane) {
  return bit_cast<Vec<C>>(native_from_lanes<C, kLanes<C>>(lane));
}

template <class C>
Vec<C> lane_numbers() {
  return from_lanes<C>([](int lane) { return lane; });
}

template <class C, class Pick>
Vec<C> pick_lanes(Vec<C> a, Vec<C> b, Pick pick) {
  return bit_cast<Vec<C>>(shuffle<kLanes<C>>(bit_cast<Native<C>>(a), bit_cast<Native<C>>(b), pick));
}

// Applies an operation to two vectors, or to each pair from two arrays of them.
template <class Operation>
struct Elementwise {
  template <class V>
  V operator()(const V& a, const V& b) const {
    if constexpr (requires { a + b; })
      return Operation()(a, b);
    else
      return map(Operation(), a, b);
  }
};
using Add = Elementwise<std::plus<>>;

// May drop a NaN, which the exponentials then find.
struct Maximum {
  auto operator()(const auto& a, const auto& b) const { return clamp_min(a, b); }
};
using Larger = Elementwise<Maximum>;

template <int N, class Value, class Fold>
Value fold_in_pairs(const Value* values, const Fold& fold) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    return fold(fold_in_pairs<N / 2>(values, fold), fold_in_pairs<N - N / 2>(values + N / 2, fold));
  }
}

template <class C, size_t N>
Vecs<C, N> operator&(const Vecs<C, N>& vectors, Vec<C> mask) {
  return map([&](Vec<C> vector) { return vector & mask; }, vectors);
}

// Folds a vector's groups of `Group` lanes together, and leaves the result in every group.
template <int Group = 1, class C, class Fold, int Distance = kLanes<C> / 2>
Vec<C> fold_lanes(Vec<C> vector, const Fold& fold) {
  if constexpr (Distance < Group) {
    return vector;
  } else {
    const auto partners = pick_lanes(vector, vector, [](int i) { return i ^ Distance; });
    return fold_lanes<Group, C, Fold, Distance / 2>(fold(vector, partners), fold);
  }
}

template <class C, size_t N>
Vecs<C, N> sum_lanes(const Vecs<C, N>& vectors) {
  return map([](Vec<C> vector) { return fold_lanes(vector, Add()); }, vectors);
}

// A row's last vector ends where the row does. These are its lanes that the one before lacks.
template <class C>
Vec<C> tail_mask(int64_t length) {
  return lane_numbers<C>() >= Vec<C>(-length & (kLanes<C> - 1));
}

template <class C>
C first_lane(Vec<C> vector) {
  return bit_cast<Native<C>>(vector)[0];
}

// One element in the compute type. A boolean becomes a mask.
template <class C, class T>
C load_one(const T* element) {
  if constexpr (std::is_same_v<T, bool>) {
    return mask_of<C>(*reinterpret_cast<const uint8_t*>(element) != 0);
  } else {
    return static_cast<C>(*element);
  }
}

template <class C, class T>
Vec<C> load(const T* source) {
  if constexpr (std::is_same_v<C, T>) {
    return Vec<C>::loadu(source);
  } else if constexpr (std::is_same_v<C, float> && std::is_same_v<T, bool>) {
#if defined(CPU_CAPABILITY_AVX512)
    const auto bytes =
        _mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
#elif defined(CPU_CAPABILITY_AVX2)
    const auto bytes =
        _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source)));
#else
    Native<uint8_t, kLanes<C>> narrow;
    std::memcpy(&narrow, source, sizeof(narrow));
    const auto bytes = __builtin_convertvector(narrow, Bits<C>);
#endif
    return bit_cast<Vec<C>>(bit_cast<Bits<C>>(bytes) != 0);
  } else if constexpr (std::is_same_v<C, float> && sizeof(T) == 2) {
    Vec<C> vector;
    at::vec::load_to_float(source, vector);
    return vector;
  } else {
    return from_lanes<C>([&](int lane) { return load_one<C>(source + lane); });
  }
}

// Stores the bytes of `value` as elements. Vec::store may alias anything, so a loop that used it
// would reload its pointers at every step. A streaming store goes around the cache, which spares
// reading the line first. It needs an aligned target, and finish_streaming() afterwards.
template <bool Streams, class Element, class Value>
void store_bytes(void* target, const Value& value) {
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  if constexpr (Streams && sizeof(Value) == 16) {
    return _mm_stream_si128(static_cast<__m128i*>(target), bit_cast<__m128i>(value));
  } else if constexpr (Streams && sizeof(Value) == 32) {
    return _mm256_stream_si256(static_cast<__m256i*>(target), bit_cast<__m256i>(value));
  } else if constexpr (Streams) {
    return _mm512_stream_si512(static_cast<__m512i*>(target), bit_cast<__m512i>(value));
  }
#endif
  using Elements = NativeOf<Element, sizeof(Value) / sizeof(Element)>;
  *static_cast<typename Elements::unaligned*>(target) = bit_cast<typename Elements::type>(value);
}

inline void finish_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

// Two vectors as 16-bit floats, rounded to the nearest even.
template <class T>
auto narrowed(Vec<float> first, Vec<float> second) {
#ifdef CPU_CAPABILITY_AVX512
  if constexpr (std::is_same_v<T, c10::BFloat16>) {
    // In half the instructions of at::vec's. A NaN is left as it is, since results are quiet ones.
    const auto rounded = [](Vec<float> vector) {
      const auto bits = bit_cast<__m512i>(vector);
      const __mmask16 is_number = _mm512_cmp_ps_mask(vector, vector, _CMP_ORD_Q);
      const __mmask16 is_odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
      const __m512i half =
          _mm512_mask_blend_epi32(is_odd, _mm512_set1_epi32(0x7fff), _mm512_set1_epi32(0x8000));
      return bit_cast<Native<uint16_t, 32>>(_mm512_mask_add_epi32(bits, is_number, bits, half));
    };
    return shuffle<32>(rounded(first), rounded(second), [](int i) { return 2 * i + 1; });
  } else
#endif
    return at::vec::convert_from_float<T>(first, second);
}

template <bool Streams = false, class C, class T>
void store(T* target, Vec<C> vector) {
  if constexpr (std::is_same_v<C, T>) {
    store_bytes<Streams, C>(target, vector);
  } else if constexpr (std::is_same_v<C, float> && sizeof(T) == 2) {
    using Halves = Native<uint16_t, kLanes<C>>;
    store_bytes<Streams, uint16_t>(target,
                                   bit_cast<std::array<Halves, 2>>(narrowed<T>(vector, vector))[0]);
  } else {
    const auto lanes = bit_cast<Native<C>>(vector);
    for (int lane = 0; lane < kLanes<C>; ++lane) target[lane] = static_cast<T>(lanes[lane]);
  }
}

// Vectors side by side, which share in pairs the work of narrowing to 16 bits. To stream them, it
// is enough that each is aligned.
template <bool Streams = false, class C, class T, size_t N>
void store(T* target, const Vecs<C, N>& vectors) {
  constexpr int64_t lanes = kLanes<C>;
  if constexpr (std::is_same_v<C, float> && sizeof(T) == 2 && N % 2 == 0) {
    unroll<N / 2>([&](size_t i) {
      const auto both = narrowed<T>(vectors[2 * i], vectors[2 * i + 1]);
      if (!Streams) return store_bytes<false, uint16_t>(target + 2 * i * lanes, both);
      const auto [low, high] = bit_cast<std::array<Native<uint16_t, lanes>, 2>>(both);
      store_bytes<Streams, uint16_t>(target + 2 * i * lanes, low);
      store_bytes<Streams, uint16_t>(target + (2 * i + 1) * lanes, high);
    });
  } else {
    unroll<N>([&](size_t i) { store<Streams>(target + i * lanes, vectors[i]); });
  }
}

// The lanes of `a` from `first` on, and then those of `b`.
template <class C>
Vec<C> splice(Vec<C> a, Vec<C> b, int64_t first) {
#ifdef __clang__
  C both[2 * kLanes<C>];
  store(both, std::array{a, b});
  return load<C>(both + first);
#else
  const auto lanes = __builtin_convertvector(bit_cast<Native<C>>(lane_numbers<C>()), Bits<C>);
  return bit_cast<Vec<C>>(
      __builtin_shuffle(bit_cast<Native<C>>(a), bit_cast<Native<C>>(b), lanes + Integer<C>(first)));
#endif
}

// Calls `body` with `data` as a pointer to the floating-point type that `dtype` names.
template <class Body>
auto with_floats(void* data, c10::ScalarType dtype, const Body& body) {
  if (dtype == c10::kFloat) return body(static_cast<float*>(data));
  if (dtype == c10::kBFloat16) return body(static_cast<c10::BFloat16*>(data));
  if (dtype == c10::kHalf) return body(static_cast<c10::Half*>(data));
  return body(static_cast<double*>(data));
}

// Flushes subnormal results to zero on this thread while it lives. Wide logits produce many, and
// some processors take a hundred cycles over each.
class FlushSubnormals {
 public:
  FlushSubnormals() : found_(mode()) { set_mode(found_ | kFlush); }
  ~FlushSubnormals() { set_mode(found_); }
  FlushSubnormals(const FlushSubnormals&) = delete;

 private:
#ifdef __x86_64__
  static constexpr uint64_t kFlush = _MM_FLUSH_ZERO_ON;
  static uint64_t mode() { return _mm_getcsr(); }
  static void set_mode(uint64_t mode) { _mm_setcsr(mode); }
#else
  static constexpr uint64_t kFlush = 1 << 24;  // FPCR.FZ
  static uint64_t mode() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif
  uint64_t found_;
};

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
