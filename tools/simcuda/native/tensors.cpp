// Makes device tensors, shows them to CPU kernels, and copies between devices.
#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cstring>

#include "simcuda.h"

bool simcuda_link_is_faulty = false;

namespace simcuda {

using at::Tensor, std::optional;

static Tensor empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
                    optional<at::Device> device, optional<bool>, optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(with_index(device));
  return at::detail::empty_generic(sizes, allocator(), at::DispatchKeySet(at::DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

static Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, optional<at::ScalarType> dtype,
                            optional<at::Layout>, optional<at::Device> device, optional<bool>) {
  c10::DeviceGuard guard(with_index(device));
  return at::detail::empty_strided_generic(sizes, strides, allocator(), at::DispatchKeySet(at::DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

// The same memory as a CPU tensor, which does not keep it alive.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  at::DataPtr borrowed(const_cast<void*>(tensor.storage().data()), at::kCPU);
  at::Storage storage(at::Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(borrowed),
                      c10::GetCPUAllocator(), /*resizable=*/true);
  Tensor host = at::detail::make_tensor<at::TensorImpl>(std::move(storage), at::DispatchKeySet(at::DispatchKey::CPU),
                                                        tensor.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  host._set_conj(tensor.is_conj());
  host._set_neg(tensor.is_neg());
  return host;
}

// What a CPU kernel returned, as if the device had made it.
Tensor to_device(const Tensor& host, at::Device device) {
  if (!host.defined()) return host;
  Tensor tensor = empty_strided(host.sizes(), host.strides(), host.scalar_type(), {}, device, {});
  if (size_t bytes = tensor.storage().nbytes()) {
    std::memcpy(tensor.storage().mutable_data(), host.const_data_ptr(), bytes);
  }
  return tensor;
}

// Gives `tensor` the shape and storage that a CPU kernel gave to its `on_host` view.
void follow_resize(const Tensor& tensor, const Tensor& host) {
  if (host.storage().data() != tensor.storage().data()) {
    c10::DeviceGuard guard(tensor.device());
    tensor.storage().set_data_ptr_noswap(allocator()->clone(host.storage().data(), host.storage().nbytes()));
    tensor.storage().set_nbytes(host.storage().nbytes());
  }
  if (tensor.sizes() != host.sizes() || tensor.strides() != host.strides()) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
  }
}

static void count_copy(const Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.is_cuda()) {
    count("sync download");  // Even without blocking: the host must wait before it reads.
  } else if (!from.is_cuda()) {
    count(non_blocking ? "upload" : "sync upload");
  } else if (to.device() != from.device()) {
    count("peer copy");
  } else if (!to.is_set_to(from) || to.dtype() != from.dtype()) {
    count("op copy_");
  }
}

static Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_meta()) return to;
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  on_host(to).copy_(on_host(from));
  if (to.numel() == 0) return to;
  count_copy(to, from, non_blocking);
  if (simcuda_link_is_faulty && to.is_cuda() && from.is_cuda() && to.device() != from.device()) {
    *static_cast<char*>(to.data_ptr()) ^= 1;
  }
  return to;
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy_);
}

TORCH_LIBRARY_FRAGMENT(simcuda, library) { library.def("on_host(Tensor tensor) -> Tensor", on_host); }

}  // namespace simcuda
