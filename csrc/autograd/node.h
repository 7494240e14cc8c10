// An autograd node like those that torch generates for its own ops, which alone work under every
// torch.func transform. What differs between torch releases stays in this file.
#pragma once

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <mutex>

namespace softmax_ext {

using torch::autograd::variable_list;

class BackwardNode final : public torch::autograd::TraceableFunction {
 public:
  BackwardNode(const char* name, torch::autograd::edge_list&& edges)
      : TraceableFunction(std::move(edges)), name_(name) {}

  // Makes a node the grad_fn of `output`, which owns it from then on.
  template <class Self = BackwardNode>
  static BackwardNode* attach(const char* name, const at::Tensor& output, const auto&... inputs) {
    auto edges = torch::autograd::collect_next_edges(inputs...);
    using Pointer = std::conditional_t<std::is_base_of_v<c10::intrusive_ptr_target, Self>,
                                       c10::intrusive_ptr<Self>, std::shared_ptr<Self>>;
    Pointer node;
    if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Self>) {
      node = c10::make_intrusive<Self>(name, std::move(edges));
    } else {
      node = Pointer(new Self(name, std::move(edges)), [](auto* old) { deleteNode(old); });
    }
    torch::autograd::set_history(output, node);
    return node.get();
  }

  // The backward pass will be Rule::backward(grad, wanted, values...), which gives a gradient an
  // input. `wanted` has a bit an input. An output must have its tangent before it is saved.
  template <class Rule, class... Values>
  void save(const Values&... values) {
    saved_.reserve(sizeof...(values));
    (add(values), ...);
    backward_ = [](const variable_list& grads, const std::vector<c10::IValue>& packed) {
      return [&]<size_t... I>(std::index_sequence<I...>) {
        return Rule::backward(grads[0], packed.back().toInt(), packed[I].to<Values>()...);
      }(std::index_sequence_for<Values...>());
    };
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
    torch::autograd::fire_node_creation_hooks(
        getptr());  // Only now, since hooks may read the node.
#endif
  }

  std::string name() const override { return name_; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (Saved& each : saved_) each.tensor.reset_data();
  }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override {
    for (const Saved& each : saved_) {
      args.collect(each.tensor, each.is_output);
      // As a nested value it is part of the cache key, not an input of the graph.
      args.collect(each.setting, /*nested=*/true);
    }
  }

  // Compiled autograd has only placeholders here, so it is handed a function to trace later.
  variable_list apply_with_saved(const variable_list& grads,
                                 torch::dynamo::autograd::SwapSavedVariables& swap) override {
    namespace compiled = torch::dynamo::autograd;
    for (Saved& each : saved_) swap.before(each.tensor);
    const std::vector<c10::IValue> arguments = pack();
    std::vector<at::TypePtr> schema;
    for (const auto& argument : arguments) {
      schema.push_back(argument.isTensor() ? at::TypePtr(at::TensorType::get()) : argument.type());
    }
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string function =
        compiler->bind_function(swap.get_py_compiler(), name(), backward_, schema,
                                /*is_custom_function=*/true);
    const auto metadata =
        compiled::IValuePacker<std::vector<std::optional<torch::autograd::InputMetadata>>>::pack(
            compiled::get_input_metadata(next_edges()));
    variable_list results = compiler->call_function(swap.get_py_compiler(), "apply_functional",
                                                    function, grads, arguments, metadata);
    for (Saved& each : saved_) swap.after(each.tensor);
    return results;
  }

 private:
  // A tensor, or else a number, a flag or None.
  struct Saved {
    torch::autograd::SavedVariable tensor;
    bool is_output = false;
    c10::IValue setting;
  };

  void add(c10::IValue value) {
    if (!value.isTensor()) return saved_.push_back({.setting = std::move(value)});
    const bool is_output = torch::autograd::impl::grad_fn_unsafe(value.toTensor()) == this;
    saved_.push_back({{value.toTensor(), is_output}, is_output});
  }

  // The saved values, and then `wanted`.
  std::vector<c10::IValue> pack() {
    std::vector<c10::IValue> values;
    values.reserve(saved_.size() + 1);
    for (const Saved& each : saved_) {
      const at::Tensor tensor = each.tensor.unpack(getptr());
      values.push_back(tensor.defined() ? tensor : each.setting);
    }
    int64_t wanted = 0;
    for (size_t edge = 0; edge < num_outputs(); ++edge) {
      wanted |= int64_t{task_should_compute_output(edge)} << edge;
    }
    values.emplace_back(wanted);
    return values;
  }

  variable_list apply(variable_list&& grads) override {
    const std::lock_guard lock(mutex_);
    return backward_(grads, pack());
  }

  const char* name_;
  std::vector<Saved> saved_;
  variable_list (*backward_)(const variable_list&, const std::vector<c10::IValue>&) = nullptr;
};

}  // namespace softmax_ext
