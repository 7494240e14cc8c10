#include "cpu/ops/load.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

template <class C, bool Rows>
View<C, Rows> load_logits(const Tile<C, Rows>& tile, const Operand& input, const Load& load,
                          Scratch<C>& scratch, PerLine<C>* peaks) {
  const auto find_peaks = [&](const auto& options, const auto& values, const auto& kept) {
    const auto logits =
        lift([](auto options, Vec<C> x) { return std::array{options.logit(x)}; }, options, values);
    tile.loops().fold(peaks, std::array{Vec<C>(std::numeric_limits<C>::lowest())}, Larger(), logits,
                      kept);
  };
  View<C, Rows> logits = tile.in(scratch[kFirst]);
  with_element_type<Tile<C, Rows>>(tile.plan, [&]<class T>() {
    const auto values = tile.template read<T>(input, logits.data);
    if constexpr (std::is_same_v<T, C>) {
      // Columns that crowd a few of the cache's sets would leave it before the next pass.
      const bool is_crowded =
          !Rows && values.data != logits.data && tile.length > kCacheWays &&
          (values.pitch * sizeof(C) + kCacheLineBytes) % kCrowdingBytes < 2 * kCacheLineBytes;
      if (load.hides())
        return find_peaks(read_options<true, true, C>(tile, load, scratch), values, logits);
      if (load.has_options())
        return find_peaks(read_options<true, false, C>(tile, load, scratch), values, logits);
      if (!is_crowded) return find_peaks(constant(NoOptions()), logits = values, Discard());
    }
    find_peaks(constant(NoOptions()), values, logits);
  });
  return logits;
}

#define SOFTMAX_EXT_INSTANTIATE(C, Rows)                                                \
  template View<C, Rows> load_logits(const Tile<C, Rows>&, const Operand&, const Load&, \
                                     Scratch<C>&, PerLine<C>*)
SOFTMAX_EXT_INSTANTIATE(float, true);
SOFTMAX_EXT_INSTANTIATE(float, false);
SOFTMAX_EXT_INSTANTIATE(double, true);
SOFTMAX_EXT_INSTANTIATE(double, false);

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
