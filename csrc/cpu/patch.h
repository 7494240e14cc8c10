// Copies between a two-dimensional patch of a tensor, with any strides and dtype, and scratch.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

namespace softmax_ext::cpu::CPU_CAPABILITY {

// `along` counts the elements in the direction of a vector's lanes, and `across` the others.
struct Patch {
  void* data;
  c10::ScalarType dtype;
  int64_t along, along_stride;
  int64_t across, across_stride;
  int64_t blocks, block_stride;  // The whole is repeated this often.
};

// Where a patch lies in scratch, in runs that are moved by whole vectors. A run's last vector ends
// where the patch does, and a patch narrower than a vector is padded.
template <class C>
struct Staging {
  C* data;
  int64_t pitch, block_pitch;
  bool overlaps;  // A ragged run's last vector overlaps the one before, as it does in the patch.
};

template <class C>
void gather(const Patch& patch, const Staging<C>& staging);

template <class C>
void scatter(const Patch& patch, const Staging<C>& staging);

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
