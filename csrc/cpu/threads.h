// Torch's intra-op threads.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace softmax_ext::cpu {

int64_t thread_count();

// at::parallel_for, behind a call so that only one file needs OpenMP. It runs serially when nested.
void parallel_for(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body);

}  // namespace softmax_ext::cpu
