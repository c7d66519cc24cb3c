#include "cuda/late_faults.h"

#include <atomic>
#include <mutex>
#include <vector>

#include "core/check.h"
#include "cuda/device.h"

namespace flexattn::cuda {
namespace {

// More than the driver lets a program queue on a stream.
constexpr std::uint32_t kRecentRuns = 4096;
// In a ticket whose other bits are an index among the captured runs.
constexpr std::uint32_t kCaptured = std::uint32_t{1} << 31;

// What the ticket of each run stands for, which must outlast its plan.
class Tickets {
 public:
  std::uint32_t issue(const std::shared_ptr<const plan::FaultMessages>& messages, bool captured) {
    const std::scoped_lock lock(mutex_);
    if (captured) {
      captured_.push_back(messages);
      return kCaptured | static_cast<std::uint32_t>(captured_.size() - 1);
    }
    last_ = (last_ + 1) % kCaptured;
    recent_[last_ % kRecentRuns] = {last_, messages};
    return last_;
  }

  // Empty if the run's fault has been told: its kernels may report again while they run.
  std::string redeem(std::uint32_t ticket, std::int32_t status) {
    const std::scoped_lock lock(mutex_);
    if (ticket >= kCaptured) {
      return captured_.at(ticket - kCaptured)->at(status);
    }
    Run& run = recent_[ticket % kRecentRuns];
    if (run.ticket != ticket) {
      return "a mod reads a table out of range, or has a fault in its integer arithmetic";
    }
    const std::shared_ptr<const plan::FaultMessages> messages = std::move(run.messages);
    return messages != nullptr ? messages->at(status) : "";
  }

 private:
  struct Run {
    std::uint32_t ticket = 0;
    std::shared_ptr<const plan::FaultMessages> messages;
  };

  std::mutex mutex_;
  std::uint32_t last_ = 0;
  std::vector<Run> recent_ = std::vector<Run>(kRecentRuns);
  std::vector<std::shared_ptr<const plan::FaultMessages>> captured_;
};

// Never destroyed, since plans in static storage may run later.
Tickets& tickets() {
  static auto* const kTickets = new Tickets;
  return *kTickets;
}

}  // namespace

LateFaults::LateFaults(const plan::Problem& problem)
    : device_(problem.device.index),
      messages_(std::make_shared<const plan::FaultMessages>(plan::fault_messages(problem))) {
  // Made now, so that no run has to.
  tickets();
  host_word(device_);
}

void LateFaults::watch(kernel::Launch& launch, bool captured) const {
  launch.late_fault = reinterpret_cast<kernel::u64*>(host_word(device_));
  launch.ticket = tickets().issue(messages_, captured);
}

void throw_late_fault(int device) {
  if (!has_host_word(device)) {
    return;
  }
  const std::uint64_t report = std::atomic_ref(*host_word(device)).exchange(0);
  if (report == 0) {
    return;
  }
  const std::string message =
      tickets().redeem(static_cast<std::uint32_t>(report >> 32), static_cast<std::int32_t>(report));
  if (!message.empty()) {
    fail(ErrorCode::mod_fault, "in an earlier call on cuda:", device, ", ", message,
         "; the rows concerned are NaN, and this call has done nothing");
  }
}

}  // namespace flexattn::cuda
