// One warp: control flow, memory instructions and the collectives among its lanes.
#pragma once

#include "arithmetic.h"
#include "memory.h"

namespace emulator {

constexpr int kLanes = 32, kExited = INT32_MAX;
using Register = std::array<Word, kLanes>;
enum class State { kRunning, kAtBlockBarrier, kAtClusterBarrier, kDone };

#define FOR_LANES(mask)                     \
  for (int lane = 0; lane < kLanes; ++lane) \
    if ((mask) >> lane & 1)

struct Warp {
  const Code& code;
  std::vector<SharedMemory>& blocks;  // The cluster's.
  int rank, index;                    // Of the block in the cluster, and of the warp in the block.
  Register* registers;
  std::array<int, kLanes> places{};  // Each lane's next instruction.
  State state = State::kRunning;

  // Runs to a barrier or the end. The lanes furthest behind go first, so that branches meet again.
  void Run() {
    for (int after = -1; state == State::kRunning;) {
      int at = kExited;
      uint32_t active = 0;
      for (int place : places) at = place > after ? std::min(at, place) : at;
      FOR_LANES (~0u) active |= uint32_t(places[lane] == at) << lane;
      if (at == kExited) {
        if (~active) Fail("some lanes wait in a collective that the others never reach");
        state = State::kDone;
        return;
      }
      const Instruction& it = code.instructions[at];
      try {
        after = Step(it, active) ? -1 : at;
      } catch (const std::runtime_error& error) {
        Fail(error.what(), " in warp ", index, ":", it.text);
      }
    }
  }

 private:
  Word Read(const Operand& operand, int lane) const {
    return (registers[operand.slot][lane] ^ operand.negated) + operand.offset;
  }

  // False if the instruction must wait for more lanes.
  bool Step(const Instruction& it, uint32_t active) {
    const std::vector<Operand>& operands = it.operands;
    uint32_t mask = active;
    if (it.guard.slot >= 0)
      FOR_LANES (active) mask ^= uint32_t(!Read(it.guard, lane)) << lane;
    const std::string& name = it.parts[0];
    if (it.formula) {
      auto in = [&](size_t i) {
        return registers[operands[i < operands.size() ? i : 0].slot].data();
      };
      Word *out = in(0), *a = in(1), *b = in(2), *c = in(3), *d = in(4);
      FOR_LANES (mask)
        out[lane] = it.formula(a[lane], b[lane], c[lane] ^ operands.back().negated, d[lane]);
    } else if (name == "bra" || name == "ret") {
      FOR_LANES (mask) places[lane] = name == "ret" ? kExited : Read(operands[0], lane);
      active &= ~mask;
    } else if (name == "shfl" || name == "vote" || name == "redux" || name.rfind("bar", 0) == 0) {
      if (~active) return false;
      name[0] == 'b' ? Barrier(it) : AcrossLanes(it);
    } else if (name == "mov") {
      int half = Type(it.parts.back()).bits / 2;
      FOR_LANES (mask) {
        Word whole = Read(operands[2], lane);
        for (int i : {0, 1})
          registers[operands[i].slot][lane] = (whole >> i * half) % (Word(1) << half);
      }
    } else if (!operands.empty()) {
      Memory(it, mask);
    }
    FOR_LANES (active) ++places[lane];
    return true;
  }

  void Barrier(const Instruction& it) {
    if (it.Has("warp") || it.Has("arrive")) return;
    state = it.Has("cluster") ? State::kAtClusterBarrier : State::kAtBlockBarrier;
  }

  void AcrossLanes(const Instruction& it) {
    bool reports_range = it.operands.size() == 6;
    const std::string& mode = it.parts[2];
    Register values, &results = registers[it.operands[0].slot];
    FOR_LANES (~0u) values[lane] = Read(it.operands[1 + reports_range], lane);
    if (it.parts[0] == "shfl") {
      FOR_LANES (~0u) {
        int step = Read(it.operands[2 + reports_range], lane) % kLanes;
        int from = mode[0] == 'b'   ? lane ^ step
                   : mode[0] == 'i' ? step
                                    : lane + (mode[0] == 'u' ? -step : step);
        bool in_range = 0 <= from && from < kLanes;
        results[lane] = values[in_range ? from : lane];
        if (reports_range) registers[it.operands[1].slot][lane] = in_range;
      }
    } else if (it.parts[0] == "vote") {
      uint32_t votes = 0;
      FOR_LANES (~0u) votes |= values[lane] << lane;
      results.fill(mode == "ballot" ? votes : mode == "any" ? votes != 0 : votes == ~0u);
    } else {
      Word total = values[0];
      FOR_LANES (~1u) total = Combine(it, mode, total, values[lane]);
      results.fill(total);
    }
  }

  static Word Combine(const Instruction& it, const std::string& how, Word a, Word b) {
    Type type(it.parts.back());
    if (how == "min" || how == "max")
      return type.Cut((type(a) < type(b)) == (how == "min") ? a : b);
    if (how != "add" && how != "or") Fail("unknown reduction");
    return type.Cut(how == "add" ? a + b : a | b);
  }

  char* At(bool global, Word address, size_t size, Access access) {
    if (global) return GlobalAt(address, size);
    size_t owner = uint32_t(address) >> 24;
    if (owner >= blocks.size()) Fail("shared access out of bounds");
    return blocks[owner].At(address, size, access, int(owner) == rank ? index : -1);
  }

  void Memory(const Instruction& it, uint32_t mask) {
    const std::string& name = it.parts[0];
    const std::vector<Operand>& operands = it.operands;
    bool global = it.Has("global"), is_atom = name == "atom", is_load = name == "ld",
         is_store = name == "st";
    size_t count = operands.size() - 1,
           size = name == "cp" || name == "prefetch" ? 1 : Type(it.parts.back()).bits / 8;
    for (int lane = kLanes - 1; lane >= 0; --lane) {  // The order of arrival must not matter.
      auto in = [&](size_t i) { return Read(operands[i], lane); };
      if (!(mask >> lane & 1)) continue;
      if (is_load) {
        char* place = At(global, in(count), size * count, kRead);
        for (size_t i = 0; i < count; ++i) {
          std::memcpy(&(registers[operands[i].slot][lane] = 0), place + i * size, size);
        }
      } else if (is_store) {
        char* place = At(global, in(0), size * count, kWrite);
        for (size_t i = 0; i < count; ++i) {
          std::memcpy(place + i * size, &registers[operands[i + 1].slot][lane], size);
        }
      } else if (name == "red" || is_atom) {
        char* place = At(global, in(is_atom), size, kAtomic);
        Word old = 0;
        std::memcpy(&old, place, size);
        Word updated = Combine(it, it.parts.end()[-2], old, in(count));
        std::memcpy(place, &updated, size);
        if (is_atom) registers[operands[0].slot][lane] = old;
      } else if (name == "cp") {
        std::memcpy(At(false, in(0), in(2), kWrite), GlobalAt(in(1), in(2)), in(2));
      } else if (name == "prefetch") {
        GlobalAt(in(0), 1);
      } else {
        Fail("unknown instruction");
      }
    }
  }
};

}  // namespace emulator
