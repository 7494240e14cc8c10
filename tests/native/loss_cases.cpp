// Cases of cross-entropy, forward and backward.
#include <c10/util/Exception.h>

#include "check.h"
#include "reference.h"

namespace {

// A drawn Loss, and the mass that its targets put on each class.
struct Problem {
  explicit Problem(Random& random)
      : geometry(random),
        has_classes(!random.one_in(3)),
        input("input", draw_float_type(random), Layout::kSource, geometry, random),
        precision(precision_for(random.one_in(8) ? c10::kDouble : input.operand.dtype)),
        target("target", has_classes ? c10::kLong : draw_float_type(random),
               has_classes ? Layout::kPerLine : Layout::kSource, geometry, random),
        peaks("peaks", precision.dtype, Layout::kPerLine, geometry, random),
        log_sums("log_sums", precision.dtype, Layout::kPerLine, geometry, random),
        loss{geometry.shape, input.operand, target.operand, peaks.operand, log_sums.operand} {
    const bool is_shard = has_classes && random.one_in(4);
    loss.first_class = is_shard ? random.below(input.length + 1) : 0;
    loss.classes =
        loss.first_class + input.length + (is_shard ? random.below(input.length + 1) : 0);
    loss.ignore_index = random.pick<int64_t>({-100, 0, loss.classes - 1, loss.classes});
    loss.smoothing = random.pick<double>({0, 0, 0, 0.1, 0.1, 1});
    fill_logits(input, random);
    if (random.one_in(2)) draw_weights(random);
    for (int64_t c = 0; c < loss.classes; ++c) total_weight += weight(c);

    const double absent = random.pick({0.0, 0.0, 0.3, 0.95});
    target.fill([&]() -> double {
      if (random.fraction() < absent) return has_classes ? loss.ignore_index : 0;
      return has_classes ? random.below(loss.classes) : random.fraction();
    });
    describe("classes", loss.classes, "from", loss.first_class, "ignoring", loss.ignore_index,
             "smoothing", loss.smoothing, "weighted", loss.weight != nullptr);
  }

  void draw_weights(Random& random) {
    wide_weights.resize(loss.classes);
    for (double& weight : wide_weights) weight = random.below(64) / 16.0;
    narrow_weights.assign(wide_weights.begin(), wide_weights.end());
    loss.weight = precision.dtype == c10::kDouble ? static_cast<void*>(wide_weights.data())
                                                  : narrow_weights.data();
  }

  double weight(int64_t c) const { return loss.weight ? wide_weights[c] : 1; }
  bool ignores(int64_t line) const { return has_classes && target.get(line) == loss.ignore_index; }

  Exact mass(int64_t line, int64_t i) const {
    const int64_t c = loss.first_class + i;
    const Exact sharp = has_classes ? target.get(line) == c : target.get(line, i);
    return weight(c) * ((1 - loss.smoothing) * sharp + loss.smoothing / loss.classes);
  }

  // Over all the classes, also those that the input lacks.
  Exact total_mass(int64_t line) const {
    if (has_classes) {
      return (1 - loss.smoothing) * weight(target.get(line)) +
             loss.smoothing * total_weight / loss.classes;
    }
    Exact total = 0;
    for (int64_t i = 0; i < input.length; ++i) total += mass(line, i);
    return total;
  }

  const Geometry geometry;
  const bool has_classes;
  Array input;
  const Precision precision;
  Array target, peaks, log_sums;
  Loss loss;
  std::vector<double> wide_weights;
  std::vector<float> narrow_weights;
  Exact total_weight = 0;
};

// Spoils one class target, which the kernel must then refuse without reading through it.
template <class Call>
void expect_bad_target_refused(const Call& call, Problem& problem, Random& random) {
  if (!problem.has_classes || !random.one_in(4)) return;
  problem.target.set(random.below(problem.geometry.lines), 0,
                     random.pick<int64_t>({-1, problem.loss.classes + 1, int64_t{1} << 40}));
  try {
    launch(call);
  } catch (const c10::IndexError&) {
    return;
  }
  fail("a target out of bounds was accepted");
}

}  // namespace

void check_loss(Random& random) {
  describe("cross_entropy");
  Problem problem(random);
  const Precision& precision = problem.precision;
  Array losses("losses", precision.dtype, Layout::kPerLine, problem.geometry, random);
  const std::vector<Array*> results{&losses, &problem.peaks, &problem.log_sums};

  LossTotals totals;
  const CrossEntropy call{problem.loss, losses.operand, &totals};
  run([&] { launch(call); }, {&problem.input, &problem.target}, results, random);

  Exact total_loss = 0, total_weight = 0;
  for (int64_t line = 0; line < problem.geometry.lines; ++line) {
    if (problem.ignores(line)) {
      for (const Array* result : results) expect(*result, line, 0, 0);
      continue;
    }
    const Distribution distribution(problem.input.read(line), precision);
    Exact loss = std::isfinite(distribution.log_sum) ? 0 : kNaN, error = precision.tiny;
    for (int64_t i = 0; i < problem.input.length; ++i) {
      const Exact mass = problem.mass(line, i);
      if (mass == 0) continue;
      loss -= mass * distribution.log_probability(i), error += mass * distribution.log_error(i);
    }
    expect(losses, line, 0, loss, error);
    total_loss += losses.get(line);
    total_weight += problem.has_classes ? problem.weight(problem.target.get(line)) : 1;
    expect(problem.log_sums, line, 0, distribution.log_sum, distribution.log_sum_error());
    if (!std::isnan(distribution.log_sum)) expect(problem.peaks, line, 0, distribution.peak);
  }
  // The weights are sixteenths, so their sum is exact.
  if (totals.weight != total_weight) fail("the total weight is wrong");
  if (std::isfinite(double(total_loss))
          ? !(std::abs(totals.loss - total_loss) <= 1e-14 * std::abs(total_loss))
          : std::isfinite(totals.loss)) {
    fail("the total loss is not the sum of the losses");
  }
  expect_bad_target_refused(call, problem, random);
}

void check_loss_backward(Random& random) {
  describe("cross_entropy backward");
  Problem problem(random);
  const Precision& precision = problem.precision;
  const Array& input = problem.input;
  Array result("result", input.operand.dtype, Layout::kResult, problem.geometry, random);
  Array grad("grad", precision.dtype, random.pick({Layout::kPerLine, Layout::kOneForAll}),
             problem.geometry, random);
  grad.fill([&] { return random.centred(); });
  // The classes that a shard lacks may raise both statistics.
  const double raised = problem.loss.classes > input.length ? random.pick({0.0, 1.5}) : 0;
  for (int64_t line = 0; line < problem.geometry.lines; ++line) {
    const Distribution distribution(input.read(line), precision);
    const bool ignored = problem.ignores(line);
    problem.peaks.set(line, 0, ignored ? 0 : distribution.peak + raised);
    problem.log_sums.set(line, 0, ignored ? 0 : distribution.log_sum + raised);
  }

  const CrossEntropyBackward call{problem.loss, result.operand, grad.operand};
  run([&] { launch(call); }, {&input, &problem.target, &problem.peaks, &problem.log_sums, &grad},
      {&result}, random);

  const Precision narrowed = precision_for(result.operand.dtype);
  for (int64_t line = 0; line < problem.geometry.lines; ++line) {
    if (problem.ignores(line)) {
      for (int64_t i = 0; i < input.length; ++i) expect(result, line, i, 0);
      continue;
    }
    const Exact g = grad.get(line), total = problem.total_mass(line);
    const Exact peak = problem.peaks.get(line), log_sum = problem.log_sums.get(line);
    const Exact flushed = narrowed.tiny + precision.tiny * (1 + std::abs(g) * total);
    for (int64_t i = 0; i < input.length; ++i) {
      const Exact log_p = input.get(line, i) - peak - log_sum;
      const Exact share = exponential(log_p) * total, mass = problem.mass(line, i);
      const Exact value = g * (share - mass);
      const Exact error = error_of(g * share, log_p, precision) + error_of(g * mass, 0, precision);
      expect(result, line, i, value, error + narrowed.eps * std::abs(value) + flushed);
    }
  }
  expect_bad_target_refused(call, problem, random);
}
