// Runs a launch: one cluster after another, and within one, each warp up to its next barrier.
#pragma once

#include <cfenv>

#include "driver.h"
#include "warp.h"

namespace emulator {

// The warps take turns in both directions, because no order may matter.
inline void RunCluster(std::vector<Warp>& warps, std::vector<SharedMemory>& blocks) {
  auto all = [&](int rank, State state) {
    return std::all_of(warps.begin(), warps.end(), [&](const Warp& warp) {
      return (rank >= 0 && warp.rank != rank) || warp.state == state;
    });
  };
  for (size_t turn = reversed; !all(-1, State::kDone); ++turn) {
    for (size_t i = 0; i < warps.size(); ++i) warps[turn % 2 ? i : warps.size() - 1 - i].Run();
    bool whole_cluster = all(-1, State::kAtClusterBarrier), moved = all(-1, State::kDone);
    for (int rank = 0; rank < int(blocks.size()); ++rank) {
      if (!whole_cluster && !all(rank, State::kAtBlockBarrier)) continue;
      for (Warp& warp : warps) warp.state = warp.rank == rank ? State::kRunning : warp.state;
      blocks[rank].PassBarrier();
      moved = true;
    }
    if (!moved) Fail("some warps wait at a barrier that the others never reach");
  }
}

inline void RunGrid(const Code& code, const jax_topk::LaunchConfig& config, int cluster,
                    const std::vector<Word>& arguments) {
  std::fenv_t callers;
  std::fegetenv(&callers);
  std::fesetenv(FE_DFL_ENV);  // XLA's threads flush denormals, which a GPU keeps.
  GlobalMemory global(global_spans, first_result);
  auto set = [&](Register* registers, const std::string& name, auto value) {
    auto found = code.slots.find(name);
    if (found != code.slots.end())
      FOR_LANES (~0u) registers[found->second][lane] = value(lane);
  };
  Register garbage;
  garbage.fill(0xBAD0BAD);
  std::vector<Register> initial(code.slot_count, garbage);
  for (auto& it : code.constants) set(initial.data(), it.first, [&](int) { return it.second; });
  for (size_t at = 0; at < arguments.size(); ++at) {
    set(initial.data(), "_param_" + std::to_string(at), [&](int) { return arguments[at]; });
  }
  set(initial.data(), "%lanemask_eq", [&](int lane) { return 1u << lane; });
  size_t block_warps = code.threads / kLanes;
  std::vector<std::vector<Register>> registers(cluster * block_warps, initial);
  const std::vector<SharedMemory> fresh(cluster, SharedMemory(config.shared_bytes));
  std::vector<SharedMemory> blocks;
  for (unsigned first = 0; first < config.grid[0]; first += cluster) {
    blocks = fresh;
    std::vector<Warp> warps;
    for (size_t i = 0; i < registers.size(); ++i) {
      int rank = i / block_warps, index = i % block_warps;
      Register* mine = registers[i].data();
      set(mine, "%tid.x", [&](int lane) { return index * kLanes + lane; });
      set(mine, "%cluster_ctarank", [&](int) { return rank; });
      set(mine, "%ctaid.x", [&](int) { return first + rank; });
      set(mine, "__dynamic_shmem__0", [&](int) { return rank << 24 | kSharedStart; });
      warps.push_back({code, global, blocks, rank, index, mine});
    }
    RunCluster(warps, blocks);
  }
  std::fesetenv(&callers);
}

}  // namespace emulator
