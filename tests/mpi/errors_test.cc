// Calls that go wrong on one rank. Every rank runs every test.

#include "support/errors.h"
#include "flexattn/mpi.h"
#include "mpi/sharding.h"
#include "support/allocations.h"

namespace flexattn::test {
namespace {

using mpi::Group;

// A small call of each kind, which one rank may spoil.
struct Calls {
  Ranges held = {{8 * rank(), 8 * rank() + 8}};
  Tensor q = random_tensor(DType::f32, {1, 2, 8, 4}, 0);
  Tensor k = random_tensor(DType::f32, {1, 2, 8, 4}, 1 + rank());
  Tensor out = poisoned(DType::f32, {1, 2, 8, 4});
  AttentionOptions options = {.mask_mod = masks::window(4, 100)};
  RaggedBatch batch = {.q_starts = integers({0, 8})};
  std::vector<Ranges> per_request = {held};
  mpi::Shard shard = {held, held};

  void hold(const Ranges& keys) { held = per_request[0] = shard.keys = keys; }
  void run(Group& group, int kind) const {
    if (kind == 0) {
      group.prefill(q, k, k, out, shard, options);
    } else if (kind == 1) {
      group.decode(q, k, k, out, held, options);
    } else {
      group.decode(tokens(q), {tokens(k), tokens(k)}, tokens(out), batch, per_request, options);
    }
  }
};

TEST(Errors, AreTheSameOnEveryRank) {
  using Spoil = void (*)(Calls&);
  const std::pair<const char*, Spoil> cases[] = {
      {"head size", [](Calls& c) { c.q = c.q.slice(3, 0, 3); }},
      {"out must have sizes", [](Calls& c) { c.out = c.out.slice(3, 0, 3); }},
      {"out overlaps q", [](Calls& c) { c.q = c.out; }},
      {"lse must have sizes", [](Calls& c) { c.options.lse = Tensor::empty(DType::f32, {1}); }},
      {"kv_offset", [](Calls& c) { c.options.kv_offset = 0; }},
      {"scale", [](Calls& c) { c.options.scale = kNan; }},
      {"hold 7 positions", [](Calls& c) { c.hold({{0, 7}}); }},
      {"backwards", [](Calls& c) { c.hold({{8, 0}}); }},
      {"overlap: rank 0 holds [0, 8)", [](Calls& c) { c.hold({{7, 15}}); }},
      {"kv_heads = 1, but on rank 0 kv_heads = 2", [](Calls& c) { c.k = c.k.slice(1, 0, 1); }},
      {"dtype = f16", [](Calls& c) { c.q = c.k = c.k.to(DType::f16); }},
      {"disagree: mask_mod", [](Calls& c) { c.options.mask_mod = masks::window(5, 100); }},
      {"disagree: sinks", [](Calls& c) { c.options.sinks = std::vector{1.0F, 2.0F}; }},
  };
  Group group(MPI_COMM_WORLD);
  for (int kind = 0; kind < 3; ++kind) {
    const auto expect_error = [&](const Calls& calls, int call, ErrorCode code, const char* words) {
      EXPECT_TRUE(fails_with(code, {words}, [&] { calls.run(group, call); })) << kind;
      EXPECT_TRUE(is_poisoned(calls.out));
    };
    const Calls good;
    good.run(group, kind);
    const bool spoils = rank() == ranks() - 1;
    for (const auto& [words, spoil] : cases) {
      Calls calls;
      if (spoils) {
        spoil(calls);
      }
      expect_error(calls, kind, ErrorCode::invalid_argument, words);
    }
    expect_error({}, spoils ? (kind + 1) % 3 : kind, ErrorCode::invalid_argument, "the call = ");

    Calls calls;
    if (kind > 0) {
      calls.q.set({0, 1, 7, 3}, spoils ? 1 : 2);
      expect_error(calls, kind, ErrorCode::invalid_argument, "disagree: q = ");
      calls = {};
    }
    const Captured large(std::vector<float>(70000), "large");
    large.values().set({69999}, spoils ? 1 : 2);
    calls.options.score_mod = ScoreMod::parse("score + large[kv]", {large});
    expect_error(calls, kind, ErrorCode::invalid_argument, "tables of score_mod");
    const Captured table(std::vector<float>(8 * ranks() - 1, spoils ? 1.0F : 0.0F), "short_table");
    calls.options.score_mod = ScoreMod::parse("score + short_table[kv]", {table});
    expect_error(calls, kind, ErrorCode::invalid_argument, "tables of score_mod");
    fill(table.values(), 1);
    expect_error(calls, kind, ErrorCode::mod_fault, "short_table");
    calls.options = {.mask_mod = MaskMod::parse("short_table[kv] > 0", {table})};
    expect_error(calls, kind, ErrorCode::mod_fault, "short_table");
    calls.options = {.block_mask = BlockMask::create(masks::causal(), {.q_len = 8, .kv_len = 8})};
    expect_error(calls, kind, ErrorCode::invalid_argument, "the block mask is for 8 x 8");
    if (kind == 2) {
      calls.options = {};
      calls.hold({{8 * rank() + 1, 8 * rank() + 9}});
      expect_error(calls, kind, ErrorCode::invalid_argument, "no rank holds [0, 1)");
    }

    const Calls again;
    again.run(group, kind);
    EXPECT_TRUE(same_bits(again.out, good.out));
  }
  EXPECT_TRUE(is_refused({"rank 1: piece_length is 0"},
                         [] { Group(MPI_COMM_WORLD, {.piece_length = rank() == 1 ? 0 : 1}); }));
  EXPECT_TRUE(
      is_refused({"disagree"}, [] { Group(MPI_COMM_WORLD, {.piece_length = 1 + rank()}); }));
  EXPECT_TRUE(is_refused({"MPI_COMM_NULL"}, [] { Group(MPI_COMM_NULL, {}); }));
}

TEST(Errors, APoolThatThrowsLeavesTheRanksAgreed) {
  struct Breaking : ThreadPool {
    int threads() const override { return 1; }
    void run(int /*count*/, Task task, void* context) override {
      if (runs_left-- == 0) {
        throw std::bad_alloc();
      }
      task(context, 0);
    }
    int runs_left = -1;
  };
  Group group(MPI_COMM_WORLD);
  for (int kind = 0; kind < 3; ++kind) {
    const Calls good;
    good.run(group, kind);
    for (int runs = 0, broke = 1; broke != 0; ++runs) {
      Breaking pool;
      pool.runs_left = rank() == 1 ? runs : -1;
      Calls calls;
      calls.options.execution.pool = &pool;
      int failed =
          fails_with(ErrorCode::out_of_memory, {}, [&] { calls.run(group, kind); }) ? 1 : 0;
      EXPECT_TRUE(is_same_everywhere(Tensor(&failed, {1}))) << "after " << runs << " runs";
      EXPECT_TRUE(failed != 0 ? is_poisoned(calls.out) : !!same_bits(calls.out, good.out));
      EXPECT_TRUE(failed != 0 || runs > 0);
      broke = pool.runs_left < 0 ? 1 : 0;
      MPI_Bcast(&broke, 1, MPI_INT, 1, MPI_COMM_WORLD);
    }
  }
}

TEST(Errors, ASecondCallAtOnceIsRefused) {
  struct Intruding : ThreadPool {
    explicit Intruding(Group& given) : group(given) {}
    int threads() const override { return 1; }
    void run(int /*count*/, Task task, void* context) override {
      EXPECT_TRUE(is_refused({"one call at a time"}, [&] { Calls().run(group, 1); }));
      ++refused;
      task(context, 0);
    }
    Group& group;
    int refused = 0;
  };
  Group group(MPI_COMM_WORLD);
  Intruding pool(group);
  Calls calls;
  calls.options.execution.pool = &pool;
  calls.run(group, 1);
  EXPECT_GT(pool.refused, 0);
  const Calls good;
  good.run(group, 1);
  EXPECT_TRUE(same_bits(calls.out, good.out));
}

TEST(Errors, AFailedAllocationReachesEveryRank) {
  const std::int64_t stride = setting("FLEXATTN_TEST_ALLOCATION_STRIDE", 7);
  for (int kind = 0; kind < 3; ++kind) {
    const Calls calls;
    int failures = 0;
    // The thread is optional, so one failure is survived. Two successes in a row are the end.
    for (std::int64_t successes = 0, survived = 0; survived < 2; successes += stride) {
      poison(calls.out);
      int code = 0;
      try {
        const FailingAllocations failing(rank() == 1 ? successes + ranks() % stride : -1);
        Group group(MPI_COMM_WORLD);
        calls.run(group, kind);
      } catch (const Error& error) {
        code = static_cast<int>(error.code());
      }
      EXPECT_TRUE(is_same_everywhere(Tensor(&code, {1})));
      EXPECT_TRUE(code == 0 || code == static_cast<int>(ErrorCode::out_of_memory)) << code;
      EXPECT_EQ(is_poisoned(calls.out), code != 0);
      survived = code == 0 ? survived + 1 : 0;
      failures += code != 0 ? 1 : 0;
    }
    EXPECT_GT(failures, 5);
  }
}

TEST(Group, LeavesTheCallersMessagesAlone) {
  int received = -1;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
  Group group(MPI_COMM_WORLD);
  for (int kind = 0; kind < 3; ++kind) {
    Calls().run(group, kind);
  }
  const int sent = rank();
  MPI_Send(&sent, 1, MPI_INT, (rank() + 1) % ranks(), 0, MPI_COMM_WORLD);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  EXPECT_EQ(received, (rank() + ranks() - 1) % ranks());
}

}  // namespace
}  // namespace flexattn::test
