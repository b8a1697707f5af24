// One XLA custom call that launches a chain of kernels. It needs the driver, and no CUDA header.

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
namespace {

constexpr int kThreads = 256;
constexpr int kMaxDynamicSharedBytes = 8;            // A CUfunction_attribute.
constexpr int kProgrammaticStreamSerialization = 6;  // A CUlaunchAttributeID.

// These two are the driver's CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  alignas(8) int id;
  alignas(8) int value[16];
};
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Buffers {
  void* at[16];
};
struct Kernel {
  std::string name;
  unsigned grid[3], shared_bytes;
  void* function;
};

void* driver_library;
int device_ordinal;
std::mutex mutex;
std::map<int64_t, Kernel> kernels;

template <class... Arguments> int driver(const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(driver_library, name))(arguments...);
}

const Kernel* find(int64_t id) {
  std::lock_guard lock(mutex);
  const auto found = kernels.find(id);
  return found == kernels.end() ? nullptr : &found->second;
}

// A step is a kernel's id, whether it may start early, its number of buffers, and each one's place:
// i for operand i, and ~i for result i.
template <class AddressOf>
ffi::Error launch_chain(void* stream, ffi::Dictionary attributes, AddressOf address_of) {
  const auto steps = *attributes.get<ffi::Span<const int64_t>>("steps");
  for (const int64_t* step = steps.begin(); step < steps.end(); step += 3 + step[2]) {
    const Kernel* kernel = find(step[0]);
    if (!kernel) return ffi::Error::Internal("This process has not loaded the program's kernels.");
    Buffers buffers{};
    for (int i = 0; i < step[2]; ++i) buffers.at[i] = address_of(step[3 + i]);
    LaunchAttribute early{kProgrammaticStreamSerialization, {1}};
    LaunchConfig config{{kernel->grid[0], kernel->grid[1], kernel->grid[2]}, {kThreads, 1, 1},
                        kernel->shared_bytes, stream, &early, unsigned(step[1])};
    void* parameters[] = {&buffers};
    if (int status = driver("cuLaunchKernelEx", &config, kernel->function, parameters, nullptr))
      return ffi::Error::Internal(kernel->name + ": CUDA error " + std::to_string(status));
  }
  return ffi::Error::Success();
}

ffi::Error execute(void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return launch_chain(stream, attributes, [&](int64_t place) {
    return place < 0 ? (*results.get<ffi::AnyBuffer>(~place))->untyped_data()
                     : operands.get<ffi::AnyBuffer>(place)->untyped_data();
  });
}

}  // namespace

// Returns whether the driver was found.
extern "C" int speculative_open_driver(const char* path, int ordinal) {
  device_ordinal = ordinal;
  driver_library = dlopen(path, RTLD_NOW);
  return driver_library && dlsym(driver_library, "cuLaunchKernelEx");
}

// Returns the driver's error code.
extern "C" int speculative_load_kernel(int64_t id, const char* name, const char* cubin, int x, int y,
                                       int z, int shared_bytes) {
  Kernel kernel{name, {unsigned(x), unsigned(y), unsigned(z)}, unsigned(shared_bytes)};
  void *context, *module;
  int status = driver("cuDevicePrimaryCtxRetain", &context, device_ordinal);
  if (!status) status = driver("cuCtxPushCurrent_v2", context);
  if (status) return status;
  status = driver("cuModuleLoadData", &module, cubin);
  if (!status) status = driver("cuModuleGetFunction", &kernel.function, module, name);
  if (!status) status = driver("cuFuncSetAttribute", kernel.function, kMaxDynamicSharedBytes, shared_bytes);
  driver("cuCtxPopCurrent_v2", &context);
  std::lock_guard lock(mutex);
  if (!status) kernels.emplace(id, std::move(kernel));
  return status;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    speculative_launch, execute,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>().RemainingArgs().RemainingRets().Attrs(),
    {ffi::Traits::kCmdBufferCompatible});
