// Compiled with the kernels, once for each instruction set.
#include "cpu/kernels.h"

using namespace softmax_ext::cpu;

void launch(const Softmax& call) { CPU_CAPABILITY::run(call); }
void launch(const SoftmaxBackward& call) { CPU_CAPABILITY::run(call); }
void launch(const CrossEntropy& call) { CPU_CAPABILITY::run(call); }
void launch(const CrossEntropyBackward& call) { CPU_CAPABILITY::run(call); }
void launch(const Copy& call) { CPU_CAPABILITY::run(call); }
