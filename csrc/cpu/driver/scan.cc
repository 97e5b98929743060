#include "cpu/driver/scan.h"

#include <new>

#include "cpu/driver/addresses.h"
#include "cpu/driver/poison.h"

namespace jaxscan::cpu {
namespace {

using Turn = std::atomic<i64>;

// A worker does one thread's part of a scan. It allocates only when it is made, so running it
// cannot fail.
class alignas(kCacheLine) Worker {
 public:
  Worker(const ScanPlan& plan, const TileAddresses& addresses, size_t slots)
      : plan_(plan), addresses_(addresses), state_bytes_(plan.group_state_bytes()), group_(slots) {
    const i64 states_per_line =
        plan.strategy == Strategy::kChained
            ? (2 + plan.tile_steps) * plan.task_tiles
            : 2 + kTree.levels(plan.tiles) +
                  (plan.strategy == Strategy::kTwoPass ? plan.tile_steps : 0);
    memory_ = allocate_scratch((2 + states_per_line) * state_bytes_ + kCacheLine);
  }

  void run_serial(i64 task) {
    char *total = states(1), *prefix = states(2);
    const i64 end = std::min((task + 1) * plan_.task_groups, plan_.line_groups);
    for (i64 group = task * plan_.task_groups; group < end; ++group) {
      addresses_.locate(group, group_);
      const PrefixTree tree = prefix_tree(states(3));
      for (i64 tile = 0; tile < plan_.tiles; ++tile) {
        addresses_.claim_pages(group_, tile);
        tree.next_prefix(tile, 0, upper(), prefix);
        scan_tile(tile, total, prefix);
        if (tile + 1 < plan_.tiles) tree.add(tile, total);
      }
    }
  }

  // Tasks are numbered in scan order and drawn in that order, so the one waited for is running.
  void run_chained(i64 task, char* chains) {
    const auto [group, chunk, first, end] = take_tiles(task);
    const auto total = [&, first = first](i64 tile) {
      return states(1 + (tile - first) * (2 + plan_.tile_steps));
    };
    const auto prefix = [&](i64 tile) { return total(tile) + state_bytes_; };
    const auto kept = [&](i64 tile) { return prefix(tile) + state_bytes_; };

    for (i64 tile = first; tile < end; ++tile) {
      addresses_.visit_tile(group_, tile,
                            {.scans = true, .kept = kept(tile), .totals = total(tile)});
    }

    char* chain = chains + group * plan_.chain_bytes();
    Turn& turn = *reinterpret_cast<Turn*>(chain);
    const PrefixTree tree = prefix_tree(chain + kCacheLine);
    wait_until([&, chunk = chunk] { return turn.load(std::memory_order_acquire) == chunk; });
    for (i64 tile = first; tile < end; ++tile) {
      tree.next_prefix(tile, first, upper(), prefix(tile));
      if (tile + 1 < plan_.tiles) tree.add(tile, total(tile));
    }
    turn.store(chunk + 1, std::memory_order_release);

    addresses_.claim_pages(group_, end - 1);
    for (i64 tile = first; tile < end; ++tile) {
      addresses_.visit_tile(group_, tile,
                            {.stores = true,
                             .kept = kept(tile),
                             .prefix = tile ? prefix(tile) : nullptr,
                             .previous = states(0)});
    }
  }

  // The first pass leaves each tile's total in `table`.
  void find_totals(i64 task, char* table) {
    const auto [group, chunk, first, end] = take_tiles(task);
    for (i64 tile = first; tile < std::min(end, plan_.tiles - 1); ++tile) {
      addresses_.visit_tile(
          group_, tile, {.scans = true, .kept = states(1), .totals = entry(table, group, tile)});
    }
  }

  // Replaces the totals of a line group's tiles with their prefixes.
  void find_prefixes(i64 group, char* table) {
    addresses_.locate(group, group_);
    const PrefixTree tree = prefix_tree(states(2));
    for (i64 tile = 0; tile < plan_.tiles; ++tile) {
      tree.next_prefix(tile, 0, upper(), states(1));
      if (tile + 1 < plan_.tiles) tree.add(tile, entry(table, group, tile));
      if (tile > 0) std::memcpy(entry(table, group, tile), states(1), state_bytes_);
    }
  }

  void run_from_prefixes(i64 task, char* table) {
    const auto [group, chunk, first, end] = take_tiles(task);
    addresses_.claim_pages(group_, end - 1);
    for (i64 tile = first; tile < end; ++tile) {
      scan_tile(tile, states(1), entry(table, group, tile));
    }
  }

  void rescan_flagged_lines(i64 group, const SequentialScan* sequential) {
    addresses_.locate(group, group_);
    addresses_.rescan_flagged_lines(group_, *sequential);
  }

 private:
  struct Tiles {
    i64 group, chunk, first, end;
  };

  // Returns a task's tiles, and moves this worker to their line group.
  Tiles take_tiles(i64 task) {
    const i64 group = task % plan_.line_groups, chunk = task / plan_.line_groups,
              first = chunk * plan_.task_tiles;
    addresses_.locate(group, group_);
    return {group, chunk, first, std::min(first + plan_.task_tiles, plan_.tiles)};
  }

  void scan_tile(i64 tile, char* total, const char* prefix) {
    addresses_.visit_tile(group_, tile,
                          {.scans = true,
                           .stores = true,
                           .totals = total,
                           .prefix = tile ? prefix : nullptr,
                           .previous = states(0)});
  }

  char* entry(char* table, i64 group, i64 tile) const {
    return table + (group * plan_.tiles + tile) * state_bytes_;
  }

  char* upper() const { return align(memory_.get()); }  // PrefixTree::next_prefix uses this.
  char* states(i64 index) const { return upper() + (1 + index) * state_bytes_; }

  PrefixTree prefix_tree(char* folds) const {
    return {plan_.variant, addresses_.options(), int(plan_.inside * group_.width), folds,
            state_bytes_};
  }

  const ScanPlan& plan_;
  const TileAddresses& addresses_;
  const i64 state_bytes_;
  LineGroup group_;
  std::unique_ptr<char[]> memory_;
};

}  // namespace

void scan(const Kernel& kernel, const View& view, const Options& options, const Schedule& schedule,
          const Pool& pool) {
  const ScanPlan plan(kernel, view, schedule, pool.threads);
  TileAddresses addresses(view, kernel.signature, options, plan);
  const auto scratch = allocate_scratch(plan.scratch_bytes());

  std::vector<Worker> workers;
  workers.reserve(plan.workers);
  for (int i = 0; i < plan.workers; ++i) workers.emplace_back(plan, addresses, view.arrays.size());
  const auto share_out = [&](i64 tasks, auto method, auto... arguments) {
    std::atomic<i64> next = 0;
    run_workers(pool, int(std::min<i64>(plan.workers, tasks)), [&](int index) {
      for (i64 task; (task = next++) < tasks;) (workers[index].*method)(task, arguments...);
    });
  };

  char* shared = align(scratch.get());
  if (plan.strategy == Strategy::kSerial) {
    share_out(plan.tasks, &Worker::run_serial);
  } else if (plan.strategy == Strategy::kChained) {
    for (i64 group = 0; group < plan.line_groups; ++group)
      new (shared + group * plan.chain_bytes()) Turn(0);
    share_out(plan.tasks, &Worker::run_chained, shared);
  } else {
    share_out(plan.tasks, &Worker::find_totals, shared);
    share_out(plan.line_groups, &Worker::find_prefixes, shared);
    share_out(plan.tasks, &Worker::run_from_prefixes, shared);
  }
  if (addresses.has_flagged_lanes()) {
    const SequentialScan sequential(view, plan, addresses.params());
    share_out(plan.line_groups, &Worker::rescan_flagged_lines, &sequential);
  }
}

}  // namespace jaxscan::cpu
