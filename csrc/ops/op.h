// An op of torch.ops.softmax_ext: one C++ signature for its callers and for all its kernels.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <string>
#include <vector>

namespace softmax_ext {

using c10::DispatchKey;

inline c10::OperatorHandle define(const std::string& name, const std::string& schema) {
  static torch::Library library(torch::Library::DEF, "softmax_ext", {}, __FILE__, __LINE__);
  library.def((name + schema).c_str(), {at::Tag::pt2_compliant_tag});
  return *c10::Dispatcher::singleton().findOp(torch::jit::parseName("softmax_ext::" + name));
}

// Keeps kernels registered while it lives, as TORCH_LIBRARY_IMPL does, but for several keys.
class Kernels {
 public:
  Kernels(c10::ArrayRef<DispatchKey> keys, void (*implement)(torch::Library&),
          const char* space = "softmax_ext") {
    for (const DispatchKey key : keys) {
      implement(libraries_.emplace_back(torch::Library::IMPL, space, key, __FILE__, __LINE__));
    }
  }

 private:
  std::vector<torch::Library> libraries_;
};

// The keys of an op that is made of other ops. vmap looks under a key of its own.
inline constexpr DispatchKey kComposite[] = {DispatchKey::CompositeImplicitAutograd,
                                             DispatchKey::FuncTorchBatchedDecomposition};

template <class Signature>
class Op;

// A kernel may be a template that ends in `auto... rest`, and so name only the arguments it reads.
template <class Result, class... Arguments>
class Op<Result(Arguments...)> {
 public:
  Op(const char* name, const std::string& schema)
      : name_(name), handle_(define(name, schema).typed<Result(Arguments...)>()) {}

  Result operator()(Arguments... arguments) const { return handle_.call(arguments...); }

  Result below_autograd(c10::DispatchKeySet keys, Arguments... arguments) const {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return handle_.redispatch(keys & c10::after_ADInplaceOrView_keyset, arguments...);
  }

  void implement(torch::Library& library, Result (*kernel)(Arguments...)) const {
    library.impl(name_, kernel);
  }
  void implement_autograd(torch::Library& library,
                          Result (*kernel)(c10::DispatchKeySet, Arguments...)) const {
    library.impl(name_, kernel);
  }

 private:
  const char* name_;
  c10::TypedOperatorHandle<Result(Arguments...)> handle_;
};

// An op with the arguments of `Unpack`, which checks them and returns them as a struct.
template <class Result, auto Unpack, class = decltype(Unpack)>
struct StructOp;

template <class Result, auto Unpack, class Call, class... Arguments>
struct StructOp<Result, Unpack, Call (*)(Arguments...)> : Op<Result(Arguments...)> {
  using Op<Result(Arguments...)>::Op;
  static constexpr auto unpack = Unpack;

  template <Result (*Kernel)(const Call&)>
  void implement_unpacked(torch::Library& library) const {
    this->implement(library, [](Arguments... arguments) { return Kernel(Unpack(arguments...)); });
  }
};

}  // namespace softmax_ext
