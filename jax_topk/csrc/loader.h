// Decodes each program once, and loads each cubin once into each context.
#pragma once

#include <map>
#include <mutex>
#include <tuple>

#include "driver.h"
#include "program.h"

namespace jax_topk {

// A map whose values are made once and never move. A slow `make` blocks no other key.
template <typename Key, typename Value>
class OnceMap {
 public:
  template <typename Lookup, typename Make>
  const Value& Get(const Lookup& key, Make make) {
    Slot& slot = Find(key);
    std::lock_guard lock(slot.mutex);
    if (!slot.made) {
      slot.value = make();
      slot.made = true;
    }
    return slot.value;
  }

 private:
  struct Slot {
    std::mutex mutex;
    bool made = false;
    Value value;
  };

  template <typename Lookup>
  Slot& Find(const Lookup& key) {
    std::lock_guard lock(mutex_);
    auto found = slots_.find(key);
    return found != slots_.end() ? found->second : slots_[Key(key)];
  }

  std::mutex mutex_;
  std::map<Key, Slot, std::less<>> slots_;
};

inline const Program& Decoded(std::string_view data) {
  // The maps are never destroyed: XLA's threads may outlive static destructors.
  static auto& programs = *new OnceMap<std::string, Program>;
  return programs.Get(ProgramDigest(data), [&] { return ReadProgram(data); });
}

inline int DeviceAttribute(int attribute, std::string_view kernel) {
  int device, value;
  Driver::Get().current_device(kernel, &device);
  Driver::Get().device_attribute(kernel, &value, attribute, device);
  return value;
}

// A cubin runs on GPUs of its own major version and of the same or a later minor one.
inline const Image& ImageForDevice(const Launch& launch) {
  int major = DeviceAttribute(kCapabilityMajor, launch.name);
  int minor = DeviceAttribute(kCapabilityMinor, launch.name);
  std::string built;
  for (const Image& image : launch.images) {
    if (image.capability / 10 == major && image.capability % 10 <= minor) return image;
    built += " sm_" + std::to_string(image.capability);
  }
  Fail("this GPU is sm_", major, minor, ", but the program has kernel ", launch.name, " only for",
       built,
       ". Reinstall jax_topk with JAX_TOPK_ARCHS=all and export or compile the program "
       "again, or pass implementation=\"xla\".");
}

inline Handle LoadFunction(const Launch& launch) {
  const Driver& driver = Driver::Get();
  Handle module, function;
  const Image& image = ImageForDevice(launch);
  driver.load_module(launch.name, &module, image.cubin.data());
  driver.find_function(launch.name, &function, module, image.symbol.c_str());
  // Launches of one kernel differ in shared memory, so allow the device's most once and for all.
  // That limit includes any static share.
  int fixed;
  driver.function_attribute(launch.name, &fixed, kFunctionStaticSharedBytes, function);
  driver.set_function_attribute(launch.name, function, kFunctionDynamicSharedBytes,
                                DeviceAttribute(kSharedBytesOptIn, launch.name) - fixed);
  return function;
}

// The launch's kernel in the current context, which XLA activates for a whole execution.
inline Handle Function(const Launch& launch) {
  using ContextId = unsigned long long;  // Unlike a context's address, it is never reused.
  static auto& functions = *new OnceMap<std::tuple<ContextId, std::string_view>, Handle>;
  Handle context;
  ContextId id;
  Driver::Get().current_context(launch.name, &context);
  Driver::Get().context_id(launch.name, context, &id);
  // The view stays valid because decoded programs are kept. The first image's digest stands for
  // all of them: they come from one source.
  std::string_view digest = launch.images.front().digest;
  return functions.Get(std::tuple(id, digest), [&] { return LoadFunction(launch); });
}

}  // namespace jax_topk
