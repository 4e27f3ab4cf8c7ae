// Calls the kernel that sampled.py has linked in beside this file.
#include <tvm/ffi/function.h>

#include "tensor.h"

extern "C" int __tvm_ffi_sampled(void*, const TVMFFIAny*, int32_t, TVMFFIAny*);

extern "C" int Select(float* x, int* indices, int* lengths, int* zeros, int rows, int n, int k) {
  Dense words(x, kInt, rows, n), scores(x, FloatOf(4), rows, n);
  Dense sizes(lengths, kInt, rows), offsets(zeros, kInt, rows);
  Dense winners(indices, kInt, rows, k), unwritten(indices, FloatOf(4), rows, k);
  auto kernel = tvm::ffi::Function::FromExternC(nullptr, __tvm_ffi_sampled, nullptr);
  return Finish([&] {
    kernel(words.view(), scores.view(), offsets.view(), sizes.view(), offsets.view(),
           winners.view(), unwritten.view(), /*write_vals=*/0);
  });
}
