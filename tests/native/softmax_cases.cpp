// Cases of softmax and log-softmax, forward and backward.
#include "check.h"
#include "reference.h"

namespace {

// A drawn Load, and what it means.
class Options {
 public:
  Options(const Geometry& geometry, ScalarType compute, bool may_add, Random& random) {
    if (random.one_in(3)) return;
    load.scale = random.pick<double>({1, 1, 1, 1, 0.125, -0.7, 3.3, 0});
    load.safe = random.one_in(3);
    const Shape& shape = geometry.shape;

    if (random.one_in(5)) {
      scales_.emplace("scales", compute, Layout::kPerLine, geometry, random);
      scales_->fill([&] { return 3 * random.centred(); });
      load.scales = scales_->operand, load.scales->step = 0;
    }
    if (random.one_in(2)) draw_mask(geometry, may_add, random);
    // The routes fuse causality only along an innermost dim.
    if (shape.inner == 1 && random.one_in(3)) {
      Dims strides(shape.sizes.size());
      if (!random.one_in(8)) strides[random.below(strides.size())] = 1;
      load.query = {nullptr, c10::kLong, strides, 0};
      queries_ = line_origins(shape.sizes, strides);
      describe("query strides", strides);
    }
    describe("scale", load.scale, "safe", load.safe);
  }

  const Array* array() const { return mask_ ? &*mask_ : nullptr; }

  double scale(int64_t line) const { return scales_ ? scales_->get(line) : load.scale; }

  bool hides(int64_t line, int64_t i) const {
    return (load.query && i > queries_[line]) || (mask_ && !adds_ && mask_->get(line, i) == 0);
  }

  // Of input * scale + mask, rounded as in the compute type.
  Distribution distribution(const Array& input, int64_t line, const Precision& precision) const {
    const auto rounded = [&](double value) { return round_to(precision.dtype, value); };
    std::vector<double> logits = input.read(line);
    for (int64_t i = 0; i < input.length; ++i) {
      logits[i] = rounded(logits[i] * rounded(scale(line)));
      if (adds_) logits[i] = rounded(logits[i] + rounded(mask_->get(line, i)));
      if (hides(line, i)) logits[i] = -kInfinity;
    }
    return {std::move(logits), precision};
  }

  Exact output(const Distribution& distribution, int64_t i, bool log) const {
    if (load.safe && distribution.is_empty()) return log ? -kInfinity : 0;
    return log ? distribution.log_probability(i) : distribution.probability(i);
  }

  Load load;

 private:
  void draw_mask(const Geometry& geometry, bool may_add, Random& random) {
    adds_ = may_add && random.one_in(2);
    mask_.emplace("mask", adds_ ? draw_float_type(random) : c10::kBool, Layout::kSource, geometry,
                  random);
    const double kept = random.pick({0.02, 0.5, 0.9, 1.0});
    mask_->fill([&]() -> double {
      const bool keep = random.fraction() < kept;
      return !adds_ ? keep : keep ? 4 * random.centred() : -kInfinity;
    });
    load.mask = mask_->operand;
  }

  std::optional<Array> scales_, mask_;
  bool adds_ = false;
  std::vector<int64_t> queries_;
};

void expect_gradient(const Array& result, int64_t line, const std::vector<double>& g,
                     const std::vector<double>& y, const Options& options, bool log,
                     const Precision& precision) {
  Exact sum = 0, magnitude = 0, grad_magnitude = 0;
  bool live = !options.load.safe;
  for (int64_t i = 0; i < result.length; ++i) {
    if (!log && options.hides(line, i)) continue;
    const Exact term = log ? g[i] : Exact{g[i]} * y[i];
    sum += term, magnitude += std::abs(term), grad_magnitude += std::abs(g[i]);
    live |= y[i] != (log ? -kInfinity : 0);
  }
  const double scale = options.scale(line);
  const Exact flushed = precision_for(result.operand.dtype).tiny +
                        precision.tiny * (1 + 2 * grad_magnitude * std::abs(scale));
  for (int64_t i = 0; i < result.length; ++i) {
    if (!live || options.hides(line, i)) {
      expect(result, line, i, 0);
      continue;
    }
    const Exact p = log ? exponential(y[i]) : y[i];
    const Exact value = scale * (log ? g[i] - p * sum : p * (g[i] - sum));
    const Exact error = error_of(log ? g[i] : p * g[i], 0, precision) +
                        error_of(p * magnitude, log ? y[i] : 0, precision);
    const Exact narrowing = precision_for(result.operand.dtype).eps * std::abs(value);
    expect(result, line, i, value, error * std::abs(scale) + narrowing + flushed);
  }
}

}  // namespace

void check_softmax(Random& random) {
  const bool log = random.one_in(2);
  describe(log ? "log_softmax" : "softmax");
  const Geometry geometry(random);
  const ScalarType from = draw_float_type(random);
  const ScalarType to = from != c10::kDouble && random.one_in(4) ? draw_float_type(random) : from;
  Array input("input", from, Layout::kSource, geometry, random);
  Array output("output", to, Layout::kResult, geometry, random);
  fill_logits(input, random);
  const Options options(geometry, precision_for(to).dtype, /*may_add=*/true, random);

  const Softmax call{geometry.shape, output.operand, input.operand, {}, options.load, log};
  run([&] { launch(call); }, {&input, options.array()}, {&output}, random);

  const Precision precision = precision_for(to);
  for (int64_t line = 0; line < geometry.lines; ++line) {
    const Distribution distribution = options.distribution(input, line, precision);
    for (int64_t i = 0; i < output.length; ++i) {
      const Exact value = options.output(distribution, i, log);
      expect(output, line, i, value,
             log ? distribution.log_error(i) : distribution.error(i, value));
    }
  }
}

void check_softmax_backward(Random& random) {
  const bool log = random.one_in(2);
  describe(log ? "log_softmax" : "softmax", "backward");
  const Geometry geometry(random);
  const ScalarType from = draw_float_type(random);
  const ScalarType to = random.one_in(4) ? draw_float_type(random) : from;
  Array grad("grad", from, Layout::kSource, geometry, random);
  Array output("output", from, Layout::kSource, geometry, random);
  Array result("result", to, Layout::kResult, geometry, random);
  const Options options(geometry, precision_for(from).dtype, /*may_add=*/false, random);

  const Precision precision = precision_for(from);
  Array input("input", from, Layout::kResult, geometry, random);
  fill_logits(input, random);
  grad.fill([&] { return random.centred(); });
  for (int64_t line = 0; line < geometry.lines; ++line) {
    const Distribution distribution = options.distribution(input, line, precision);
    const bool spoiled = !log && random.one_in(8);
    for (int64_t i = 0; i < output.length; ++i) {
      output.set(line, i, options.output(distribution, i, log));
      if (spoiled && options.hides(line, i)) grad.set(line, i, kNaN);
    }
  }

  const Softmax call{geometry.shape, result.operand, output.operand,
                     grad.operand,   options.load,   log};
  run([&] { launch(SoftmaxBackward{call}); }, {&grad, &output, options.array()}, {&result}, random);

  for (int64_t line = 0; line < geometry.lines; ++line) {
    expect_gradient(result, line, grad.read(line), output.read(line), options, log, precision);
  }
}
