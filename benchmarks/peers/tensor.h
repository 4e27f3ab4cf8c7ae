// Describes device memory as the TVM tensors that SGLang and GVR take.
#pragma once

#include <tvm/ffi/container/tensor.h>

#include "entry.h"

constexpr DLDataType kInt{kDLInt, 32, 1};

inline DLDataType FloatOf(int bytes) {
  return bytes == 4 ? DLDataType{kDLFloat, 32, 1} : DLDataType{kDLBfloat, 16, 1};
}

// A vector, or given `columns`, a matrix. It must outlive the view that it gives.
class Dense {
 public:
  Dense(void* data, DLDataType type, int64_t rows, int64_t columns = 0)
      : shape_{rows, columns}, strides_{columns ? columns : 1, 1} {
    tensor_ = {data, {kDLCUDA, 0}, columns ? 2 : 1, type, shape_, strides_, 0};
  }
  Dense(const Dense&) = delete;

  tvm::ffi::TensorView view() { return tvm::ffi::TensorView(&tensor_); }

 private:
  int64_t shape_[2], strides_[2];
  DLTensor tensor_;
};
