// Calls a GVR kernel that gvr.py has linked in beside this file.
#include <tvm/ffi/function.h>

#include <vector>

#include "tensor.h"

// Each character of `pattern` is one argument: a tensor's initial, or '#' for the next constant.
extern "C" int Select(TVMFFISafeCallType kernel, const char* pattern, const int* constants,
                      float* x, int* indices, int* lengths, int* workspace, int workspace_words,
                      int rows, int n, int k) {
  Dense scores(x, FloatOf(4), rows, n), winners(indices, kInt, rows, k);
  Dense sizes(lengths, kInt, rows), work(workspace, kInt, workspace_words);
  tvm::ffi::TensorView views[] = {scores.view(), winners.view(), sizes.view(), work.view()};
  std::vector<tvm::ffi::AnyView> arguments;
  for (char kind : std::string_view(pattern)) {
    size_t tensor = std::string_view("xilw").find(kind);
    arguments.push_back(kind == '#' ? tvm::ffi::AnyView(*constants++) : views[tensor]);
  }
  tvm::ffi::Any result;
  auto function = tvm::ffi::Function::FromExternC(nullptr, kernel, nullptr);
  return Finish([&] { function.CallPacked(arguments.data(), arguments.size(), &result); });
}
