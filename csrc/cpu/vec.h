// at::vec, and the few primitives that it lacks.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <c10/core/ScalarType.h>

#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

// For the bodies of hot loops, which must merge with their callers to keep vectors in registers.
#define SOFTMAX_EXT_INLINE __attribute__((always_inline))

namespace softmax_ext::cpu::CPU_CAPABILITY {

// Throughout, C is the compute type, float or double, and T is a type in memory.
template <class C>
using Vec = at::vec::Vectorized<C>;

template <class C>
inline constexpr int64_t kLanes = Vec<C>::size();

template <class C>
inline constexpr C kInfinity = std::numeric_limits<C>::infinity();

// Whether at::vec has only loops over lanes, which are so slow to compile that kernels specialise
// less.
#if defined(CPU_CAPABILITY_DEFAULT) && defined(__x86_64__)
inline constexpr bool kIsEmulated = true;
#else
inline constexpr bool kIsEmulated = false;
#endif

// The compiler's own vector type, for shuffles and bit arithmetic at any width.
template <class T, int N>
struct NativeOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
  typedef T unaligned __attribute__((vector_size(N * sizeof(T)), aligned(sizeof(T))));
};
template <class T, int N = kLanes<T>>
using Native = typename NativeOf<T, N>::type;

template <class C>
using Integer = std::conditional_t<sizeof(C) == 4, uint32_t, uint64_t>;
template <class C>
using Bits = Native<Integer<C>, kLanes<C>>;

template <class To, class From>
SOFTMAX_EXT_INLINE inline To cast_bits(const From& from) {
  return std::bit_cast<To>(from);
}

// A mask is a vector whose lanes have every bit set or none, as comparisons give.
template <class C>
SOFTMAX_EXT_INLINE inline Vec<C> select(Vec<C> mask, Vec<C> chosen, Vec<C> otherwise) {
#ifdef CPU_CAPABILITY_AVX512
  // One instruction, where blendv first makes a mask register.
  const auto bits = cast_bits<Bits<C>>(mask);
  return cast_bits<Vec<C>>((bits & cast_bits<Bits<C>>(chosen)) |
                           (~bits & cast_bits<Bits<C>>(otherwise)));
#else
  return Vec<C>::blendv(otherwise, chosen, mask);
#endif
}

// select(a == b, chosen, otherwise), with no mask in between where the processor has none.
template <class C>
SOFTMAX_EXT_INLINE inline Vec<C> if_equal(Vec<C> a, Vec<C> b, Vec<C> chosen, Vec<C> otherwise) {
#ifdef CPU_CAPABILITY_AVX512
  using V = Native<C>;
  return cast_bits<Vec<C>>(cast_bits<V>(a) == cast_bits<V>(b) ? cast_bits<V>(chosen)
                                                              : cast_bits<V>(otherwise));
#else
  return select(a == b, chosen, otherwise);
#endif
}

#ifdef CPU_CAPABILITY_AVX512
// The lanes of `a` and on into `b` that the lowest bits of `index` name.
SOFTMAX_EXT_INLINE inline Vec<float> look_up(Vec<float> a, Vec<float> b, Vec<float> index) {
  return _mm512_permutex2var_ps(a, cast_bits<__m512i>(index), b);
}
SOFTMAX_EXT_INLINE inline Vec<double> look_up(Vec<double> a, Vec<double> b, Vec<double> index) {
  return _mm512_permutex2var_pd(a, cast_bits<__m512i>(index), b);
}

SOFTMAX_EXT_INLINE inline Vec<float> times_two_to_floor(Vec<float> x, Vec<float> n) {
  return _mm512_scalef_ps(x, n);
}
SOFTMAX_EXT_INLINE inline Vec<double> times_two_to_floor(Vec<double> x, Vec<double> n) {
  return _mm512_scalef_pd(x, n);
}
#endif

template <class C>
SOFTMAX_EXT_INLINE inline C mask_of(bool condition) {
  return cast_bits<C>(-Integer<C>(condition));
}

// The vector whose lane `i` is lane(i).
template <class T, int N, class Lane>
SOFTMAX_EXT_INLINE inline Native<T, N> native_from_lanes(const Lane& lane) {
  return [&]<int... I>(std::integer_sequence<int, I...>) SOFTMAX_EXT_INLINE {
    return Native<T, N>{static_cast<T>(lane(I))...};
  }(std::make_integer_sequence<int, N>());
}

template <class C, class Lane>
SOFTMAX_EXT_INLINE inline Vec<C> from_lanes(const Lane& lane) {
  return cast_bits<Vec<C>>(native_from_lanes<C, kLanes<C>>(lane));
}

template <class C>
SOFTMAX_EXT_INLINE inline Vec<C> lane_numbers() {
  return from_lanes<C>([](int lane) { return lane; });
}

// The N lanes that `pick(lane)` names, counting through `a` and on into `b`.
template <int N, class V, class Pick>
SOFTMAX_EXT_INLINE inline auto shuffle(V a, V b, Pick) {
  return [&]<int... I>(std::integer_sequence<int, I...>) SOFTMAX_EXT_INLINE {
    return __builtin_shufflevector(a, b, Pick{}(I)...);
  }(std::make_integer_sequence<int, N>());
}

template <class C, class Pick>
SOFTMAX_EXT_INLINE inline Vec<C> pick_lanes(Vec<C> a, Vec<C> b, Pick pick) {
  return cast_bits<Vec<C>>(
      shuffle<kLanes<C>>(cast_bits<Native<C>>(a), cast_bits<Native<C>>(b), pick));
}

struct Add {
  template <class V>
  SOFTMAX_EXT_INLINE V operator()(const V& a, const V& b) const {
    return a + b;
  }
};

// May drop a NaN, which the exponentials then find.
struct Larger {
  template <class V>
  SOFTMAX_EXT_INLINE V operator()(const V& a, const V& b) const {
    return clamp_min(a, b);
  }
};

// Folds a vector's groups of `Group` lanes together, and leaves the result in every group.
template <int Group, class C, class Fold, int Distance = kLanes<C> / 2>
SOFTMAX_EXT_INLINE inline Native<C> fold_lanes(Vec<C> vector, const Fold& fold) {
  if constexpr (Distance < Group) {
    return cast_bits<Native<C>>(vector);
  } else {
    const auto partners = pick_lanes(vector, vector, [](int i) { return i ^ Distance; });
    return fold_lanes<Group, C, Fold, Distance / 2>(fold(vector, partners), fold);
  }
}

// The fold of all the lanes, in each of them.
template <class C, class Fold>
SOFTMAX_EXT_INLINE inline Vec<C> folded(Vec<C> vector, const Fold& fold) {
  return cast_bits<Vec<C>>(fold_lanes<1>(vector, fold));
}

template <class C>
SOFTMAX_EXT_INLINE inline C first_lane(Vec<C> vector) {
  return cast_bits<Native<C>>(vector)[0];
}

// One element in the compute type. A boolean becomes a mask.
template <class C, class T>
SOFTMAX_EXT_INLINE inline C load_one(const T* element) {
  if constexpr (std::is_same_v<T, bool>) {
    return mask_of<C>(*reinterpret_cast<const uint8_t*>(element) != 0);
  } else {
    return static_cast<C>(*element);
  }
}

template <class C, class T>
SOFTMAX_EXT_INLINE inline Vec<C> load(const T* source) {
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
    return cast_bits<Vec<C>>(cast_bits<Bits<C>>(bytes) != 0);
  } else if constexpr (std::is_same_v<C, float> && sizeof(T) == 2) {
    Vec<C> vector;
    at::vec::load_to_float(source, vector);
    return vector;
  } else {
    return from_lanes<C>([&](int lane) { return load_one<C>(source + lane); });
  }
}

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
inline constexpr bool kCanStream = true;
#else
inline constexpr bool kCanStream = false;
#endif

// Stores the bytes of `value` as elements. Vec::store may alias anything, so a loop that used it
// would reload its pointers at every step. A streaming store goes around the cache, which spares
// reading the line first. It needs an aligned target, and finish_streaming() afterwards.
template <bool Streams, class Element, class Value>
SOFTMAX_EXT_INLINE inline void store_bytes(void* target, const Value& value) {
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  if constexpr (Streams && sizeof(Value) == 16) {
    return _mm_stream_si128(static_cast<__m128i*>(target), cast_bits<__m128i>(value));
  } else if constexpr (Streams && sizeof(Value) == 32) {
    return _mm256_stream_si256(static_cast<__m256i*>(target), cast_bits<__m256i>(value));
  } else if constexpr (Streams) {
    return _mm512_stream_si512(static_cast<__m512i*>(target), cast_bits<__m512i>(value));
  }
#endif
  using Elements = NativeOf<Element, sizeof(Value) / sizeof(Element)>;
  *static_cast<typename Elements::unaligned*>(target) = cast_bits<typename Elements::type>(value);
}

inline void finish_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

// Two vectors as 16-bit floats, rounded to the nearest even.
template <class T>
SOFTMAX_EXT_INLINE inline auto narrowed(Vec<float> first, Vec<float> second) {
#ifdef CPU_CAPABILITY_AVX512
  if constexpr (std::is_same_v<T, c10::BFloat16>) {
    // In half the instructions of at::vec's. A NaN is left as it is, since results are quiet ones.
    const auto rounded = [](Vec<float> vector) SOFTMAX_EXT_INLINE {
      const auto bits = cast_bits<__m512i>(vector);
      const __mmask16 is_number = _mm512_cmp_ps_mask(vector, vector, _CMP_ORD_Q);
      const __mmask16 is_odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
      const __m512i half =
          _mm512_mask_blend_epi32(is_odd, _mm512_set1_epi32(0x7fff), _mm512_set1_epi32(0x8000));
      return cast_bits<Native<uint16_t, 32>>(_mm512_mask_add_epi32(bits, is_number, bits, half));
    };
    return shuffle<32>(rounded(first), rounded(second), [](int i) { return 2 * i + 1; });
  } else
#endif
    return at::vec::convert_from_float<T>(first, second);
}

template <bool Streams = false, class C, class T>
SOFTMAX_EXT_INLINE inline void store(T* target, Vec<C> vector) {
  if constexpr (std::is_same_v<C, T>) {
    store_bytes<Streams, C>(target, vector);
  } else if constexpr (std::is_same_v<C, float> && sizeof(T) == 2) {
    using Halves = Native<uint16_t, kLanes<C>>;
    store_bytes<Streams, uint16_t>(
        target, cast_bits<std::array<Halves, 2>>(narrowed<T>(vector, vector))[0]);
  } else {
    const auto lanes = cast_bits<Native<C>>(vector);
    for (int lane = 0; lane < kLanes<C>; ++lane) target[lane] = static_cast<T>(lanes[lane]);
  }
}

// Vectors side by side, which share in pairs the work of narrowing to 16 bits. To stream them, it
// is enough that each is aligned.
template <bool Streams = false, class C, class T>
SOFTMAX_EXT_INLINE inline void store(T* target, Vec<C> first, Vec<C> second, auto... others) {
  if constexpr (std::is_same_v<C, float> && sizeof(T) == 2 && Streams) {
    using Halves = std::array<Native<uint16_t, kLanes<C>>, 2>;
    const auto [low, high] = cast_bits<Halves>(narrowed<T>(first, second));
    store_bytes<true, uint16_t>(target, low), store_bytes<true, uint16_t>(target + kLanes<C>, high);
  } else if constexpr (std::is_same_v<C, float> && sizeof(T) == 2) {
    store_bytes<false, uint16_t>(target, narrowed<T>(first, second));
  } else {
    store<Streams>(target, first), store<Streams>(target + kLanes<C>, second);
  }
  if constexpr (sizeof...(others) > 0) store<Streams>(target + 2 * kLanes<C>, others...);
}

// The lanes of `a` from `first` on, and then those of `b`.
template <class C>
SOFTMAX_EXT_INLINE inline Vec<C> splice(Vec<C> a, Vec<C> b, int64_t first) {
#ifdef __clang__
  C both[2 * kLanes<C>];
  store(both, a, b);
  return load<C>(both + first);
#else
  const auto lanes = __builtin_convertvector(cast_bits<Native<C>>(lane_numbers<C>()), Bits<C>);
  return cast_bits<Vec<C>>(__builtin_shuffle(cast_bits<Native<C>>(a), cast_bits<Native<C>>(b),
                                             lanes + Integer<C>(first)));
#endif
}

// Calls `body` with `data` as a pointer to the floating-point type that `dtype` names.
template <class Body>
SOFTMAX_EXT_INLINE inline auto with_floats(void* data, c10::ScalarType dtype, const Body& body) {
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
