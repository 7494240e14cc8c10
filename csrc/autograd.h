#pragma once

#include "arguments.h"

namespace softmax_ext {

// Gives the result of a softmax whose scale was read from a tensor of one element its gradients.
// They are found from the input again, so no float32 copy of it or of the result is kept.
void record_learned_scale(const Tensor& output, const Tensor& input, const Tensor& scale,
                          const Options& options);

}  // namespace softmax_ext
