#include "cuda/resident.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>
#include <string>
#include <unordered_map>

#include "core/attachments.h"

namespace flexattn::cuda {
namespace {

// Past either, the half that was used longest ago is dropped. Freeing waits for the GPU, so it is
// done seldom and for many at once.
constexpr std::size_t kMostCachedLists = 512;
constexpr std::size_t kMostCachedBytes = std::size_t{64} << 20;

// Arrays end to end, each at a multiple of 16 bytes. Their elements have no padding.
class Packer {
 public:
  template <class T>
  std::size_t add(std::span<const T> array) {
    static_assert(std::has_unique_object_representations_v<T>);
    const std::size_t offset = bytes_.size();
    if (!array.empty()) {
      bytes_.append(reinterpret_cast<const char*>(array.data()), array.size_bytes());
      bytes_.resize(round_up(std::ssize(bytes_), 16));
    }
    return offset;
  }
  template <class T>
  std::size_t add(const std::vector<T>& array) {
    return add(std::span<const T>(array));
  }
  void add_numbers(std::initializer_list<std::int64_t> numbers) { add(std::span(numbers)); }

  const std::string& bytes() const { return bytes_; }
  Buffer upload(int device) const {
    return Buffer::copy_of(device, std::as_bytes(std::span(bytes_)));
  }

 private:
  std::string bytes_;
};

template <class T>
void point(const T*& pointer, const Buffer& memory, std::size_t offset) {
  pointer = reinterpret_cast<const T*>(memory.data() + offset);
}

std::shared_ptr<const ResidentBlocks> upload_blocks(const mask::RunRows& rows, int device) {
  std::vector<int> starts = {0};
  std::vector<kernel::Run> runs;
  runs.reserve(rows.runs());
  for (std::int64_t row = 0; row < rows.rows(); ++row) {
    for (const mask::Run& run : rows.row(row)) {
      runs.push_back({run.begin, run.end, run.full ? 1 : 0});
    }
    starts.push_back(static_cast<int>(runs.size()));
  }
  Packer packer;
  packer.add(starts);
  const std::size_t runs_at = packer.add(runs);
  static std::atomic<std::int64_t> serial = 0;
  auto blocks = std::make_shared<ResidentBlocks>();
  blocks->memory = packer.upload(device);
  blocks->serial = ++serial;
  point(blocks->starts, blocks->memory, 0);
  point(blocks->runs, blocks->memory, runs_at);
  return blocks;
}

std::shared_ptr<const ResidentLists> upload_lists(const plan::Problem& problem,
                                                  const WorkLists& lists) {
  Packer packer;
  const std::size_t offsets[] = {
      packer.add(lists.works),          packer.add(lists.bands),   packer.add(lists.stretches),
      packer.add(lists.requests),       packer.add(problem.pages), packer.add(lists.new_tokens),
      packer.add(lists.split_requests), packer.add(lists.marks),   packer.add(lists.segments)};
  auto resident = make_attachable<ResidentLists>();
  resident->memory = packer.upload(problem.device.index);
  resident->counts = lists.counts;
  kernel::Launch& launch = resident->launch;
  const std::size_t* offset = offsets;
  const auto point_all = [&](auto&... pointers) {
    (point(pointers, resident->memory, *offset++), ...);
  };
  point_all(launch.works, launch.bands, launch.stretches, launch.requests, launch.pages,
            launch.new_tokens, launch.split_requests, launch.marks, launch.segments);
  return resident;
}

// All that the lists depend on, but for a bare mask mod.
Packer describe(const plan::Problem& p, const Tiling& tiling, const ResidentBlocks* blocks) {
  Packer key;
  key.add_numbers({context_key(p.device.index), tiling.rows, tiling.keys, tiling.columns,
                   tiling.forward, tiling.folds, static_cast<int>(tiling.takes),
                   tiling.resident_blocks});
  key.add_numbers({p.heads, p.kv_heads, p.qk_dim, p.v_dim, static_cast<int>(p.k_dtype), p.kv_offset,
                   p.head_offset, p.window, p.trees, blocks != nullptr ? blocks->serial : 0,
                   p.mask_graph() != nullptr, mask_uses(p), std::ssize(p.requests),
                   std::ssize(p.pages), std::ssize(p.new_tokens)});
  for (const plan::Request& r : p.requests) {
    key.add_numbers({r.q_len, r.kv_len, r.q_position, r.q_begin, r.kv_begin, r.first_key});
  }
  for (const plan::NewToken& token : p.new_tokens) {
    key.add_numbers({token.position, token.parent});
  }
  key.add(p.pages);
  return key;
}

class ListCache {
 public:
  std::shared_ptr<const ResidentLists> find(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(key);
    if (found == entries_.end()) {
      return nullptr;
    }
    found->second.last_use = ++clock_;
    return found->second.lists;
  }

  void insert(const std::string& key, const std::shared_ptr<const ResidentLists>& lists) {
    std::vector<Entry> dropped;  // Freed after the lock is released.
    const std::scoped_lock lock(mutex_);
    if (entries_.size() >= kMostCachedLists || (bytes_ > kMostCachedBytes && !entries_.empty())) {
      std::vector<std::uint64_t> uses;
      uses.reserve(entries_.size());
      for (const auto& [old_key, entry] : entries_) {
        uses.push_back(entry.last_use);
      }
      std::ranges::sort(uses);
      dropped.reserve(uses.size());
      std::erase_if(entries_, [&](const auto& pair) {
        if (pair.second.last_use > uses[(uses.size() - 1) / 2]) {
          return false;
        }
        bytes_ -= pair.second.lists->memory.size();
        dropped.push_back(pair.second);
        return true;
      });
    }
    if (entries_.try_emplace(key, lists, ++clock_).second) {
      bytes_ += lists->memory.size();
    }
  }

 private:
  struct Entry {
    Entry(std::shared_ptr<const ResidentLists> resident, std::uint64_t now)
        : lists(std::move(resident)), last_use(now) {}

    std::shared_ptr<const ResidentLists> lists;
    std::uint64_t last_use;
  };

  std::mutex mutex_;
  std::unordered_map<std::string, Entry> entries_;
  std::size_t bytes_ = 0;
  std::uint64_t clock_ = 0;
};

}  // namespace

std::shared_ptr<const ResidentBlocks> resident_blocks(const plan::Problem& problem) {
  if (problem.blocks() == nullptr) {
    return nullptr;
  }
  const std::shared_ptr<const mask::RunRows>& rows = problem.blocks()->rows;
  const int device = problem.device.index;
  return attached<ResidentBlocks>(rows, context_key(device),
                                  [&] { return upload_blocks(*rows, device); });
}

std::shared_ptr<const ResidentLists> resident_lists(const plan::Problem& problem,
                                                    const Tiling& tiling,
                                                    const ResidentBlocks* blocks) {
  // Never destroyed: the driver may shut down first.
  static auto* const kCache = new ListCache;
  Packer key = describe(problem, tiling, blocks);
  std::optional<WorkLists> lists;
  if (blocks == nullptr && problem.mask_graph() != nullptr) {
    // A bare mod is known by the tiles that it leaves.
    lists = list_work(problem, tiling);
    key.add_numbers({std::ssize(lists->works), std::ssize(lists->bands)});
    key.add(lists->works);
    key.add(lists->bands);
    key.add(lists->stretches);
    key.add(lists->marks);
  }
  std::shared_ptr<const ResidentLists> resident = kCache->find(key.bytes());
  if (resident == nullptr) {
    if (!lists) {
      lists = list_work(problem, tiling);
    }
    resident = upload_lists(problem, *lists);
    kCache->insert(key.bytes(), resident);
  }
  return resident;
}

std::shared_ptr<const ResidentKeyLists> resident_key_lists(
    const plan::Problem& problem, const Tiling& tiling,
    const std::shared_ptr<const ResidentLists>& by_queries, KeyCover cover) {
  const auto key = static_cast<int>(2 * ceil_div(cover.least_keys, tiling.keys));
  return attached<ResidentKeyLists>(by_queries, key + (cover.shared ? 1 : 0), [&] {
    const KeyWorkLists lists = list_key_work(problem, tiling, list_work(problem, tiling), cover);
    Packer packer;
    const std::size_t offsets[] = {packer.add(lists.works), packer.add(lists.planes),
                                   packer.add(lists.starts), packer.add(lists.stretches)};
    auto resident = std::make_shared<ResidentKeyLists>();
    resident->memory = packer.upload(problem.device.index);
    resident->works = std::ssize(lists.works);
    resident->most_segments = lists.most_segments;
    point(resident->lists.works, resident->memory, offsets[0]);
    point(resident->lists.planes, resident->memory, offsets[1]);
    point(resident->lists.starts, resident->memory, offsets[2]);
    point(resident->lists.stretches, resident->memory, offsets[3]);
    return resident;
  });
}

void keep_for_good(std::shared_ptr<const void> object) {
  struct Kept {
    std::mutex mutex;
    std::set<std::shared_ptr<const void>> objects;
  };
  static auto* const kKept = new Kept;
  const std::scoped_lock lock(kKept->mutex);
  kKept->objects.insert(std::move(object));
}

}  // namespace flexattn::cuda
