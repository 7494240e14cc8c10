#include "cpu/schedules/run.h"

namespace softmax_ext::cpu::CPU_CAPABILITY {

template <class C, bool Log, bool /*HasOptions*/>
using ForwardOp = std::conditional_t<Log, LogSoftmaxOp<C>, SoftmaxOp<C>>;

void run(const Softmax& call) { run_op<ForwardOp>(call); }

}  // namespace softmax_ext::cpu::CPU_CAPABILITY
