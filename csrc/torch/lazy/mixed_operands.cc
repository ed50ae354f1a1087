#include "torch/lazy/mixed_operands.h"

#include <ATen/core/PythonFallbackKernel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <span>
#include <utility>

namespace xla_coll::pytorch {
namespace {

// The first key of a call that has a subclass or a mode, and one that no other call has.
constexpr c10::DispatchKey kSubclassEntry = c10::DispatchKey::PythonTLSSnapshot;

AdoptOperand* adopt_operand = nullptr;  // never freed: it holds a Python object

bool IsPlainXla(const c10::IValue& value) {
  if (!value.isTensor()) return false;
  const c10::DispatchKeySet keys = value.toTensor().key_set();
  return keys.has(c10::DispatchKey::XLA) && keys.has(c10::DispatchKey::Functionalize) &&
         !keys.has(c10::DispatchKey::Python);
}

// Undefined if there is none.
at::Tensor FirstSubclass(std::span<const c10::IValue> values) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().key_set().has(c10::DispatchKey::Python)) {
      return value.toTensor();
    }
    if (!value.isTensorList()) continue;
    for (const at::Tensor& tensor : value.toTensorVector()) {
      if (tensor.key_set().has(c10::DispatchKey::Python)) return tensor;
    }
  }
  return {};
}

void AdoptAndRedispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        c10::Stack* stack) {
  const std::span arguments = std::span(*stack).last(op.schema().arguments().size());
  bool has_changed = false;
  for (c10::IValue& argument : arguments) {
    if (!IsPlainXla(argument)) continue;
    const at::Tensor subclass = FirstSubclass(arguments);
    if (!subclass.defined()) break;
    at::Tensor adopted = (*adopt_operand)(argument.toTensor(), subclass);
    has_changed = has_changed || !adopted.is_same(argument.toTensor());
    argument = std::move(adopted);
  }
  if (has_changed) return op.callBoxed(stack);  // which takes its keys from the new operands
  // What PyTorch does at this key.
  const at::impl::MaybeSetTLSOnEntryGuard snapshot;
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kSubclassEntry),
                     stack);
}

}  // namespace

void AdoptMixedOperands(const std::vector<std::string>& ops, AdoptOperand adopt) {
  adopt_operand = new AdoptOperand(std::move(adopt));
  static auto* const kernels =
      new torch::Library(torch::Library::IMPL, "aten", kSubclassEntry, __FILE__, __LINE__);
  for (const std::string& op : ops) {
    kernels->impl(op.c_str(), torch::CppFunction::makeFromBoxedFunction<AdoptAndRedispatch>());
  }
}

}  // namespace xla_coll::pytorch
