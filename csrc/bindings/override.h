#pragma once

namespace softmax_ext {

// Serves torch's own softmax and log-softmax with these ops, or gives them back.
void set_override(bool enabled);

}  // namespace softmax_ext
