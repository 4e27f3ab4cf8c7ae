// One warp: control flow, memory instructions and the collectives among its lanes.
#pragma once

#include <optional>

#include "arithmetic.h"
#include "memory.h"

namespace emulator {

constexpr int kExited = INT32_MAX;
enum class State { kRunning, kAtBlockBarrier, kAtClusterBarrier, kDone };

// Turns round the order in which lanes and warps arrive, which must not matter.
inline thread_local bool reversed;

#define FOR_LANES(mask)                     \
  for (int lane = 0; lane < kLanes; ++lane) \
    if ((mask) >> lane & 1)

// The operation of a reduction or an atomic.
struct Combiner {
  Type type;
  bool is_min, is_max, is_add;

  Combiner(std::string_view how, const std::string& type_name)
      : type(type_name), is_min(how == "min"), is_max(how == "max"), is_add(how == "add") {
    if (!is_min && !is_max && !is_add && how != "or") Fail("unknown reduction");
  }

  Word operator()(Word a, Word b) const {
    if (is_min || is_max) return is_min ? type.Min(a, b) : type.Max(a, b);
    return type.Cut(is_add ? a + b : a | b);
  }
};

struct Warp {
  const Code& code;
  GlobalMemory& global;
  std::vector<SharedMemory>& blocks;  // The cluster's.
  int rank, index;                    // Of the block in the cluster, and of the warp in the block.
  Register* registers;
  std::array<int, kLanes> places{};  // Each lane's next instruction.
  State state = State::kRunning;

  // Runs to a barrier or the end. The lanes furthest behind go first, so that branches meet again.
  void Run() {
    for (int after = -1; state == State::kRunning;) {
      int at = FirstPlaceAfter(after);
      uint32_t active = 0;
      FOR_LANES (~0u) active |= uint32_t(places[lane] == at) << lane;
      if (at == kExited) {
        if (~active) Fail("some lanes wait in a collective that the others never reach");
        state = State::kDone;
        return;
      }
      int stop = FirstPlaceAfter(at);  // Where other lanes wait.
      try {
        int first = at;
        while (at < stop && RunsInLine(code.instructions[at], active)) ++at;
        FOR_LANES (active) places[lane] = at;
        after = at > first || Step(code.instructions[at], active) ? -1 : at;
      } catch (const std::runtime_error& error) {
        Fail(error.what(), " in warp ", index, ":", code.instructions[at].text);
      }
    }
  }

 private:
  int FirstPlaceAfter(int after) const {
    uint32_t gap = kExited - 1u - after;  // To an earlier place, it wraps round and is larger.
    for (int place : places) gap = std::min(gap, place - 1u - after);
    return after + 1u + gap;
  }

  Word Read(const Operand& operand, size_t lane) const {
    return (registers[operand.slot][lane] ^ operand.negated) + operand.offset;
  }

  uint32_t Guarded(const Instruction& it, uint32_t mask) const {
    if (it.guard.slot < 0) return mask;
    Word holds = 0;
    for (Word lane = 0; lane < kLanes; ++lane) holds |= Word(Read(it.guard, lane) != 0) << lane;
    return mask & holds;
  }

  void Compute(const Instruction& it, uint32_t active) {
    auto at = [&](size_t i) {
      return registers[it.operands[i < it.operands.size() ? i : 0].slot].data();
    };
    uint32_t mask = Guarded(it, active);
    Word result[kLanes], *out = at(0);
    if (mask) it.formula(~mask ? result : out, at(1), at(2), at(3), at(4));
    if (~mask)
      FOR_LANES (mask) out[lane] = result[lane];
  }

  // Runs an instruction after which the same lanes go on to the next one, or else returns false.
  bool RunsInLine(const Instruction& it, uint32_t active) {
    if (it.formula) {
      Compute(it, active);
    } else if (it.kind == Kind::kMemory) {
      if (!it.operands.empty()) Memory(it, Guarded(it, active));
    } else if (it.kind == Kind::kUnpack) {
      Unpack(it, Guarded(it, active));
    } else if (it.kind == Kind::kCollective && !~active) {
      AcrossLanes(it);
    } else if (it.kind == Kind::kTiles && !~active) {
      MultiplyTiles(it);
    } else {
      return false;
    }
    return true;
  }

  // A branch or a barrier. False if the instruction must wait for more lanes.
  bool Step(const Instruction& it, uint32_t active) {
    if (it.kind == Kind::kBranch || it.kind == Kind::kReturn) {
      uint32_t mask = Guarded(it, active);
      int target = it.kind == Kind::kReturn ? kExited : Read(it.operands[0], 0);
      FOR_LANES (mask) places[lane] = target;
      active &= ~mask;
    } else if (~active) {
      return false;
    } else {
      Barrier(it);
    }
    FOR_LANES (active) ++places[lane];
    return true;
  }

  void Unpack(const Instruction& it, uint32_t mask) {
    int half = Type(it.parts.back()).bits / 2;
    FOR_LANES (mask) {
      Word whole = Read(it.operands[2], lane);
      for (int i : {0, 1})
        registers[it.operands[i].slot][lane] = (whole >> i * half) % (Word(1) << half);
    }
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
      Combiner combine(mode, it.parts.back());
      FOR_LANES (~1u) total = combine(total, values[lane]);
      results.fill(total);
    }
  }

  // The fragments of m16n8k16, as the PTX manual lays them out. The operands are D, A, B and C.
  void MultiplyTiles(const Instruction& it) {
    if (!it.Has("m16n8k16")) Fail("unknown shape");
    bool brain = it.Has("bf16");
    auto element = [&](int operand, int lane, int half) -> double {
      Word bits = Read(it.operands[operand], lane) >> 16 * half & 0xFFFF;
      return brain ? Float(bits << 16) : FromHalf(bits);
    };
    double a[16][16], b[16][8], sums[16][8];
    auto sum = [&](int lane, int i) -> double& {
      return sums[lane / 4 + (i & 2) * 4][lane % 4 * 2 + i % 2];
    };
    FOR_LANES (~0u) {
      for (int i = 0; i < 8; ++i) {
        a[lane / 4 + (i & 2) * 4][lane % 4 * 2 + i % 2 + (i & 4) * 2] =
            element(4 + i / 2, lane, i % 2);
      }
      for (int i = 0; i < 4; ++i) {
        b[lane % 4 * 2 + i % 2 + (i & 2) * 4][lane / 4] = element(8 + i / 2, lane, i % 2);
        sum(lane, i) = Float(Read(it.operands[10 + i], lane));
      }
    }
    for (int row = 0; row < 16; ++row) {
      for (int i = 0; i < 16; ++i) {
#pragma GCC unroll 1  // Or else it is not vectorized.
        for (int column = 0; column < 8; ++column) sums[row][column] += a[row][i] * b[i][column];
      }
    }
    FOR_LANES (~0u) {
      for (int i = 0; i < 4; ++i) registers[it.operands[i].slot][lane] = Bits(sum(lane, i));
    }
  }

  char* At(const Instruction& it, Word address, size_t size, Access access) {
    GlobalUse use = access != kRead ? kWritten : it.is_read_only ? kReadOnly : kCoherent;
    if (it.is_global) return global.At(address, size, use);
    size_t owner = uint32_t(address) >> 24;
    if (owner >= blocks.size()) Fail("shared access out of bounds");
    return blocks[owner].At(address, size, access, int(owner) == rank ? index : -1);
  }

  void Memory(const Instruction& it, uint32_t mask) {
    if (!mask) return;
    int bits = it.Has("cp") || it.Has("prefetch") ? 64 : Type(it.parts.back()).bits;
    if (bits == 8) return Memory<1>(it, mask);
    if (bits == 16) return Memory<2>(it, mask);
    if (bits == 32) return Memory<4>(it, mask);
    return bits == 64 ? Memory<8>(it, mask) : Fail("unknown width");
  }

  template <size_t size>  // Of an element.
  void Memory(const Instruction& it, uint32_t mask) {
    std::string_view name = it.parts[0];
    const std::vector<Operand>& operands = it.operands;
    bool is_atom = name == "atom", is_load = name == "ld", is_store = name == "st";
    size_t count = operands.size() - 1;
    std::optional<Combiner> combine;
    if (is_atom || name == "red") combine.emplace(it.parts.end()[-2], it.parts.back());
    bool forwards = reversed;
    for (int turn = 0; turn < kLanes; ++turn) {
      int lane = forwards ? turn : kLanes - 1 - turn;
      auto in = [&](size_t i) { return Read(operands[i], lane); };
      if (!(mask >> lane & 1)) continue;
      if (is_load) {
        char* place = At(it, in(count), size * count, kRead);
        for (size_t i = 0; i < count; ++i) {
          std::memcpy(&(registers[operands[i].slot][lane] = 0), place + i * size, size);
        }
      } else if (is_store) {
        char* place = At(it, in(0), size * count, kWrite);
        for (size_t i = 0; i < count; ++i) {
          std::memcpy(place + i * size, &registers[operands[i + 1].slot][lane], size);
        }
      } else if (combine) {
        char* place = At(it, in(is_atom), size, kAtomic);
        Word old = 0;
        std::memcpy(&old, place, size);
        Word updated = (*combine)(old, in(count));
        std::memcpy(place, &updated, size);
        if (is_atom) registers[operands[0].slot][lane] = old;
      } else if (name == "cp") {
        std::memcpy(At(it, in(0), in(2), kWrite), global.At(in(1), in(2)), in(2));
      } else if (name == "prefetch") {
        global.At(in(0), 1);
      } else {
        Fail("unknown instruction");
      }
    }
  }
};

}  // namespace emulator
