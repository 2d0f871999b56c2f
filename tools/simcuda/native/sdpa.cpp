// scaled_dot_product_attention asks a function pointer for its back end, not an operator. This one asks _sdpa.py.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>

#include "simcuda.h"

namespace simcuda {

static int64_t choose_sdpa(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                           std::optional<double> scale, bool enable_gqa) {
  static auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("simcuda::choose_sdpa", "").typed<decltype(choose_sdpa)>();
  // Straight to the kernel, so that no tracer records the question.
  return op.redispatch(at::DispatchKeySet(at::DispatchKey::CUDA), query, key, value, mask, dropout, is_causal, scale,
                       enable_gqa);
}

}  // namespace simcuda

extern "C" void simcuda_install_sdpa_choice() {
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(simcuda::choose_sdpa);
}
