// Gives a CPU-only torch a real "cuda" device type whose memory is host memory. Tensors are plain tensors, so torch
// itself supplies the autograd threads, autocast and the refusal of .numpy().
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace simcuda {

constexpr int kDevices = 2;

// device.cpp
at::Device current_device();
at::Device with_index(std::optional<at::Device> device);

// memory.cpp
at::Allocator* allocator();

// counters.cpp
void count(const std::string& event);

// tensors.cpp
at::Tensor on_host(const at::Tensor& tensor);
at::Tensor to_device(const at::Tensor& host, at::Device device);
void follow_resize(const at::Tensor& tensor, const at::Tensor& host);

}  // namespace simcuda
