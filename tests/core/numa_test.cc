// Runs on the machine that HWLOC_SYNTHETIC describes. Pages are protected, so that a fault tells
// which node's thread touches each one first.

#include "core/numa.h"

#include <hwloc.h>
#include <sys/mman.h>

#include <csignal>
#include <latch>
#include <numeric>
#include <thread>

#include "core/threads.h"
#include "core/waiting.h"
#include "support/oracle.h"

namespace flexattn::test {
namespace {

const std::int64_t kPage = sysconf(_SC_PAGESIZE);

int node_count() { return NodeSet::for_memory().size(); }

// A thread on each node, all of one speed: none gets more than a few pages ahead of another.
class Machine final : public ThreadPool {
 public:
  struct Binding {
    std::byte* data;
    std::size_t bytes;
    int node;
  };

  Machine() {
    current = this;
    struct sigaction action = {};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int, siginfo_t* info, void*) {
      current->touch(static_cast<std::byte*>(info->si_addr));
    };
    sigaction(SIGSEGV, &action, &before_);
  }
  ~Machine() override {
    sigaction(SIGSEGV, &before_, nullptr);
    current = nullptr;
  }

  int threads() const override { return node_count(); }
  void run(int count, Task task, void* context) override {
    std::vector<std::jthread> running;
    running.reserve(count);
    for (int node = 0; node < kMostNodes; ++node) {
      progress_[node] = node < count ? 0 : kDone;
    }
    for (int node = 0; node < count; ++node) {
      running.emplace_back([=, this] {
        join_node(node);
        task(context, node);
        progress_[node] = kDone;
      });
    }
  }

  void bind(const Binding& binding) {
    bindings.push_back(binding);
    if (watches_writes) {
      mprotect(binding.data, binding.bytes, PROT_NONE);
    }
  }
  void watch_again() {
    local_ = remote_ = 0;
    for (const Binding& binding : bindings) {
      mprotect(binding.data, binding.bytes, PROT_NONE);
    }
  }
  void stop_watching() const {
    for (const Binding& binding : bindings) {
      mprotect(binding.data, binding.bytes, PROT_READ | PROT_WRITE);
    }
  }
  std::int64_t touched_bytes() const { return (local_ + remote_) * kPage; }
  double local_share() const { return local_ / static_cast<double>(local_ + remote_); }

  static inline Machine* current = nullptr;
  std::vector<Binding> bindings;
  bool watches_writes = false;

 private:
  static constexpr int kDone = 1 << 30;

  void touch(std::byte* address) {
    const auto found = std::ranges::find_if(bindings, [&](const Binding& binding) {
      return address >= binding.data && address < binding.data + binding.bytes;
    });
    if (found == bindings.end()) {
      std::abort();
    }
    const int node = current_node();
    ++(node == found->node ? local_ : remote_);
    mprotect(address - (address - found->data) % kPage, kPage, PROT_READ | PROT_WRITE);
    const int own = ++progress_[node];
    wait_until([&] {
      return std::ranges::all_of(progress_, [&](const auto& other) { return other + 32 > own; });
    });
  }

  struct sigaction before_ = {};
  std::array<std::atomic<int>, kMostNodes> progress_ = {};
  std::atomic<int> local_ = 0;
  std::atomic<int> remote_ = 0;
};

TEST(Numa, InfoShowsTheNodesAndHelpersCoverThem) {
  const SystemInfo info = system_info();
  ASSERT_GT(info.nodes.size(), 1);
  EXPECT_EQ(info.nodes[1].cpus, (std::vector{2, 3}));
  EXPECT_TRUE(info.nodes[1].takes_memory);
  const int count = 2 * node_count();
  std::latch all(count);
  parallel_for(nullptr, count, count, [&](std::int64_t /*item*/, int worker) {
    EXPECT_TRUE(worker == 0 || current_node() == worker % node_count());
    all.arrive_and_wait();
  });
}

TEST(Numa, AWeightIsWrittenAndReadWhereItLies) {
  Machine machine;
  machine.watches_writes = true;
  const Tensor values = random_tensor(DType::bf16, {6144, 256}, 1);
  const Tensor x = random_tensor(DType::bf16, {2, 256}, 2);
  const Tensor out = Tensor::empty(DType::f32, {2, 6144});
  const FrozenWeight weight = FrozenWeight::freeze(values, {.execution = {.pool = &machine}});
  ASSERT_EQ(machine.bindings.size(), node_count());
  EXPECT_GT(machine.touched_bytes(), values.numel() * 2 * 0.99);
  EXPECT_GT(machine.local_share(), 0.9);
  machine.watch_again();
  linear(x, weight, out, {.execution = {.pool = &machine}});
  EXPECT_GT(machine.touched_bytes(), values.numel() * 2 * 0.99);
  EXPECT_GT(machine.local_share(), 0.9);
  for (std::int64_t feature = 0; feature < 6144; feature += 61) {
    double sum = 0;
    for (std::int64_t input = 0; input < 256; ++input) {
      sum += x.get({1, input}) * values.get({feature, input});
    }
    EXPECT_NEAR(out.get({1, feature}), sum, 1e-3);
  }
  // One thread steals all the other nodes' work.
  const Tensor alone = Tensor::empty(DType::f32, {2, 6144});
  linear(x, weight, alone, {.execution = {.threads = 1}});
  EXPECT_TRUE(same_bits(alone, out));
}

// With one KV head the sequences are spread, and with six the heads.
TEST(Numa, ACacheIsReadWhereItLies) {
  constexpr std::int64_t kTokens = 1500;
  for (const auto& [kv_heads, dtype] :
       {std::pair(6, DType::bf16), {1, DType::bf16}, {6, DType::i8}}) {
    SCOPED_TRACE(testing::Message() << kv_heads << " KV heads of " << to_string(dtype));
    const std::int64_t requests = 6 / kv_heads;
    Machine machine;
    KvCache cache({.groups = {{.layers = {0, 1}, .pages = 2400 / kv_heads}},
                   .kv_heads = kv_heads,
                   .qk_dim = 128,
                   .dtype = dtype});
    const Problem problem(DType::bf16, {requests, 2L * kv_heads, kv_heads, 1, kTokens, 128});
    const auto tokens = [](const Tensor& dense, std::int64_t b) {
      return dense.select(0, b).transpose(0, 1);
    };
    std::vector<Append> step;
    for (std::int64_t b = 0; b < requests; ++b) {
      step.push_back({cache.add(), kTokens});
      cache.reserve({&step.back(), 1});
      for (const int layer : {0, 1}) {
        cache.write(layer, tokens(problem.k, b), tokens(problem.v, b));
      }
      step.back().tokens = 0;
    }
    cache.reserve(step);
    RaggedBatch batch = cache.batch(0);
    std::vector<int> starts(requests + 1);
    std::iota(starts.begin(), starts.end(), 0);
    batch.q_starts = starts;
    const Tensor q = problem.q.select(2, 0);
    const Tensor out = Tensor::empty(DType::f32, q.sizes());
    machine.watch_again();
    attention(q, cache.layer(1), out, batch, {.execution = {.pool = &machine}});
    machine.stop_watching();
    EXPECT_GT(machine.touched_bytes(), problem.k.numel() * 2 * size_of(dtype) * 0.95);
    EXPECT_GT(machine.local_share(), 0.85);
    const Tensor expected = run(problem, reference().execution).out.select(2, 0);
    EXPECT_TRUE(compare("out", out, expected, [](std::int64_t) { return 4e-3; }));
  }
}

}  // namespace
}  // namespace flexattn::test

// The machine does not exist, so its binding is only recorded.
int hwloc_set_area_membind(hwloc_topology_t /*topology*/, const void* addr, size_t len,
                           hwloc_const_bitmap_t set, hwloc_membind_policy_t /*policy*/,
                           int /*flags*/) {
  if (auto* const machine = flexattn::test::Machine::current) {
    machine->bind({static_cast<std::byte*>(const_cast<void*>(addr)), len, hwloc_bitmap_first(set)});
  }
  return 0;
}
