// An autograd node like those that torch generates for its own ops, which alone work under every
// torch.func transform. What differs between torch releases stays in this file.
#pragma once

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <array>
#include <mutex>

namespace softmax_ext {

using torch::autograd::variable_list;

// `Rule` gives:
//   kTensors, kSettings   how many tensors are saved, and how many numbers and flags
//   name(settings)
//   backward(grad, tensors, settings, wanted)   a gradient an edge; `wanted` has a bit an edge
template <class Rule>
class BackwardNode final : public torch::autograd::TraceableFunction {
 public:
  using Settings = std::array<c10::IValue, Rule::kSettings>;

  BackwardNode(torch::autograd::edge_list&& edges, Settings&& settings)
      : TraceableFunction(std::move(edges)), settings_(std::move(settings)) {}

  // Makes a node the grad_fn of `output`, which owns it from then on.
  template <class Self = BackwardNode>
  static BackwardNode* attach(const at::Tensor& output, torch::autograd::edge_list&& edges,
                              Settings&& settings) {
    using Pointer = std::conditional_t<std::is_base_of_v<c10::intrusive_ptr_target, Self>,
                                       c10::intrusive_ptr<Self>, std::shared_ptr<Self>>;
    Pointer node;
    if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Self>) {
      node = c10::make_intrusive<Self>(std::move(edges), std::move(settings));
    } else {
      node = Pointer(new Self(std::move(edges), std::move(settings)),
                     [](auto* old) { deleteNode(old); });
    }
    torch::autograd::set_history(output, node);
    return node.get();
  }

  // An output must have its history and its tangent before it is saved.
  void save(size_t slot, const std::optional<at::Tensor>& tensor, bool is_output = false) {
    saved_[slot] = torch::autograd::SavedVariable(tensor, is_output);
    is_output_[slot] = is_output;
  }

  // Shows the node to torch.autograd.graph.node_creation_hook, once all is saved.
  void announce() {
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
    torch::autograd::fire_node_creation_hooks(getptr());
#endif
  }

  std::string name() const override { return Rule::name(settings_.data()); }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& tensor : saved_) tensor.reset_data();
  }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override {
    for (size_t slot = 0; slot < saved_.size(); ++slot) {
      args.collect(saved_[slot], is_output_[slot]);
    }
    // As nested values they are part of the cache key, not inputs of the graph.
    for (const auto& setting : settings_) args.collect(setting, /*nested=*/true);
  }

  // Compiled autograd has only placeholders here, so it is handed a function to trace later.
  variable_list apply_with_saved(const variable_list& grads,
                                 torch::dynamo::autograd::SwapSavedVariables& swap) override {
    namespace compiled = torch::dynamo::autograd;
    for (auto& tensor : saved_) swap.before(tensor);
    std::vector<c10::IValue> arguments;
    for (const at::Tensor& tensor : unpack()) {
      arguments.push_back(tensor.defined() ? c10::IValue(tensor) : c10::IValue());
    }
    arguments.insert(arguments.end(), settings_.begin(), settings_.end());
    arguments.emplace_back(wanted());
    std::vector<at::TypePtr> schema;
    for (const auto& argument : arguments) {
      schema.push_back(argument.isTensor() ? at::TypePtr(at::TensorType::get()) : argument.type());
    }
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string function =
        compiler->bind_function(swap.get_py_compiler(), name(), apply_packed, schema,
                                /*is_custom_function=*/true);
    const auto metadata =
        compiled::IValuePacker<std::vector<std::optional<torch::autograd::InputMetadata>>>::pack(
            compiled::get_input_metadata(next_edges()));
    variable_list results = compiler->call_function(swap.get_py_compiler(), "apply_functional",
                                                    function, grads, arguments, metadata);
    for (auto& tensor : saved_) swap.after(tensor);
    return results;
  }

 private:
  using Tensors = std::array<at::Tensor, Rule::kTensors>;

  variable_list apply(variable_list&& grads) override {
    const std::lock_guard lock(mutex_);
    return Rule::backward(grads[0], unpack(), settings_.data(), wanted());
  }

  static variable_list apply_packed(const variable_list& grads,
                                    const std::vector<c10::IValue>& arguments) {
    Tensors tensors;
    for (size_t slot = 0; slot < tensors.size(); ++slot) {
      if (arguments[slot].isTensor()) tensors[slot] = arguments[slot].toTensor();
    }
    return Rule::backward(grads[0], tensors, &arguments[tensors.size()], arguments.back().toInt());
  }

  Tensors unpack() {
    Tensors tensors;
    for (size_t slot = 0; slot < tensors.size(); ++slot) {
      tensors[slot] = saved_[slot].unpack(getptr());
    }
    return tensors;
  }

  int64_t wanted() const {
    int64_t bits = 0;
    for (size_t edge = 0; edge < num_outputs(); ++edge) {
      bits |= int64_t{task_should_compute_output(edge)} << edge;
    }
    return bits;
  }

  std::array<torch::autograd::SavedVariable, Rule::kTensors> saved_;
  std::array<bool, Rule::kTensors> is_output_{};
  Settings settings_;
};

}  // namespace softmax_ext
