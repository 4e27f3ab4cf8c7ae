// A libcuda.so.1 that runs nothing. It prints module loads and launches, reports the capability
// in $FAKE_CAPABILITY, takes its context from $FAKE_CONTEXT, and fails the call in $FAKE_FAILURE.
#include <cstdio>
#include <cstdlib>
#include <cstring>

static int Setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : otherwise;
}

static int Status(const char* call) {
  const char* failure = std::getenv("FAKE_FAILURE");
  return failure && !std::strcmp(failure, call) ? 2 : 0;
}

#pragma GCC visibility push(default)
extern "C" {

int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_OUT_OF_MEMORY", 0; }
int cuGetErrorString(int, const char** text) { return *text = "out of memory", 0; }
int cuCtxGetCurrent(void** context) { return *context = nullptr, Status(__func__); }
int cuCtxGetDevice(int* device) { return *device = 0, Status(__func__); }
int cuModuleGetFunction(void** function, void*, const char*) {
  return *function = nullptr, Status(__func__);
}
int cuFuncGetAttribute(int* value, int, void*) { return *value = 0, Status(__func__); }
int cuFuncSetAttribute(void*, int, int) { return Status(__func__); }

int cuCtxGetId(void*, unsigned long long* id) {
  *id = Setting("FAKE_CONTEXT", 1);
  return Status(__func__);
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  int capability = Setting("FAKE_CAPABILITY", 90);
  *value = attribute == 75 ? capability / 10 : attribute == 76 ? capability % 10 : 99 * 1024;
  return Status(__func__);
}

int cuModuleLoadData(void** module, const void* image) {
  *module = nullptr;
  std::printf("load %.3s\n", static_cast<const char*>(image) + 1);
  std::fflush(stdout);
  return Status(__func__);
}

int cuLaunchKernel(void*, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned, void*, void**, void**) {
  std::printf("launch %u x %u\n", blocks, threads);
  std::fflush(stdout);
  return Status(__func__);
}
}
#pragma GCC visibility pop
