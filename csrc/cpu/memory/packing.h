// Packing: copies between a part of a tensor, with any strides and dtype, and scratch.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

namespace softmax_ext::cpu::CPU_CAPABILITY {

// `along` counts the elements in the direction of a vector's lanes, and `across` the others.
struct Strided {
  void* data;
  c10::ScalarType dtype;
  int64_t along, along_stride;
  int64_t across, across_stride;
  int64_t blocks, block_stride;  // The whole is repeated this often.
};

// The same elements in scratch, in runs that are moved by whole vectors. A run's last vector ends
// where the run does, and a run shorter than a vector is padded.
template <class C>
struct Packed {
  C* data;
  int64_t pitch, block_pitch;
  bool overlaps;  // A ragged run's last vector overlaps the one before, as it does in the tensor.
};

template <class C>
void pack(const Strided& strided, const Packed<C>& packed);

template <class C>
void unpack(const Strided& strided, const Packed<C>& packed);

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
