// Copies from any layout.
#include "check.h"

void check_copy(Random& random) {
  const Geometry geometry(random);
  const ScalarType dtype = random.one_in(5) ? c10::kLong : draw_float_type(random);
  Array source("source", dtype, Layout::kSource, geometry, random);
  Array result("result", dtype, Layout::kResult, geometry, random);
  source.fill([&] { return 1000 * random.centred(); });

  // The lines' elements become a dim like the others.
  Copy call{geometry.shape.sizes, result.operand, source.operand};
  call.sizes.insert(call.sizes.begin() + geometry.outer_dims, geometry.shape.length);
  for (Operand* operand : {&call.result, &call.source}) {
    operand->strides.insert(operand->strides.begin() + geometry.outer_dims, operand->step);
  }
  run([&] { launch(call); }, {&source}, {&result}, random);
  for (int64_t line = 0; line < geometry.lines; ++line) {
    if (result.read(line) != source.read(line)) fail("line " + std::to_string(line) + " differs");
  }
}
