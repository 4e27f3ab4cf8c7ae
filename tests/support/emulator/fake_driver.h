// A CUDA driver that checks what it is given, and runs each kernel's PTX on the emulator.
//
// $FAKE_PTX is the build cache, $FAKE_CAPABILITY the GPU, and $FAKE_CONTEXT its context. The call
// named in $FAKE_FAILURE fails. With $FAKE_LOG set, it prints loads and launches and runs nothing.
// $FAKE_MOST_CLUSTER is the largest cluster that fits. $FAKE_REVERSED sets `reversed`.
// $FAKE_DRIVER is the driver's CUDA version, such as 13000.
#pragma once

#include <memory>

#include "grid.h"
#include "slots.h"

namespace emulator {

inline std::string Setting(const char* name, const char* otherwise = "") {
  const char* text = std::getenv(name);
  return text ? text : otherwise;
}

inline int Capability() { return std::stoi(Setting("FAKE_CAPABILITY")); }
inline int MostCluster() { return std::stoi(Setting("FAKE_MOST_CLUSTER", "16")); }
inline int Status(const char* call) { return Setting("FAKE_FAILURE") == call ? 2 : 0; }
inline bool Logs() { return !Setting("FAKE_LOG").empty(); }

// How many arguments each kernel takes, for the log of a cubin that has no PTX.
inline thread_local std::map<std::string, size_t> argument_counts;

struct Function {
  std::string name;
  std::unique_ptr<Code> code;
  std::map<int, int> attributes;
};

// One line: the kernel, its grid, and each argument. An address appears as its buffer's number.
inline void Log(const Function& function, const jax_topk::LaunchConfig& config, void** parameters) {
  std::ostringstream line;
  line << "launch " << function.name << " " << config.grid[0] << "x" << config.block[0] << " "
       << config.shared_bytes << "B";
  for (unsigned i = 0; i < config.attribute_count; ++i) {
    line << " attribute" << config.attributes[i].id << "=" << config.attributes[i].value[0];
  }
  for (size_t i = 0; i < argument_counts.at(function.name); ++i) {
    Word value = *static_cast<Word*>(parameters[i]);
    auto is_it = [&](jax_topk::Span span) { return span.address() == value; };
    auto found = std::find_if(global_spans.begin(), global_spans.end(), is_it);
    found == global_spans.end() ? line << " " << int64_t(value)
                                : line << " @" << found - global_spans.begin();
  }
  std::puts(line.str().c_str());
  std::fflush(stdout);
}

inline void CheckAndRun(Function& function, const jax_topk::LaunchConfig& config, void** values) {
  const Code& code = *function.code;
  unsigned cluster = 1;
  for (unsigned i = 0; i < config.attribute_count; ++i) {
    if (Capability() < 90) Fail("this GPU has neither clusters nor dependent launch");
    if (config.attributes[i].id == jax_topk::LaunchAttribute::kClusterShape) {
      cluster = config.attributes[i].value[0];
    }
  }
  if (int(cluster) > MostCluster()) Fail("the cluster does not fit");
  if (int(config.block[0]) != code.threads) Fail("the kernel takes ", code.threads, " threads");
  if (!config.grid[0] || config.grid[0] % cluster) Fail("the grid is no multiple of the cluster");
  if (int(config.shared_bytes) > function.attributes.at(jax_topk::kFunctionDynamicSharedBytes)) {
    Fail(config.shared_bytes, " bytes of shared memory are more than the function allows");
  }
  std::vector<Word> arguments;
  for (int bytes : code.parameter_bytes) {
    int64_t value = *static_cast<int64_t*>(values[arguments.size()]);
    if (bytes == 4 && (value < INT32_MIN || value > UINT32_MAX)) Fail(value, " needs over 32 bits");
    arguments.push_back(value);
  }
  reversed = !Setting("FAKE_REVERSED").empty();
  RunGrid(code, config, cluster, arguments);
}

#pragma GCC visibility push(default)
extern "C" {

int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_OUT_OF_MEMORY", 0; }
int cuGetErrorString(int, const char** text) { return *text = "out of memory", 0; }
int cuCtxGetCurrent(void** context) { return *context = nullptr, Status(__func__); }
int cuCtxGetDevice(int* device) { return *device = 0, Status(__func__); }
int cuFuncGetAttribute(int* value, int, void*) { return *value = 0, Status(__func__); }

int cuDriverGetVersion(int* version) {
  *version = std::stoi(Setting("FAKE_DRIVER", "13000"));
  return Status(__func__);
}

int cuCtxGetId(void*, unsigned long long* id) {
  *id = Capability() + 1000 * std::stoi(Setting("FAKE_CONTEXT", "1"));
  return Status(__func__);
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  int major = Capability() / 10, shared_bytes = (major == 9 || major == 10 ? 227 : 99) * 1024;
  *value = attribute == 75 ? major : attribute == 76 ? Capability() % 10 : shared_bytes;
  return Status(__func__);
}

int cuModuleLoadData(void** module, const void* image) {
  if (std::memcmp(image, "\177ELF", 4)) Fail("the image is no cubin");
  if (Logs()) std::puts("load");
  return *module = nullptr, Status(__func__);
}

int cuModuleGetFunction(Function** function, void*, const char* symbol) {
  std::string name = symbol + std::strlen("jax_topk_");
  // The name is followed by "_0", or in the stored fixtures by "_kernel_" and more.
  size_t end = std::min(name.find("_kernel_"), name.rfind('_'));
  *function = new Function{name.substr(0, end), nullptr, {}};
  if (!Logs()) {
    std::string arch = "/sm_" + std::to_string(Capability() / 10) + "0/";
    (*function)->code.reset(new Code(Setting("FAKE_PTX") + arch + (*function)->name + ".ptx"));
    for (Instruction& it : (*function)->code->instructions) it.formula = FormulaOf(it);
    ShareSlots(*(*function)->code);
  }
  return Status(__func__);
}

int cuFuncSetAttribute(Function* function, int attribute, int value) {
  return function->attributes[attribute] = value, Status(__func__);
}

int cuOccupancyMaxPotentialClusterSize(int* most, Function*, const jax_topk::LaunchConfig*) {
  return *most = MostCluster(), Status(__func__);
}

int cuLaunchKernelEx(const jax_topk::LaunchConfig* config, Function* function, void** values,
                     void**) {
  Logs() ? Log(*function, *config, values) : CheckAndRun(*function, *config, values);
  return Status(__func__);
}
}
#pragma GCC visibility pop

}  // namespace emulator
