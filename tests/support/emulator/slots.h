// Lets short-lived registers share slots, so that a warp's state fits in the processor's cache.
#pragma once

#include "ptx.h"

namespace emulator {

// For each slot, the instruction after which it is free, or -1 if it never is. A register is
// short-lived if its first use overwrites it, and no branch can land between that and its last.
inline std::vector<int> LastUses(const Code& code) {
  constexpr int kUnseen = -2, kLasting = -1;
  std::vector<int> last(code.slots.size(), kUnseen);
  int label = 0, at = 0;
  for (const Instruction& it : code.instructions) {
    if (code.labels.count(at)) label = at;
    auto use = [&](int slot, bool overwrites) {
      last[slot] = last[slot] >= label || (last[slot] == kUnseen && overwrites) ? at : kLasting;
    };
    bool is_guarded = it.guard.slot >= 0;
    if (is_guarded) use(it.guard.slot, false);
    for (size_t i = it.operands.size(); i--;) {
      use(it.operands[i].slot, i == 0 && it.formula && !is_guarded);
    }
    ++at;
  }
  return last;
}

inline void ShareSlots(Code& code) {
  std::vector<int> last = LastUses(code), moved(last.size(), -1), spare;
  for (size_t slot = 0; slot < last.size(); ++slot) {
    if (last[slot] < 0) moved[slot] = code.slot_count++;
  }
  int at = 0;
  for (Instruction& it : code.instructions) {
    std::set<int> freed;
    auto move = [&](int& slot) {
      if (moved[slot] < 0) {
        if (spare.empty()) spare.push_back(code.slot_count++);
        moved[slot] = spare.back();
        spare.pop_back();
      }
      if (last[slot] == at) freed.insert(moved[slot]);
      slot = moved[slot];
    };
    if (it.guard.slot >= 0) move(it.guard.slot);
    for (Operand& operand : it.operands) move(operand.slot);
    spare.insert(spare.end(), freed.begin(), freed.end());
    ++at;
  }
  for (auto& [name, slot] : code.slots) slot = moved[slot];
}

}  // namespace emulator
