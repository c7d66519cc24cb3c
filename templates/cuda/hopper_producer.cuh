#pragma once

// The Hopper kernel's shared memory, and the warpgroup that fills it.
//
// The producer takes Works from a counter and turns them into one stream of steps, a tile each.
// TMA copies a tile if it can. Otherwise the producer's threads do, into the same layout: for odd
// strides, quantized or tiny pages, folded heads, and tiles that reach past a request's keys.
//
// An item that must be done again (see non_finite.cuh) rejoins the stream when its slot comes round,
// or else after the last Work.

#include "hopper_ops.cuh"
#include "non_finite.cuh"

namespace flexattn::cuda::kernel {

inline constexpr int kGroupThreads = 128;
inline constexpr int kConsumers = Config::kSlabs;
inline constexpr int kThreads = (1 + kConsumers) * kGroupThreads;
inline constexpr int kProducerBarrier = 1;
inline constexpr int kStopBarrier = 2;

// More bits of a step's `checks`.
inline constexpr int kFirst = 32;    // Of its item.
inline constexpr int kLast = 64;     // Of its item.
inline constexpr int kStop = 128;    // No tile: there are no more items for now. It is also kFirst.
inline constexpr int kStaged = 256;  // Threads, not TMA, wrote Q, K or the last step's V.
inline constexpr int kFresh = 512;   // The sums start anew: it is kFirst, or begins an epoch.
inline constexpr int kNonFinite = 1024;  // Some of the tile's values are left out.
inline constexpr int kTileChecks = ~(kMarkStep - kFirst);

// Buffers that the producer fills and the consumers drain in turn. Uses count from 0.
template <int kStages>
struct Queue {
  Barrier full[kStages];
  Barrier empty[kStages];

  static __forceinline__ u32 stage(u32 use) { return use % kStages; }

  __forceinline__ void init() {
#pragma unroll
    for (int i = 0; i < kStages; ++i) {
      full[i].init(kGroupThreads);
      empty[i].init(kConsumers * kGroupThreads);
    }
  }
  __forceinline__ Barrier& acquire(u32 use) {
    empty[stage(use)].wait(use / kStages % 2 ^ 1);
    return full[stage(use)];
  }
  __forceinline__ void await(u32 use) { full[stage(use)].wait(use / kStages % 2); }
  __forceinline__ void release(u32 use) { empty[stage(use)].arrive(); }
};

// The queue of queries keeps the producer within four items of the oldest that is still in use.
inline constexpr int kItemSlots = 8;

struct Shared {
  char queries[Config::kQueryStages][kConsumers][tile_bytes(kSlabRows, kQkWidth)];
  char keys[Config::kStages][tile_bytes(kKeys, kQkWidth)];
  char values[Config::kStages][tile_bytes(kKeys, kVWidth)];
  float key_scales[Config::kStages][kQuantized ? kKeys : 2];
  Tile steps[Config::kStages];  // They travel with the keys.
  Item items[kItemSlots];
  Queue<Config::kQueryStages> query_queue;
  Queue<Config::kStages> key_queue;
  Queue<Config::kStages> value_queue;
  u32 spoiled;              // A bit for each slot whose item must be done again.
  bool again[kItemSlots];  // The slot's item is being done again.

  // The whole block calls this after a kStop step.
  __forceinline__ bool goes_on() const {
    sync_named(kStopBarrier, kThreads);
    // The second barrier keeps the bits until all have read them.
    return spoiled != 0 && any_named(kStopBarrier, kThreads, true);
  }
};

class Producer {
 public:
  __forceinline__ Producer(const Launch& launch, const TensorMaps& maps, Shared& shared)
      : launch_(launch), maps_(maps), shared_(shared) {}

  // A step has a tile's keys and the last tile's values, so the first step's values are no data.
  __forceinline__ void run() {
    int ticket = static_cast<int>(blockIdx.x - gridDim.x);
    int last_slot = -1;
    int last_key = 0;
    bool last_non_finite = false;
    u32 step = 0;
    for (u32 count = 0;; ++count) {
      const u32 slot = count % kItemSlots;
      if (threadIdx.x == 0) {
        fill_slot(slot, gridDim.x + ticket);
      }
      sync_named(kProducerBarrier, kGroupThreads);
      const Item& item = shared_.items[slot];
      const volatile bool& again = shared_.again[slot];
      const bool stop = item.band.rows == 0;
      int flags = stop ? kFirst | kStop : kFirst | load_queries(item, count);
      Walk walk(item.band);
      do {
        Tile tile = stop ? Tile{} : walk.take(launch_);
        if (walk.done()) {
          flags |= kLast;
          // Late enough to balance the blocks, and early enough to hide the latency.
          if (threadIdx.x == 0 && !stop && !again) {
            ticket = launch_.counter != nullptr ? atomicAdd(launch_.counter, 1) : 0;
          }
        }
        if (last_slot >= 0 && (last_non_finite || !by_tma(maps_.v, shared_.items[last_slot], last_key))) {
          flags |= kStaged;
        }
        if ((flags & kFirst) != 0 || crosses_epoch(last_key, tile.key)) {
          flags |= kFresh;
        }
        if (again && may_hide_keys(tile) &&
            any_named(kProducerBarrier, kGroupThreads,
                      finds_non_finite<kGroupThreads>(launch_, item, tile.key))) {
          flags |= kNonFinite;
        }
        tile.checks |= flags;
        load_keys(item, tile, step);
        if (last_slot >= 0) {
          load_values(shared_.items[last_slot], last_key, last_non_finite, step);
        }
        shared_.value_queue.full[shared_.value_queue.stage(step)].arrive();
        last_slot = slot;
        last_key = tile.key;
        last_non_finite = (flags & kNonFinite) != 0;
        flags = 0;
        ++step;
      } while (!walk.done());
      if (stop) {
        asm volatile("cp.async.wait_all;" : : : "memory");
        if (!shared_.goes_on()) {
          return;
        }
        // The consumers have released this use of the queue, which had no queries.
        shared_.query_queue.full[shared_.query_queue.stage(count)].arrive();
        last_slot = -1;
        ticket = kStopped - gridDim.x;
      }
    }
  }

 private:
  // In place of a Work's index, after a kStop step.
  static constexpr u32 kStopped = ~0U;

  // The slot's last item is finished, and after a kStop step all that can be spoiled are.
  __forceinline__ void fill_slot(u32 slot, u32 work) {
    Item& item = shared_.items[slot];
    const u32 spoiled = atomicAnd(&shared_.spoiled, ~(1U << slot));
    const bool stays = (spoiled >> slot & 1) != 0;
    const bool moves = !stays && work == kStopped && spoiled != 0;
    shared_.again[slot] = stays || moves;
    if (moves) {
      // Byte by byte, since the producer has few registers.
      const char* from = reinterpret_cast<const char*>(&shared_.items[__ffs(spoiled) - 1]);
#pragma unroll 1
      for (int i = 0; i < sizeof(Item); ++i) {
        reinterpret_cast<char*>(&item)[i] = from[i];
      }
      shared_.spoiled = spoiled & spoiled - 1;
    } else if (!stays && work < launch_.work_count) {
      item = Item::fetch(launch_, work);
    } else if (!stays) {
      item.band = {};
    }
  }

  template <int kRows, int kWidth>
  static __forceinline__ void copy_panels(char* to, const TensorMap& map, BoxOrigin at,
                                          Barrier& full) {
    full.expect_bytes(tile_bytes(map.box_rows, kWidth));
#pragma unroll
    for (int panel = 0; panel < panels_of(kWidth); ++panel) {
      copy_box(to + panel * kRows * kPanelBytes, map, at, full);
      at.column += kPanelElements;
    }
  }

  // Returns kStaged or 0.
  __forceinline__ int load_queries(const Item& item, u32 use) {
    Barrier& full = shared_.query_queue.acquire(use);
    const bool staged = maps_.q.box_rows == 0 || item.band.heads > 1;
#pragma unroll 1
    for (int row = 0; row < item.band.rows; row += kSlabRows) {
      char* to = shared_.queries[shared_.query_queue.stage(use)][row / kSlabRows];
      if (staged) {
        stage_queries<kSlabRows, kGroupThreads>(launch_, item, row, 0, to);
        full.expect_copies();
      } else if (threadIdx.x == 0) {
        const int token = static_cast<int>(item.request.q_begin) + item.band.token + row;
        copy_panels<kSlabRows, kQkWidth>(to, maps_.q, {0, token, item.head, item.b}, full);
      }
    }
    full.arrive();
    return staged ? kStaged : 0;
  }

  // Only if every row of the tile is a key of the request, or lies past the map.
  static __forceinline__ bool by_tma(const TensorMap& map, const Item& item, int key) {
    const Request& request = item.request;
    return !kQuantized && map.box_rows > 0 && item.has_key(key) &&
           (request.kv_len - key >= kKeys ||
            (!Config::kPaged && request.kv_begin + request.kv_len == map.tokens));
  }

  // A thread for each box, which is a page or a part of one. A warp's threads take turns, so the
  // boxes are dealt out among the warps.
  template <int kWidth>
  __forceinline__ void copy_tile(Queue<Config::kStages>& queue, u32 use, char* to,
                                 const TensorMap& map, const Item& item, int key, int column) {
    const u32 row = (threadIdx.x % 32 * 4 + threadIdx.x / 32) * map.box_rows;
    const bool copies = Config::kPaged ? row < kKeys : threadIdx.x == 0;
    const Item::Slot slot = copies ? item.slot(launch_, key + row) : Item::Slot{};
    Barrier& full = queue.acquire(use);
    if (copies) {
      copy_panels<kKeys, kWidth>(
          to + (Config::kPaged ? row * kPanelBytes : 0), map,
          {column, static_cast<int>(slot.token), item.kv_head, static_cast<int>(slot.outer)}, full);
    }
  }

  __forceinline__ void load_keys(const Item& item, Tile tile, u32 use) {
    auto& queue = shared_.key_queue;
    const u32 stage = queue.stage(use);
    if ((tile.checks & kStop) != 0) {
      queue.acquire(use);
    } else if (by_tma(maps_.k, item, tile.key)) {
      copy_tile<kQkWidth>(queue, use, shared_.keys[stage], maps_.k, item, tile.key, 0);
    } else {
      Barrier& full = queue.acquire(use);
      stage_keys<kGroupThreads>(launch_, item, tile.key, 0, shared_.keys[stage],
                                shared_.key_scales[stage]);
      full.expect_copies();
      tile.checks |= kStaged;
    }
    if (threadIdx.x == 0) {
      shared_.steps[stage] = tile;
    }
    queue.full[stage].arrive();
  }

  __forceinline__ void load_values(const Item& item, int key, bool non_finite, u32 use) {
    auto& queue = shared_.value_queue;
    const u32 stage = queue.stage(use);
    if (!non_finite && by_tma(maps_.v, item, key)) {
      copy_tile<kVWidth>(queue, use, shared_.values[stage], maps_.v, item, key, item.column);
    } else {
      Barrier& full = queue.acquire(use);
      stage_values<kGroupThreads>(launch_, item, key, shared_.values[stage], non_finite);
      full.expect_copies();
    }
  }

  const Launch& launch_;
  const TensorMaps& maps_;
  Shared& shared_;
};

}  // namespace flexattn::cuda::kernel
