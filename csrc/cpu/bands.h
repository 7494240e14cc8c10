// Strands so short that one fits in registers, where it is called a band.
//
// Each size is compiled apart, since a loop over so few vectors would cost more than they do.
#pragma once

#include "sweep.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

// The most vectors in a band. Longer columns gain nothing, and longer lines that lie end to end are
// rows.
template <class C, bool Rows>
inline constexpr int64_t kLargestBand =
    std::min<int64_t>({kIsEmulated ? kMaxEmulatedBandVectors : kMaxBandVectors,
                       Rows ? kMaxBandBytes / int64_t(sizeof(Vec<C>)) : kLanes<C> - 1});

// Whether a strand of this length makes a band.
template <class C, bool Rows>
bool is_band(int64_t length) {
  return length <= kLargestBand<C, Rows> * (Rows ? kLanes<C> : 1);
}

template <class C, size_t N>
using Band = std::array<Vec<C>, N>;

// Folds each line of a band, and leaves the result in all of that line's lanes.
template <class C, bool Rows>
struct BandFolds {
  Vec<C> fresh;  // The lanes of a row's last vector that do not overlap the one before.

  template <size_t N>
  SOFTMAX_EXT_INLINE Vec<C> largest(const Band<C, N>& band) const {
    return whole(band, Larger());
  }

  template <size_t N>
  SOFTMAX_EXT_INLINE Vec<C> sum(Band<C, N> band) const {
    if constexpr (Rows && N > 1) band[N - 1] = band[N - 1] & fresh;
    return whole(band, Add());
  }

 private:
  template <size_t N, class Fold>
  SOFTMAX_EXT_INLINE static Vec<C> whole(const Band<C, N>& band, const Fold& fold) {
    const Vec<C> lanes = in_pairs<N>(band.data(), fold);
    return Rows ? folded(lanes, fold) : lanes;
  }
};

// Strands in memory, to be taken whole.
template <class C, bool Rows>
struct Bands : Strands<C, Rows> {
  // The pitch of columns that lie as rows do: each line in one piece, right after the one before.
  static constexpr int64_t kEndToEnd = -1;

  using Strands<C, Rows>::data, Strands<C, Rows>::pitch;

  template <size_t N>
  SOFTMAX_EXT_INLINE Band<C, N> read(Strand band, int64_t length) const {
    if (Rows || pitch != kEndToEnd) {
      return tabulate<N>([&](size_t i)
                             SOFTMAX_EXT_INLINE { return load<C>(vector<N>(band, i, length)); });
    }
    return transpose_matrices<N>(tabulate<N>([&](size_t i) SOFTMAX_EXT_INLINE {
      return load_blocks<C>(block<N>(band, i), N * kBlock<C>);
    }));
  }

  template <size_t N>
  SOFTMAX_EXT_INLINE void write(Strand band, int64_t length, const Band<C, N>& vectors) const {
    if (Rows || pitch != kEndToEnd) {
#pragma GCC unroll 16
      for (size_t i = 0; i < N; ++i) store(vector<N>(band, i, length), vectors[i]);
      return;
    }
    const Band<C, N> lines = transpose_matrices<kBlock<C>>(vectors);
#pragma GCC unroll 16
    for (size_t i = 0; i < N; ++i) store_blocks(block<N>(band, i), N * kBlock<C>, lines[i]);
  }

  // One statistic for each line. A row's is stored as a whole vector, and the next row's overwrites
  // the excess, which a PerLine has room for after the last.
  SOFTMAX_EXT_INLINE void write(Strand band, int64_t, Vec<C> statistic) const {
    store(data + band.number * (Rows ? 1 : kLanes<C>), statistic);
  }

 private:
  template <size_t N>
  SOFTMAX_EXT_INLINE C* vector(Strand band, size_t i, int64_t length) const {
    C* const first = (*this)(band).data;
    if (!Rows) return first + i * pitch;
    return first + (i + 1 < N ? i * kLanes<C> : length - kLanes<C>);
  }

  template <size_t N>
  SOFTMAX_EXT_INLINE C* block(Strand band, size_t i) const {
    return data + band.number * N * kLanes<C> + i * kBlock<C>;
  }
};

template <class C>
Bands<C, false> end_to_end(C* data) {
  return {{data, Bands<C, false>::kEndToEnd}};
}

// One statistic for each line, as an input beside bands.
template <class C, bool Rows>
struct BandStatistic {
  const C* data;

  template <size_t>
  SOFTMAX_EXT_INLINE Vec<C> read(Strand band, int64_t) const {
    return statistic_of<Rows>(data, band);
  }
};

template <class C>
inline constexpr std::array<Lookahead<C>, 0> kNoLookaheads{};

template <class Formula, size_t N, class C, bool Rows, class Lookaheads, class... Inputs>
void map_bands_of(int64_t count, int64_t length, const Bands<C, Rows> result,
                  const Lookaheads lookaheads, Inputs... inputs) {
  const BandFolds<C, Rows> folds{RowSweep<C>::fresh_lanes(length)};
  for (int64_t number = 0; number < count; ++number) {
    const Strand band{number, !Rows && number + 1 == count};
    for (const Lookahead<C>& ahead : lookaheads) {
#pragma GCC unroll 16
      for (size_t i = 0; i < N; ++i) {
        ahead.template touch<1>(number, i * (Rows ? kLanes<C> : 1), number * N + i);
      }
    }
    result.write(band, length, Formula()(folds, inputs.template read<N>(band, length)...));
  }
}

// Writes Formula()(folds, a band of each input) to `result`, which may be one of the inputs. A band
// has at most `Most` vectors.
template <class Formula, size_t Most, class C, bool Rows, class Lookaheads, class... Inputs>
void map_bands(int64_t count, int64_t length, Bands<C, Rows> result, Lookaheads lookaheads,
               Inputs... inputs) {
  static constexpr auto loops = []<size_t... I>(std::index_sequence<I...>) {
    return std::array{&map_bands_of<Formula, I + 1, C, Rows, Lookaheads, Inputs...>...};
  }(std::make_index_sequence<Most>());
  loops[(length - 1) / (Rows ? kLanes<C> : 1)](count, length, result, lookaheads, inputs...);
}

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
