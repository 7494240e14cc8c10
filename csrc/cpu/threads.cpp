#include "cpu/threads.h"

#ifndef _OPENMP
// Clang's OpenMP would start a second runtime beside torch's. This enters torch's by its ABI
// instead, and at::parallel_for then uses it.
#include <algorithm>
#include <exception>
#include <mutex>

extern "C" {
void GOMP_parallel(void (*task)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_num_threads();
int omp_get_thread_num();
}

#define INTRA_OP_PARALLEL
namespace at::internal {
template <class Body>
void invoke_parallel(int64_t begin, int64_t end, int64_t grain, const Body& body) {
  std::exception_ptr error;
  std::once_flag first_error;
  auto task = [&] {
    const int64_t count = end - begin, thread = omp_get_thread_num();
    const int64_t tasks = std::min<int64_t>(omp_get_num_threads(), (count + grain - 1) / grain);
    try {
      if (thread < tasks) {
        body(begin + count * thread / tasks, begin + count * (thread + 1) / tasks);
      }
    } catch (...) {
      std::call_once(first_error, [&] { error = std::current_exception(); });
    }
  };
  GOMP_parallel([](void* data) { (*static_cast<decltype(task)*>(data))(); }, &task, 0, 0);
  if (error) std::rethrow_exception(error);
}
}  // namespace at::internal
#endif

#include <ATen/Parallel.h>

namespace softmax_ext::cpu {

int64_t thread_count() { return at::get_num_threads(); }

void parallel_for(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body) {
  at::parallel_for(0, count, grain, body);
}

}  // namespace softmax_ext::cpu
