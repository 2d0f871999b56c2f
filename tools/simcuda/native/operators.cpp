// Runs an operator's CPU kernel on device memory, refusing what CUDA refuses and counting what it would cost.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <cstring>
#include <set>

#include "simcuda.h"

namespace simcuda {

using at::Tensor, c10::IValue;

// The host needs a value from the device: the result itself, or its size.
static const std::set<std::string> kWaitForDevice = {
    "_local_scalar_dense",   "_unique", "_unique2",          "bincount",           "equal",
    "masked_select",         "nonzero", "repeat_interleave", "unique_consecutive", "unique_dim",
    "unique_dim_consecutive"};
static const std::set<std::string> kLaunchNothing = {"_local_scalar_dense", "resize_"};
static const std::set<std::string> kTakeHostIndices = {"index", "_index_put_impl_"};
static const std::set<std::string> kRefuseIntegers = {"addmm", "addmm_", "addmv", "baddbmm", "bmm", "dot", "mm"};

// Replaces each tensor in an argument or a result.
template <typename Function>
static void map_tensors(IValue& value, Function function) {
  if (value.isTensor()) {
    value = function(value.toTensor());
  } else if (value.isTensorList()) {
    c10::List<Tensor> mapped;
    for (const Tensor& tensor : value.toTensorVector()) mapped.push_back(function(tensor));
    value = mapped;
  } else if (value.isOptionalTensorList()) {
    c10::List<std::optional<Tensor>> mapped;
    for (const auto& tensor : value.toOptionalTensorVector()) mapped.push_back(tensor ? function(*tensor) : tensor);
    value = mapped;
  }
}

// One call of an operator.
struct Call {
  struct Argument {
    Tensor tensor, host;
    bool is_written;
  };

  std::string name;
  std::vector<Argument> arguments;
  std::optional<at::Device> device;
  bool has_host_argument = false, has_mask_index = false, has_elements = false;

  Tensor lend(const Tensor& tensor, bool is_index, bool is_written) {
    if (!tensor.defined()) return tensor;
    if (!tensor.is_cuda()) {
      if (is_index) count("sync upload");
      has_host_argument |= !is_index && (tensor.dim() > 0 || is_written);  // A CPU scalar may join any device.
      return tensor;
    }
    if (device && *device != tensor.device()) refuse_device(tensor.device());
    device = tensor.device();
    has_mask_index |= is_index && tensor.scalar_type() == at::kBool;
    for (Argument& argument : arguments) {
      if (!argument.tensor.is_same(tensor)) continue;
      argument.is_written |= is_written;
      return argument.host;
    }
    has_elements |= tensor.numel() > 0;
    return arguments.emplace_back(tensor, on_host(tensor), is_written).host;
  }

  Tensor take_back(const Tensor& result) {
    has_elements |= result.defined() && result.numel() > 0;
    for (const Argument& argument : arguments) {
      if (argument.host.is_same(result)) return argument.tensor;
    }
    return to_device(result, with_index(device));
  }

  void refuse_device(at::Device other) const {
    TORCH_CHECK(false, "Expected all tensors to be on the same device, but found at least two devices, ",
                with_index(device), " and ", other, "! (in ", name, ")");
  }

  void check() const {
    if (has_host_argument) refuse_device(at::kCPU);
    if (kRefuseIntegers.contains(name)) {
      const at::ScalarType dtype = arguments.front().tensor.scalar_type();
      TORCH_CHECK_NOT_IMPLEMENTED(!at::isIntegralType(dtype, /*includeBool=*/true), "\"", name,
                                  "_cuda\" not implemented for '", dtype, "'");
    }
  }
};

// CUDA's softmax can read float16 and write float32, and its backward the reverse. The CPU's needs a cast beside it.
// This changes the arguments to suit, and returns whether the result must then be cast to float16.
static bool widen_softmax(const std::string& name, c10::ArrayRef<c10::Argument> parameters, IValue* arguments) {
  if (!name.starts_with("_softmax") && !name.starts_with("_log_softmax")) return false;
  IValue& last = arguments[parameters.size() - 1];
  if (parameters.back().name() == "half_to_float" && last.toBool()) {
    arguments[0] = arguments[0].toTensor().to(at::kFloat);
    last = false;
  } else if (parameters.back().name() == "input_dtype" && last.toScalarType() == at::kHalf) {
    last = arguments[0].toTensor().scalar_type();
    return true;
  }
  return false;
}

static void run_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  Call call{schema.name().substr(std::strlen("aten::"))};

  auto value = stack->end() - schema.arguments().size();
  for (const c10::Argument& parameter : schema.arguments()) {
    const bool is_written = parameter.alias_info() && parameter.alias_info()->isWrite();
    const bool is_index = parameter.name() == "indices" && kTakeHostIndices.contains(call.name);
    map_tensors(*value, [&](const Tensor& tensor) { return call.lend(tensor, is_index, is_written); });
    if (value->isDevice()) {
      call.device = with_index(value->toDevice());
      *value = at::Device(at::kCPU);
    }
    ++value;
  }
  call.check();

  {
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset | c10::python_ks);
    const bool narrows = widen_softmax(call.name, schema.arguments(), &*(stack->end() - schema.arguments().size()));
    op.redispatchBoxed(at::DispatchKeySet(at::DispatchKey::CPU), stack);
    if (narrows) stack->back() = stack->back().toTensor().to(at::kHalf);
  }

  for (const Call::Argument& argument : call.arguments) {
    if (argument.is_written) follow_resize(argument.tensor, argument.host);
  }
  for (value = stack->end() - schema.returns().size(); value != stack->end(); ++value) {
    map_tensors(*value, [&](const Tensor& result) { return call.take_back(result); });
  }
  if (call.has_mask_index || kWaitForDevice.contains(call.name)) count("sync " + call.name);
  if (call.has_elements && !kLaunchNothing.contains(call.name)) count("op " + call.name);
}

// The CPU kernel of a view reads no memory, so it serves any device as it is.
static void run_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(at::DispatchKey::CPU, *stack);
}

}  // namespace simcuda

extern "C" void simcuda_use_cpu_kernel(const char* name, bool is_view) {
  using torch::CppFunction;
  // Never destroyed: that would take the kernels away while Python is still shutting down.
  static auto* aten = new torch::Library(torch::Library::IMPL, "aten", at::DispatchKey::CUDA, __FILE__, __LINE__);
  aten->impl(name, is_view ? CppFunction::makeFromBoxedFunction<simcuda::run_view>()
                           : CppFunction::makeFromBoxedFunction<simcuda::run_cpu_kernel>());
}
