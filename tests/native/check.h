// What every case uses to run a kernel and to judge it. A failure prints the case and exits.
#pragma once

#include <sstream>

#include "arrays.h"

void check_softmax(Random& random);
void check_softmax_backward(Random& random);
void check_loss(Random& random);
void check_loss_backward(Random& random);
void check_copy(Random& random);

// The kernels of the instruction set under test.
void launch(const Softmax& call);
void launch(const SoftmaxBackward& call);
void launch(const CrossEntropy& call);
void launch(const CrossEntropyBackward& call);
void launch(const Copy& call);

// What thread_count() answers.
inline int64_t pretended_threads = 1;

// Adds a line to what a failure prints.
inline std::ostringstream description;
void describe(const auto&... words) { ((description << ' ' << words), ...) << '\n'; }

[[noreturn]] void fail(const std::string& reason);

// Calls `kernel` as one thread and as several, which must give the same results, and leave the
// sources and the floating-point mode alone. Null sources are skipped.
void run(const std::function<void()>& kernel, const std::vector<const Array*>& sources,
         const std::vector<Array*>& results, Random& random);

// `allowed` is the error of the computation. Rounding to the array's dtype comes on top.
void expect(const Array& array, int64_t line, int64_t element, long double value,
            long double allowed = 0);
