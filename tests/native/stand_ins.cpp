// What the kernels would take from torch's libraries, which exist for one architecture only.
#include <c10/util/Exception.h>

#include <cstring>
#include <utility>

#include "check.h"
#include "cpu/threads.h"

namespace softmax_ext::cpu {

int64_t thread_count() { return pretended_threads; }

// The shares that threads would get, one after another and last first.
void parallel_for(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body) {
  const int64_t shares = std::min(pretended_threads, (count + grain - 1) / grain);
  if (shares == 1) return body(0, count);
  const int64_t threads = std::exchange(pretended_threads, 1);  // Nested calls are serial.
  for (int64_t i = shares; i > 0; --i) body(count * (i - 1) / shares, count * i / shares);
  pretended_threads = threads;
}

}  // namespace softmax_ext::cpu

namespace c10 {

template <>
void SmallVectorBase<uint32_t>::grow_pod(const void* inline_storage, size_t least, size_t bytes) {
  Capacity = 2 * least;
  void* grown = std::memcpy(std::malloc(Capacity * bytes), BeginX, Size * bytes);
  if (BeginX != inline_storage) std::free(BeginX);
  BeginX = grown;
}

Error::Error(SourceLocation, std::string message) : msg_(std::move(message)) {}
const char* Error::what() const noexcept { return msg_.c_str(); }
IndexError::IndexError(SourceLocation where, std::string message) : Error(where, message) {}

void detail::torchCheckFail(const char*, const char*, uint32_t, const char* message) {
  fail(message);
}
void detail::torchCheckFail(const char*, const char*, uint32_t, const std::string& message) {
  fail(message);
}

}  // namespace c10
