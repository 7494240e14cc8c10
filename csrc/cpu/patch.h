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

// Where a patch lies in scratch. Its vectors start at multiples of the lane count, except that the
// last one ends where the patch does; a patch narrower than a vector is padded. The k-th vector,
// which starts at element `u`, lies at data[k * vector_pitch + u * along_pitch + v * across_pitch].
template <class C>
struct Staging {
  C* data;
  int64_t vector_pitch, along_pitch, across_pitch, block_pitch;
};

template <class C>
void gather(const Patch& patch, const Staging<C>& staging);

template <class C>
void scatter(const Patch& patch, const Staging<C>& staging);

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
