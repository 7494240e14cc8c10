// Usage: check CASES SEED. Case number i has the seed SEED + i, and `check 1 <that>` repeats it.
#include <iomanip>
#include <iostream>

#include "check.h"
#include "reference.h"

namespace {

// The spacing of a dtype's numbers around `value`. Only float16 must keep its subnormals.
double spacing(ScalarType dtype, double value) {
  const int exponent = std::max(std::ilogb(value), DBL_MIN_EXP);
  if (dtype == c10::kHalf) return std::ldexp(1.0, std::max(exponent, -14) - 10);
  if (dtype == c10::kBFloat16) return std::max<double>(std::ldexp(1.0, exponent - 7), FLT_MIN);
  return 0;
}

bool are_same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

std::vector<double> all_values(const std::vector<Array*>& arrays) {
  std::vector<double> values;
  for (const Array* array : arrays) {
    for (int64_t line = 0; line < std::ssize(array->origins); ++line) {
      for (int64_t i = 0; i < array->length; ++i) values.push_back(array->get(line, i));
    }
  }
  return values;
}

std::vector<std::vector<unsigned char>> all_bytes(const std::vector<const Array*>& arrays) {
  std::vector<std::vector<unsigned char>> bytes;
  for (const Array* array : arrays) {
    if (array) bytes.push_back(array->memory);
  }
  return bytes;
}

}  // namespace

void fail(const std::string& reason) {
  std::cerr << "FAILED: " << reason << '\n' << description.str();
  std::_Exit(1);
}

void run(const std::function<void()>& kernel, const std::vector<const Array*>& sources,
         const std::vector<Array*>& results, Random& random) {
  const auto before = all_bytes(sources);
  pretended_threads = 1;
  kernel();
  const std::vector<double> serial = all_values(results);

  // Not NaN again, so that an element that is never written differs between the runs.
  for (Array* result : results) result->fill([] { return 7; });
  pretended_threads = random.pick({2, 3, 8, 64});
  describe("threads", pretended_threads);
  kernel();
  const std::vector<double> shared = all_values(results);

  if (!std::equal(serial.begin(), serial.end(), shared.begin(), are_same)) {
    fail("the result depends on the number of threads");
  }
  if (all_bytes(sources) != before) fail("a source was written");
  if (volatile float tiny = FLT_MIN; tiny / 2 == 0) fail("subnormals are still being flushed");
}

void expect(const Array& array, int64_t line, int64_t element, Exact value, Exact allowed) {
  const ScalarType dtype = array.operand.dtype;
  const double actual = array.get(line, element);
  if (are_same(actual, round_to(dtype, value))) return;
  if (std::isfinite(value)) {
    allowed += spacing(dtype, value);
    if (std::abs(actual - value) <= allowed) return;
  }
  std::ostringstream reason;
  reason << std::setprecision(17) << array.name << '[' << line << ", " << element << "] is "
         << actual << ", not " << value << " +- " << std::setprecision(3) << allowed;
  fail(reason.str());
}

// AddressSanitizer calls this before its own report.
extern "C" void __asan_on_error() { std::cerr << description.str(); }

int main(int argc, char** argv) {
  if (argc != 3) fail("usage: check CASES SEED");
  const uint64_t cases = std::stoull(argv[1]), first = std::stoull(argv[2]);
  for (uint64_t seed = first; seed < first + cases; ++seed) {
    description.str("");
    describe("seed", seed);
    Random random(seed);
    random.pick({check_softmax, check_softmax, check_softmax_backward, check_loss,
                 check_loss_backward, check_copy})(random);
  }
  std::cout << argv[0] << ": " << cases << " cases passed\n";
}
