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

class GlobalMemory {
 public:
  GlobalMemory(const std::vector<jax_topk::Span>& spans, size_t operands)
      : spans_(spans), operands_(operands), uses_(spans.size()) {}

  char* At(Word address, size_t size, GlobalUse use = kCoherent) {
    if (address & (size - 1)) Fail("misaligned global access");
    for (size_t i = 0; i < spans_.size(); ++i) {
      const jax_topk::Span& span = spans_[i];
      if (address < span.address() || address + size > span.address() + span.bytes) continue;
      size_t at = address - span.address();
      if (i < operands_ && use == kWritten) Fail("a write to an operand");
      if (i >= operands_) {
        uses_[i].resize(span.bytes);
        char* uses = &uses_[i][at];
        for (size_t byte = 0; byte < size; ++byte) {
          if ((uses[byte] |= use) == (kReadOnly | kWritten)) Fail("a write under a read-only load");
        }
      }
      return span.start + at;
    }
    Fail("global access out of bounds");
  }

 private:
  std::vector<jax_topk::Span> spans_;
  size_t operands_;
  std::vector<std::vector<char>> uses_;  // Of each byte of each result.
};

class SharedMemory {
 public:
  explicit SharedMemory(size_t bytes) : data_(bytes), uses_(bytes / kGrain + 1) {
    for (size_t i = 0; i < bytes; ++i) data_[i] = i * 2654435761u >> 13;  // It starts as garbage.
  }

  void PassBarrier() { ++epoch_; }

  // `warp` is negative for another block's access, which is not checked for races.
  char* At(uint32_t address, size_t size, Access access, int warp) {
    uint32_t at = (address & 0xFFFFFF) - kSharedStart;
    if (at & (size - 1)) Fail("misaligned shared access");
    if (at + size > data_.size()) Fail("shared access out of bounds, at byte ", int32_t(at));
    for (size_t i = at / kGrain; warp >= 0 && i * kGrain < at + size; ++i) {
      Use& use = uses_[i];
      if (use.epoch != epoch_) use = {epoch_, {}};
      uint32_t rivals = use.warps[kWrite] | (access == kRead ? 0 : use.warps[kRead]) |
                        (access == kAtomic ? 0 : use.warps[kAtomic]);
      if (rivals & ~(1u << warp)) Fail("two warps race for shared byte ", i * kGrain);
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
