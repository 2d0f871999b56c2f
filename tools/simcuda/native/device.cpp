// Tells torch that there are CUDA devices, and keeps each thread's current one. All work is done at once, so streams
// and events have nothing to do.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "simcuda.h"

namespace simcuda {

using at::Device, at::DeviceIndex, at::Stream;

static thread_local DeviceIndex current_index = 0;

Device current_device() { return {at::kCUDA, current_index}; }

Device with_index(std::optional<Device> device) { return device && device->has_index() ? *device : current_device(); }

struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  at::DeviceType type() const override { return at::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return current_device(); }

  void uncheckedSetDevice(Device device) const noexcept override { current_index = with_index(device).index(); }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }

  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, with_index(device)); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { count("sync explicit"); }
  void synchronizeEvent(void*) const override { count("sync explicit"); }
  void synchronizeDevice(const DeviceIndex) const override { count("sync explicit"); }
};

C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard);

}  // namespace simcuda

namespace at {

// torch looks this class up by its name.
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex current_device() const override { return simcuda::current_index; }
  DeviceIndex getCurrentDevice() const override { return simcuda::current_index; }
  DeviceIndex deviceCount() const override { return simcuda::kDevices; }
  int getNumGPUs() const override { return simcuda::kDevices; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  Allocator* getCUDADeviceAllocator() const override { return simcuda::allocator(); }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
  void deviceSynchronize(DeviceIndex) const override { simcuda::count("sync explicit"); }
  std::string showConfig() const override { return "  - simulated GPUs\n"; }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

extern "C" int simcuda_current_device() { return simcuda::current_index; }

extern "C" void simcuda_set_device(int index) { simcuda::current_index = index; }
