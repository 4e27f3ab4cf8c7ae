// Decodes each program once, and loads each cubin once into each context.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <tuple>

#include "driver.h"
#include "formats.h"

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

inline const Program& Decoded(int format, std::string_view data) {
  // The maps are never destroyed: XLA's threads may outlive static destructors.
  static auto& programs = *new OnceMap<std::tuple<int, std::string>, Program>;
  return programs.Get(std::tuple(format, ProgramDigest(data)),
                      [&] { return ReadProgram(format, data); });
}

inline int DeviceAttribute(int attribute, std::string_view kernel) {
  int device, value;
  Driver::Get().current_device(kernel, &device);
  Driver::Get().device_attribute(kernel, &value, attribute, device);
  return value;
}

// A cubin runs on GPUs of its own major version and of the same or a later minor one.
inline const Variant& VariantForDevice(const Program& program, std::string_view kernel) {
  int major = DeviceAttribute(kCapabilityMajor, kernel);
  int minor = DeviceAttribute(kCapabilityMinor, kernel);
  std::string built;
  for (const Variant& variant : program.variants) {
    if (variant.capability / 10 == major && variant.capability % 10 <= minor) return variant;
    built += " sm_" + std::to_string(variant.capability);
  }
  Fail("this GPU is sm_", major, minor, ", but the program has kernel ", kernel, " only for", built,
       ". Reinstall jax_topk with JAX_TOPK_ARCHS=all and export or compile the program again. For "
       "a GPU that has no kernels, use jax.default_device or pass implementation=\"xla\".");
}

// A driver runs the cubins of its own major version of CUDA, and older ones. A note in the cubin
// names its assembler's version. Only CUDA 12 can leave it out, and every driver here has that.
inline void CheckDriverRuns(const Image& image) {
  constexpr char kNote[] = "ptxas\0Cuda compilation tools, release ";
  size_t note = image.cubin.find(kNote, 0, sizeof kNote - 1);
  if (note == std::string::npos) return;
  long needed = std::strtol(image.cubin.c_str() + note + sizeof kNote - 1, nullptr, 10);
  int version;
  Driver::Get().version(image.name, &version);
  if (version / 1000 < needed) {
    Fail("kernel ", image.name, " needs an NVIDIA driver for CUDA ", needed,
         ", but this one is for CUDA ", version / 1000, ".", version % 1000 / 10,
         ". Upgrade the driver (CUDA 13 needs R580 or later), or pass implementation=\"xla\".");
  }
}

inline Handle LoadFunction(const Image& image, bool has_clusters) {
  const Driver& driver = Driver::Get();
  Handle module, function;
  CheckDriverRuns(image);
  driver.load_module(image.name, &module, image.cubin.data());
  driver.find_function(image.name, &function, module, image.symbol.c_str());
  // Launches of one kernel differ in shared memory, so allow the device's most once and for all.
  // That limit includes any static share.
  int fixed;
  driver.function_attribute(image.name, &fixed, kFunctionStaticSharedBytes, function);
  driver.set_function_attribute(image.name, function, kFunctionDynamicSharedBytes,
                                DeviceAttribute(kSharedBytesOptIn, image.name) - fixed);
  if (has_clusters) driver.set_function_attribute(image.name, function, kFunctionLargeClusters, 1);
  return function;
}

// A program as one context runs it.
struct Loaded {
  const Variant* variant;
  std::vector<Handle> functions;   // One for each image.
  std::vector<const Plan*> plans;  // Those whose clusters fit.
};

// A cluster runs within one group of multiprocessors, and a part of a GPU may have only small ones.
inline bool ClusterFits(const Loaded& loaded, const Launch& launch) {
  if (launch.cluster == 1) return true;
  LaunchConfig config{{unsigned(kMostClusterBlocks), 1, 1},
                      {unsigned(launch.threads), 1, 1},
                      unsigned(launch.shared_bytes),
                      nullptr,
                      nullptr,
                      0};
  int most;
  Driver::Get().most_cluster(loaded.variant->images[launch.image].name, &most,
                             loaded.functions[launch.image], &config);
  return launch.cluster <= most;
}

// Loads into the current context, which XLA activates for a whole execution.
inline const Loaded& Load(const Program& program) {
  using ContextId = unsigned long long;  // Unlike a context's address, it is never reused.
  // The keys' views and pointers stay valid because decoded programs are kept.
  static auto& functions = *new OnceMap<std::tuple<ContextId, std::string_view>, Handle>;
  static auto& programs = *new OnceMap<std::tuple<ContextId, const Program*>, Loaded>;
  std::string_view kernel = program.variants[0].images[0].name;
  Handle context;
  ContextId id;
  Driver::Get().current_context(kernel, &context);
  Driver::Get().context_id(kernel, context, &id);
  return programs.Get(std::tuple(id, &program), [&] {
    Loaded loaded{&VariantForDevice(program, kernel), {}, {}};
    for (const Image& image : loaded.variant->images) {
      auto load = [&] { return LoadFunction(image, loaded.variant->capability >= 90); };
      loaded.functions.push_back(
          functions.Get(std::tuple(id, std::string_view(image.digest)), load));
    }
    for (const Plan& plan : loaded.variant->plans) {
      auto fits = [&](const Launch& launch) { return ClusterFits(loaded, launch); };
      if (std::all_of(plan.launches.begin(), plan.launches.end(), fits))
        loaded.plans.push_back(&plan);
    }
    return loaded;
  });
}

}  // namespace jax_topk
