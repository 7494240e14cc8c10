// One line's softmax in long double, with the error that the accuracy bounds allow.
#pragma once

#include <cfloat>

#include "arrays.h"

using Exact = long double;

// The constant of the relative bound, (32 + |x - peak|) * eps. Gradients are held to this many eps
// of the terms that they add up.
inline constexpr double kBaseError = 32;

// Of the type that a kernel computes in.
struct Precision {
  ScalarType dtype;
  double eps, tiny, lowest;
};

inline Precision precision_for(ScalarType dtype) {
  if (dtype == c10::kDouble) return {dtype, DBL_EPSILON, DBL_MIN, -DBL_MAX};
  return {c10::kFloat, FLT_EPSILON, FLT_MIN, -FLT_MAX};
}

// Within a double's last place, and many times faster than expl under emulation.
inline Exact exponential(Exact x) {
  const double head = x;
  return std::isfinite(head) ? std::exp(head) * (1 + (x - head)) : std::exp(head);
}

// A relative bound, which is 0 where the gap is infinite.
inline Exact error_of(Exact value, Exact gap, const Precision& precision) {
  return std::isfinite(gap) ? (kBaseError + std::abs(gap)) * precision.eps * std::abs(value) : 0;
}

class Distribution {
 public:
  Distribution(std::vector<double> logits, const Precision& precision)
      : logits_(std::move(logits)), precision_(precision) {
    top_ = std::max_element(logits_.begin(), logits_.end()) - logits_.begin();
    peak = std::max(logits_[top_], precision.lowest);
    // The top's own 1 is left out, so that the logarithm stays accurate near zero.
    Exact rest = exponential(shifted(top_)) - 1;
    for (int64_t i = 0; i < std::ssize(logits_); ++i) {
      if (i == top_) continue;
      rest += exponential(shifted(i));
      runner_up_ = std::max(runner_up_, shifted(i));
    }
    log_sum = std::log1p(rest);
  }

  bool is_empty() const { return log_sum == -kInfinity; }

  Exact log_probability(int64_t i) const { return shifted(i) - log_sum; }
  Exact probability(int64_t i) const { return exponential(log_probability(i)); }

  Exact error(int64_t i, Exact probability) const {
    return error_of(probability, shifted(i), precision_) +
           (probability < precision_.tiny * 1.0001 ? probability : 0);
  }
  // Each term of the sum may have been flushed to zero.
  Exact log_error(int64_t i) const {
    return error_of(log_probability(i), i == top_ ? runner_up_ : shifted(i), precision_) +
           logits_.size() * precision_.tiny;
  }
  Exact log_sum_error() const { return log_error(top_); }

  double peak;
  Exact log_sum;

 private:
  Exact shifted(int64_t i) const { return Exact{logits_[i]} - peak; }

  std::vector<double> logits_;
  const Precision& precision_;
  int64_t top_;
  Exact runner_up_ = -kInfinity;
};
