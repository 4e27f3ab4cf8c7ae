// The few CUDA driver calls that the bridge makes, found at first use so that it needs no toolkit.
#pragma once

#include <dlfcn.h>

#include <string_view>

#include "error.h"

namespace jax_topk {

using Handle = void*;  // A CUcontext, CUmodule, CUfunction or CUstream.

// CUdevice_attribute and CUfunction_attribute values.
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;
constexpr int kSharedBytesOptIn = 97;
constexpr int kFunctionStaticSharedBytes = 1;
constexpr int kFunctionDynamicSharedBytes = 8;
constexpr int kFunctionLargeClusters = 14;

// CUlaunchAttribute. Its value is a union, of which these two use the first words.
struct LaunchAttribute {
  enum Id { kClusterShape = 4, kMayStartEarly = 6 } id;
  alignas(8) unsigned value[16];
};

// CUlaunchConfig.
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

class Driver {
  void* library_ = Open();  // First, because the calls below are looked up in it.

 public:
  // A driver call. Its first argument names the kernel for the error message.
  template <typename... Args>
  class Call {
   public:
    Call(const Driver* driver, const char* name)
        : driver_(driver), name_(name), function_(driver->Find<int(Args...)>(name)) {}

    void operator()(std::string_view kernel, Args... args) const {
      if (int status = function_(args...)) driver_->Report(status, name_, kernel);
    }

   private:
    const Driver* driver_;
    const char* name_;
    int (*function_)(Args...);
  };

  static const Driver& Get() {
    static const Driver driver;  // If this throws, the next call tries again.
    return driver;
  }

  Call<int*> version{this, "cuDriverGetVersion"};
  Call<Handle*> current_context{this, "cuCtxGetCurrent"};
  Call<Handle, unsigned long long*> context_id{this, "cuCtxGetId"};
  Call<int*> current_device{this, "cuCtxGetDevice"};
  Call<int*, int, int> device_attribute{this, "cuDeviceGetAttribute"};
  Call<Handle*, const void*> load_module{this, "cuModuleLoadData"};
  Call<Handle*, Handle, const char*> find_function{this, "cuModuleGetFunction"};
  Call<int*, int, Handle> function_attribute{this, "cuFuncGetAttribute"};
  Call<Handle, int, int> set_function_attribute{this, "cuFuncSetAttribute"};
  Call<int*, Handle, const LaunchConfig*> most_cluster{this, "cuOccupancyMaxPotentialClusterSize"};
  Call<const LaunchConfig*, Handle, void**, void**> launch{this, "cuLaunchKernelEx"};

 private:
  static void* Open() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
      Fail("cannot open the NVIDIA driver (", dlerror(),
           "). Install it, or pass implementation=\"xla\".");
    }
    return library;
  }

  template <typename Signature>
  Signature* Find(const char* name) const {
    void* symbol = dlsym(library_, name);
    if (!symbol) Fail("the NVIDIA driver has no ", name, ". Upgrade it to R525 or later.");
    return reinterpret_cast<Signature*>(symbol);
  }

  [[noreturn]] void Report(int status, const char* call, std::string_view kernel) const {
    const char *name = nullptr, *text = nullptr;
    Find<int(int, const char**)>("cuGetErrorName")(status, &name);
    Find<int(int, const char**)>("cuGetErrorString")(status, &text);
    Fail(call, " failed for kernel ", kernel, " with ", name ? name : "error", " (", status,
         "): ", text ? text : "unknown to this driver",
         ". `python -m jax_topk` checks the installation; implementation=\"xla\" avoids the "
         "kernels.");
  }
};

}  // namespace jax_topk
