// Device memory: host memory that is accounted for, runs out, and is never handed out clean.
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "simcuda.h"

// In bytes. Python reads and sets these through `Memory` in _native.py.
struct Memory {
  int64_t capacity = int64_t(80) << 30;
  int64_t held_elsewhere = 0;
  int64_t allocated = 0;
  int64_t peak = 0;
};

Memory simcuda_memory[simcuda::kDevices];

namespace simcuda {

class DeviceAllocator final : public at::Allocator {
  static constexpr int64_t kAlignment = 512;          // As in torch's caching allocator.
  static constexpr int64_t kLargestFilled = 1 << 26;  // Larger blocks stay untouched, so they cost the host nothing.
  static inline std::mutex lock;

  // Lies before each block.
  struct Header {
    Memory* memory;
    int64_t bytes;
  };

  static void release(void* data) {
    auto* header = reinterpret_cast<Header*>(static_cast<char*>(data) - kAlignment);
    std::lock_guard guard(lock);
    header->memory->allocated -= header->bytes;
    std::free(header);
  }

 public:
  at::DataPtr allocate(size_t size) override {
    const at::Device device = current_device();
    const int64_t bytes = size;
    if (bytes == 0) return {nullptr, device};

    std::lock_guard guard(lock);
    Memory& memory = simcuda_memory[device.index()];
    const int64_t unused = memory.capacity - memory.held_elsewhere - memory.allocated;
    TORCH_CHECK_WITH(OutOfMemoryError, bytes <= unused, "CUDA out of memory. Tried to allocate ", bytes,
                     " bytes. Simulated GPU ", int(device.index()), " has ", unused, " bytes free.");
    void* block = std::aligned_alloc(kAlignment, (bytes / kAlignment + 2) * kAlignment);
    TORCH_CHECK(block, "The host has no room for ", bytes, " bytes of simulated GPU memory.");
    *static_cast<Header*>(block) = {&memory, bytes};
    memory.allocated += bytes;
    memory.peak = std::max(memory.peak, memory.allocated);

    char* data = static_cast<char*>(block) + kAlignment;
    if (bytes < kLargestFilled) std::memset(data, 0xFF, bytes);  // NaN as a float, and -1 as an integer.
    return {data, data, release, device};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

at::Allocator* allocator() {
  static DeviceAllocator instance;
  return &instance;
}

REGISTER_ALLOCATOR(at::kCUDA, allocator())

}  // namespace simcuda
