// Global and shared memory, with checks of bounds, alignment and races between warps.
#pragma once

#include "buffers.h"
#include "ptx.h"

namespace emulator {

enum Access { kRead, kWrite, kAtomic };
constexpr uint32_t kSharedStart = 1024;

// The buffers of the call that this thread is running. Its results follow its operands.
inline thread_local std::vector<jax_topk::Span> global_spans;
inline thread_local size_t first_result;

// The read-only cache is not told of writes, so within a launch no byte may have both uses.
enum GlobalUse : char { kCoherent = 0, kReadOnly = 1, kWritten = 2 };
inline thread_local std::map<size_t, std::vector<char>> result_uses;

inline char* GlobalAt(Word address, size_t size, GlobalUse use = kCoherent) {
  if (address % size) Fail("misaligned global access");
  for (size_t i = 0; i < global_spans.size(); ++i) {
    const jax_topk::Span& span = global_spans[i];
    if (address < span.address() || address + size > span.address() + span.bytes) continue;
    size_t at = address - span.address();
    if (i < first_result && use == kWritten) Fail("a write to an operand");
    if (i >= first_result) {
      std::vector<char>& uses = result_uses[i];
      uses.resize(span.bytes);
      for (size_t byte = at; byte < at + size; ++byte) {
        if ((uses[byte] |= use) == (kReadOnly | kWritten)) Fail("a write under a read-only load");
      }
    }
    return span.start + at;
  }
  Fail("global access out of bounds");
}

class SharedMemory {
 public:
  explicit SharedMemory(size_t bytes) : data_(bytes), uses_(bytes / kGrain + 1) {
    for (size_t i = 0; i < bytes; ++i) data_[i] = i * 2654435761u >> 13;  // It starts as garbage.
  }

  void PassBarrier() { ++epoch_; }

  // `warp` is negative for another block's access, which is not checked for races.
  char* At(uint32_t address, size_t size, Access access, int warp) {
    uint32_t at = (address & 0xFFFFFF) - kSharedStart;
    if (at % size) Fail("misaligned shared access");
    if (at + size > data_.size()) Fail("shared access out of bounds, at byte ", int32_t(at));
    for (size_t i = at / kGrain; warp >= 0 && i * kGrain < at + size; ++i) {
      Use& use = uses_[i];
      if (use.epoch != epoch_) use = {epoch_, {}};
      for (Access other : {kRead, kWrite, kAtomic}) {
        if ((other != access || access == kWrite) && use.warps[other] & ~(1u << warp)) {
          Fail("two warps race for shared byte ", i * kGrain);
        }
      }
      use.warps[access] |= 1u << warp;
    }
    return &data_[at];
  }

 private:
  static constexpr size_t kGrain = 2;  // Races are tracked by the narrowest element.
  struct Use {
    uint32_t epoch, warps[3];  // Since the last barrier, a bit per warp for each kind of access.
  };
  std::vector<char> data_;
  std::vector<Use> uses_;
  uint32_t epoch_ = 0;
};

}  // namespace emulator
