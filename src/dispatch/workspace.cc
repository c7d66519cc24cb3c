#include "dispatch/workspace.h"

#include <utility>

#include "core/check.h"
#include "core/fork.h"
#include "core/thread_own.h"

namespace flexattn::dispatch {
namespace {

constinit std::mutex claims_mutex;
Workspace* first_claim = nullptr;
std::uint32_t claims_depth = 0;

}  // namespace

void Workspace::claim(std::span<std::byte> given) {
  const Span range =
      Span{0, std::ssize(given)}.shifted(reinterpret_cast<std::intptr_t>(given.data()));
  thread_ = std::this_thread::get_id();
  const GuardedLock lock(claims_mutex);
  if (std::exchange(claims_depth, fork_depth()) != fork_depth()) {
    first_claim = nullptr;  // Those runs go on in the parent alone.
  }
  for (const Workspace* other = first_claim; other != nullptr; other = other->next_) {
    // A layer's run lends a part of its workspace to each of its steps.
    const bool lent =
        other->thread_ == thread_ && other->claimed_.contains(range) && other->claimed_ != range;
    require(lent || other->claimed_.intersect(range).empty(),
            "another run is using the workspace: give each thread its own");
  }
  claimed_ = range;
  next_ = std::exchange(first_claim, this);
}

void Workspace::give_up() {
  const GuardedLock lock(claims_mutex);
  for (Workspace** link = &first_claim; *link != nullptr; link = &(*link)->next_) {
    if (*link == this) {
      *link = next_;
      return;
    }
  }
}

Workspace::Workspace(std::span<std::byte> given, std::size_t bytes, std::size_t most_kept) {
  if (given.data() != nullptr) {
    require(given.size() >= padded(bytes), "the workspace has ", given.size(),
            " bytes, but the plan needs ", padded(bytes));
    claim(given);
    void* start = given.data();
    std::size_t space = given.size();
    data_ = static_cast<std::byte*>(std::align(kCacheLine, bytes, start, space));
    return;
  }
  // The buffer leaves the thread while it is in use, since a caller's pool may start another call
  // on this thread while this one waits.
  if (Buffer* const kept = thread_own<Buffer>()) {
    borrowed_ = std::exchange(*kept, {});
  }
  if (borrowed_.memory == nullptr || borrowed_.bytes < bytes) {
    borrowed_ = {};
    borrowed_ = {allocate(bytes), bytes};
    keeps_ = bytes <= most_kept;
  }
  data_ = borrowed_.memory.get();
}

Workspace::~Workspace() {
  if (!claimed_.empty()) {
    give_up();
  }
  if (borrowed_.memory == nullptr || !keeps_) {
    return;
  }
  if (Buffer* const kept = thread_own<Buffer>()) {
    *kept = std::move(borrowed_);
  }
}

}  // namespace flexattn::dispatch
