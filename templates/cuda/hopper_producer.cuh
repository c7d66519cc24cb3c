#pragma once

// The Hopper kernel's shared memory, and the warpgroup that fills it.
//
// The producer takes Works from a counter and turns them into one stream of steps, a tile each.
// TMA copies a tile if it can. Otherwise the producer's threads do, into the same layout: for odd
// strides, quantized or tiny pages, folded heads, and tiles that reach past a request's keys.
//
// An item that must be done again (see non_finite.cuh) rejoins the stream when its slot comes
// round, or else after the last Work.

#include "hopper_queue.cuh"
#include "non_finite.cuh"

namespace flexattn::cuda::kernel {

inline constexpr int kProducerBarrier = kFirstGroupBarrier;

// More bits of a step's `checks`.
inline constexpr int kFirst = 32;    // Of its item.
inline constexpr int kLast = 64;     // Of its item.
inline constexpr int kStop = 128;    // No tile: there are no more items for now. It is also kFirst.
inline constexpr int kStaged = 256;  // Threads, not TMA, wrote Q, K or the last step's V.
inline constexpr int kFresh = 512;   // The sums start anew: it is kFirst, or begins an epoch.
inline constexpr int kNonFinite = 1024;  // Some of the tile's values are left out.

// The queue of queries keeps the producer within four items of the oldest that is still in use.
inline constexpr int kItemSlots = 8;

struct SlottedItem : Item {
  static constexpr u32 kNoTma = ~0U;

  // Its first key, or kNoTma while it is done again. The usual step thus has no more to test.
  u32 first_tma_key;
  u32 spoiled;  // It must be done again.

  __forceinline__ bool again() const { return Config::kHidesKeys && first_tma_key == kNoTma; }
};

struct Shared {
  char queries[Config::kQueryStages][kConsumers][tile_bytes(kSlabRows, kQkWidth)];
  char keys[Config::kStages][tile_bytes(kKeys, kQkWidth)];
  char values[Config::kStages][tile_bytes(kKeys, kVWidth)];
  float key_scales[Config::kStages][kQuantized ? kKeys : 2];
  Tile steps[Config::kStages];  // They travel with the keys.
  SlottedItem items[kItemSlots];
  Queue<Config::kQueryStages> query_queue;
  Queue<Config::kStages> key_queue;
  Queue<Config::kStages> value_queue;
  Barrier stop;  // Not a named one, since producer and consumers wait at different places.

  // The whole block calls this after a kStop step.
  __forceinline__ bool goes_on() {
    if constexpr (!Config::kHidesKeys) {
      return false;
    }
    stop.arrive();
    stop.wait(0);
    const bool spoiled = items[late_thread() % kItemSlots].spoiled != 0;
    // The second phase keeps the slots as they are until all have read them.
    stop.arrive();
    stop.wait(1);
    return __any_sync(kAllLanes, spoiled);
  }
};

class Producer {
 public:
  __forceinline__ Producer(const Launch& launch, const TensorMaps& maps, Shared& shared)
      : launch_(launch), maps_(maps), shared_(shared) {}

  // A step has a tile's keys and the last tile's values, so the first step's values are no data.
  __forceinline__ void run() {
    int ticket = static_cast<int>(blockIdx.x - gridDim.x);
    const SlottedItem* last_item = nullptr;
    int last_key = 0;
    u32 step = 0;
    for (u32 count = 0;; ++count) {
      SlottedItem& item = shared_.items[count % kItemSlots];
      if (threadIdx.x == 0) {
        fill_slot(item, gridDim.x + ticket);
      }
      sync_named(kProducerBarrier, kGroupThreads);
      const bool stop = item.band.rows == 0;
      int flags = stop ? kFirst | kStop : kFirst | load_queries(item, count);
      Walk walk(item.band);
      do {
        Tile tile = stop ? Tile{} : walk.take(launch_);
        if (walk.done() && !stop) {
          flags |= kLast;
          // Late enough to balance the blocks, and early enough to hide the latency.
          if (threadIdx.x == 0 && !item.again()) {
            ticket = launch_.counter != nullptr ? atomicAdd(launch_.counter, 1) : 0;
          }
        }
        if (step > 0 && !by_tma(maps_.v, *last_item, last_key)) {
          flags |= kStaged;
        }
        if ((flags & kFirst) != 0 || crosses_epoch(last_key, tile.key)) {
          flags |= kFresh;
        }
        tile.checks |= flags;
        load_keys(item, tile, step);
        if (step > 0) {
          load_values(*last_item, last_key, step);
        } else {
          shared_.value_queue.publish(step);
        }
        last_item = &item;
        last_key = tile.key;
        flags = 0;
        ++step;
      } while (!walk.done());
      if (stop) {
        asm volatile("cp.async.wait_all;" : : : "memory");
        if (!shared_.goes_on()) {
          return;
        }
        // The stop has taken a use of the queue, though it had no queries.
        shared_.query_queue.acquire(count);
        shared_.query_queue.publish(count);
        ticket = kStopped - gridDim.x;
      }
    }
  }

 private:
  // In place of a Work's index, after a kStop step.
  static constexpr u32 kStopped = ~0U;

  // The slot's last item is finished, and after a kStop step all that can be spoiled are.
  __forceinline__ void fill_slot(SlottedItem& item, u32 work) {
#pragma unroll 1
    for (int slot = 0;
         Config::kHidesKeys && rarely(work == kStopped) && slot < kItemSlots && item.spoiled == 0;
         ++slot) {
      if (SlottedItem& other = shared_.items[slot]; other.spoiled != 0) {
        // Byte by byte, since the producer has few registers.
#pragma unroll 1
        for (int i = 0; i < sizeof(SlottedItem); ++i) {
          reinterpret_cast<char*>(&item)[i] = reinterpret_cast<const char*>(&other)[i];
        }
        other.spoiled = 0;
      }
    }
    if (Config::kHidesKeys && rarely(item.spoiled != 0)) {
      item.first_tma_key = SlottedItem::kNoTma;
      item.spoiled = 0;
    } else if (work < launch_.work_count) {
      const Item fetched = Item::fetch(launch_, work);
      item = {fetched, static_cast<u32>(fetched.request.first_key), 0};
    } else {
      item = {};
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
      } else if (threadIdx.x == 0) {
        const int token = static_cast<int>(item.request.q_begin) + item.band.token + row;
        copy_panels<kSlabRows, kQkWidth>(to, maps_.q, {0, token, item.head, item.b}, full);
      }
    }
    shared_.query_queue.publish(use, staged);
    return staged ? kStaged : 0;
  }

  // Only if every row of the tile is a key of the request, or lies past the map.
  static __forceinline__ bool by_tma(const TensorMap& map, const SlottedItem& item, int key) {
    const Request& request = item.request;
    const bool whole = request.kv_len - key >= kKeys;
    return !kQuantized && map.box_rows > 0 &&
           (key >= item.first_tma_key) & (key < request.kv_len) &&
           (whole || (!Config::kPaged && request.kv_begin + request.kv_len == map.tokens));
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

  __forceinline__ void load_keys(const SlottedItem& item, Tile tile, u32 use) {
    auto& queue = shared_.key_queue;
    const u32 stage = queue.stage(use);
    bool staged = false;
    if ((tile.checks & kStop) != 0) {
      queue.acquire(use);
    } else if (by_tma(maps_.k, item, tile.key)) {
      copy_tile<kQkWidth>(queue, use, shared_.keys[stage], maps_.k, item, tile.key, 0);
    } else {
      queue.acquire(use);
      stage_keys<kGroupThreads>(launch_, item, tile.key, 0, shared_.keys[stage],
                                shared_.key_scales[stage]);
      staged = true;
      tile.checks |= kStaged;
      if (rarely(item.again())) {
        const bool found = may_hide_keys({tile.key, tile.checks & kTileChecks}) &&
                           any_named(kProducerBarrier, kGroupThreads,
                                     finds_non_finite<kGroupThreads>(launch_, item, tile.key));
        tile.checks |= found ? kNonFinite : 0;
        non_finite_ = non_finite_ & 2 >> use % 2 | (found ? 1 : 0) << use % 2;
      }
    }
    if (threadIdx.x == 0) {
      shared_.steps[stage] = tile;
    }
    queue.publish(use, staged);
  }

  __forceinline__ void load_values(const SlottedItem& item, int key, u32 use) {
    auto& queue = shared_.value_queue;
    const u32 stage = queue.stage(use);
    if (by_tma(maps_.v, item, key)) {
      copy_tile<kVWidth>(queue, use, shared_.values[stage], maps_.v, item, key, item.column);
      queue.publish(use);
    } else {
      queue.acquire(use);
      stage_values<kGroupThreads>(launch_, item, key, shared_.values[stage],
                                  item.again() && (non_finite_ & 2 >> use % 2) != 0);
      queue.publish(use, true);
    }
  }

  const Launch& launch_;
  const TensorMaps& maps_;
  Shared& shared_;
  // Bit `use % 2` is kNonFinite of that use of the keys, if its item is done again.
  u32 non_finite_ = 0;
};

}  // namespace flexattn::cuda::kernel
