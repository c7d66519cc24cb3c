// Every rank runs every test, so none may return early on some ranks alone.

#include "flexattn/mpi.h"

#include "mpi/sharding.h"
#include "mpi/traffic.h"
#include "support/errors.h"
#include "support/extremes.h"

namespace flexattn::test {
namespace {

using mpi::Counters;
using mpi::Group;

TEST(Prefill, MatchesTheReference) {
  Group group(MPI_COMM_WORLD, {.piece_length = 32, .max_message_bytes = 1000});
  int turn = 0;
  for (const AttentionOptions& options : variants(2)) {
    for (const Split split : {Split::zigzag, Split::uneven, Split::scattered}) {
      SCOPED_TRACE(++turn);
      Problem problem(kDTypes[turn / 2 % 3], {2, 4, 2, kLength, kLength, 16, 9, turn % 4 == 0},
                      options, turn);
      problem.out_dtype = turn % 2 == 0 ? DType::f32 : problem.out_dtype;
      if (turn % 5 == 0) {
        problem.options.kv_lens = integers({100, 0});
      }
      const mpi::Shard shard{ranges(split, kLength, turn), ranges(split, kLength, turn + 1)};
      const Problem mine = part_of(problem, shard, kLayouts.begin()[turn % kLayouts.size()]);
      const Outputs outputs(mine);
      traffic = {};
      const Counters counters =
          group.prefill(mine.q, mine.k, mine.v, outputs.out, shard, writing(mine, outputs));
      EXPECT_EQ(counters.bytes_sent, traffic.bytes_sent);
      EXPECT_LE(traffic.longest, 1000);
      EXPECT_EQ(counters.pairs_computed + counters.pairs_skipped, mine.q.size(2) * kLength);
      EXPECT_TRUE(is_right(problem, assembled(outputs, shard.queries, kLength)));
    }
  }
}

// Nearly equal weights on values that rise show every rounding of the lse.
TEST(Prefill, AndDecodeStayAccurateOverManyPieces) {
  constexpr std::int64_t kKeys = 8 * 4100;
  Group group(MPI_COMM_WORLD, {.piece_length = 8});
  Problem problem(DType::f32, {1, 2, 1, 4, kKeys, 4, 1}, {.scale = 0.02});
  problem.v = tabulate(DType::f32, problem.v.sizes(),
                       [](const Dims& at) { return static_cast<double>(at[2]); });
  const mpi::Shard shard{ranges(Split::uneven, 4, 0), ranges(Split::dealt, kKeys, 0)};
  const mpi::Shard long_ranges{shard.queries, ranges(Split::zigzag, kKeys, 0)};
  Problem mine = part_of(problem, long_ranges, Layout::row_major);
  const Outputs prefilled(mine);
  group.prefill(mine.q, mine.k, mine.v, prefilled.out, long_ranges, writing(mine, prefilled));
  EXPECT_TRUE(is_right(problem, assembled(prefilled, shard.queries, 4)));

  mine = part_of(problem, shard, Layout::row_major);
  const Outputs decoded(problem);
  group.decode(problem.q, mine.k, mine.v, decoded.out, shard.keys, writing(problem, decoded));
  EXPECT_TRUE(is_right(problem, decoded));
}

// The ranks hold unequal numbers of keys, which the lse of a huge row does not tell.
TEST(Prefill, AndDecodeWeighRowsWithAHugeBias) {
  Group group(MPI_COMM_WORLD, {.piece_length = 16});
  Random random(1);
  for (int turn = 0; turn < 6; ++turn) {
    SCOPED_TRACE(turn);
    Problem problem(kDTypes[turn % 3], {2, 2, 1, 6, 50, 4},
                    {.score_mod = with_huge_rows({}, random),
                     .mask_mod = MaskMod::parse("kv != 20"),
                     .sinks = turn % 2 == 0 ? std::vector{-1e9F, 0.5F} : Tensor(),
                     .head_offset = turn});
    problem.score_size.exact_from = kLeastHugeBias;
    fill(problem.v.select(2, 20), kNan);
    const mpi::Shard shard{ranges(Split::zigzag, 6, 0), ranges(Split::scattered, 50, turn)};
    const Problem mine = part_of(problem, shard, Layout::row_major);
    const Outputs prefilled(mine);
    group.prefill(mine.q, mine.k, mine.v, prefilled.out, shard, writing(mine, prefilled));
    EXPECT_TRUE(is_right(problem, assembled(prefilled, shard.queries, 6)));

    const Pages pages = pages_of(problem, {shard.keys, shard.keys}, {50, 50}, {});
    problem.q = guarded_copy(problem.q, problem.q.dtype(), Layout::token_major);
    problem.out_layout = Layout::token_major;
    const Outputs paged(problem);
    const Outputs ragged(tokens(paged.out), tokens(paged.lse), tokens(paged.max_scores));
    group.decode(tokens(problem.q), pages.kv, ragged.out, pages.batch, {shard.keys, shard.keys},
                 writing(problem, ragged));
    problem.options.q_offset = 40;
    problem.options.q_offsets = integers({4, 4});
    EXPECT_TRUE(is_right(problem, paged));
    const Outputs decoded(problem);
    group.decode(problem.q, mine.k, mine.v, decoded.out, shard.keys, writing(problem, decoded));
    EXPECT_TRUE(is_right(problem, decoded));
  }
}

Counters count_prefill(Group& group, const Ranges& held, const AttentionOptions& options) {
  const Tensor x = random_tensor(DType::f32, {1, 1, count(held), 4}, 0);
  return group.prefill(x, x, x, Tensor::empty(DType::f32, x.sizes()), {held, held}, options);
}

TEST(Prefill, BalancesAndSkips) {
  constexpr std::int64_t kChunk = 16;
  constexpr std::int64_t kChunkBytes = kChunk * 2 * 4 * sizeof(float);
  const std::int64_t n = ranks();
  const std::int64_t length = 2 * n * kChunk;
  const bool last = rank() == n - 1;
  Group group(MPI_COMM_WORLD, {.piece_length = kChunk});
  const Ranges zigzag = mpi::zigzag(length, rank(), ranks());
  const Ranges in_order = {{2 * kChunk * rank(), 2 * kChunk * (rank() + 1)}};

  Counters counters = count_prefill(group, zigzag, {});
  EXPECT_EQ(counters.pairs_skipped, 0);
  EXPECT_EQ(counters.bytes_sent, 2 * (n - 1) * kChunkBytes);
  EXPECT_EQ(counters.bytes_received, 2 * (n - 1) * kChunkBytes);

  const auto both_forms = [&](const MaskMod& mod) {
    const BlockMaskOptions grid{.q_len = length, .kv_len = length, .q_block = 8, .kv_block = 4};
    return std::vector<AttentionOptions>{{.mask_mod = mod},
                                         {.block_mask = BlockMask::create(mod, grid)}};
  };
  for (const AttentionOptions& causal : both_forms(masks::causal())) {
    EXPECT_EQ(count_prefill(group, zigzag, causal).pairs_computed, (2 * n + 1) * kChunk * kChunk);
    counters = count_prefill(group, in_order, causal);
    EXPECT_EQ(counters.pairs_computed, (4 * rank() + 3) * kChunk * kChunk);
    EXPECT_EQ(counters.bytes_sent, last ? 0 : 2 * (rank() + 1) * kChunkBytes);
  }
  for (const AttentionOptions& window : both_forms(masks::sliding_window(5))) {
    counters = count_prefill(group, in_order, window);
    EXPECT_EQ(counters.pairs_computed, (rank() == 0 ? 3 : 4) * kChunk * kChunk);
    EXPECT_EQ(counters.bytes_sent, last ? 0 : kChunkBytes);
  }
}

TEST(Prefill, ComputesWhileKeysTravel) {
  struct Watcher : ThreadPool {
    int threads() const override { return 1; }
    void run(int /*count*/, Task task, void* context) override {
      task(context, 0);
      if (traffic.in_flight) {
        ++overlapped;
        std::this_thread::sleep_for(std::chrono::milliseconds(overlapped == 1 ? 300 : 0));
      }
    }
    int overlapped = 0;
  };
  int level = 0;
  MPI_Query_thread(&level);
  Group group(MPI_COMM_WORLD, {.piece_length = 8});
  Watcher pool;
  traffic = {};
  count_prefill(group, mpi::zigzag(16 * ranks(), rank(), ranks()), {.execution = {.pool = &pool}});
  EXPECT_GE(pool.overlapped, 4 * (ranks() - 1));
  if (level == MPI_THREAD_MULTIPLE) {
    EXPECT_GT(traffic.polls_by_other_threads, 0);
  } else {
    EXPECT_EQ(traffic.polls_by_other_threads, 0);
    EXPECT_GE(traffic.polls, 4 * (ranks() - 1));
  }
}

// Each of two ranks holds over 2 GiB, so the target check_mpi_large runs it.
TEST(Large, PiecePasses2GiB) {
  constexpr std::int64_t kKeys = (1 << 18) + 1;
  constexpr std::int64_t kDim = 1024;
  Group group(MPI_COMM_WORLD, {.piece_length = kKeys});
  const std::int64_t keys = rank() == 0 ? kKeys : 0;
  const std::int64_t queries = rank() == 1 ? 1 : 0;
  const Tensor q = Tensor::zeros(DType::f32, {1, 1, queries, kDim});
  const Tensor k = sparse_zeros(DType::f32, {1, 1, kKeys, kDim});
  fill(k.select(2, kKeys - 1), 7);
  const Tensor out = Tensor::empty(DType::f32, q.sizes());
  const Counters counters = group.prefill(q, k.slice(2, 0, keys), k.slice(2, 0, keys), out,
                                          {{{kKeys - 1, kKeys - 1 + queries}}, {{0, keys}}},
                                          {.mask_mod = masks::sliding_window(2)});
  if (rank() == 1) {
    EXPECT_GT(counters.bytes_received, std::int64_t{1} << 31);
    EXPECT_TRUE(is_all(out, 3.5, 1e-6));
  }
}

TEST(Decode, MatchesTheReference) {
  Group group(MPI_COMM_WORLD, {.max_message_bytes = 100});
  int turn = 0;
  for (const AttentionOptions& options : variants(2)) {
    for (const Split split : {Split::uneven, Split::scattered}) {
      SCOPED_TRACE(++turn);
      Problem problem(kDTypes[turn % 3], {2, 4, 2, 1 + turn % 4, kLength, 16, 9}, options, turn);
      problem.options.q_offsets = integers({kLength - 4, turn % 3 == 0 ? 0 : 70});
      problem.options.kv_lens = integers({kLength, turn % 4 == 0 ? 0 : 74});
      const Ranges keys = ranges(split, kLength, turn);
      const Problem mine =
          part_of(problem, {{{0, problem.q.size(2)}}, keys}, kLayouts.begin()[turn % 8]);
      const Outputs outputs(mine);
      group.decode(mine.q, mine.k, mine.v, outputs.out, keys, writing(mine, outputs));
      EXPECT_TRUE(is_right(problem, outputs));
      EXPECT_TRUE(is_same_everywhere(outputs.out));
      EXPECT_TRUE(is_same_everywhere(outputs.lse));
    }
  }
}

TEST(Decode, ReadsEachRanksPages) {
  constexpr std::int64_t kQueries = 2;
  const std::vector<std::int64_t> lengths = {kLength, 3, 77};
  Group group(MPI_COMM_WORLD);
  int turn = 0;
  for (const AttentionOptions& options : variants(3)) {
    for (const Split split : {Split::uneven, Split::scattered, Split::dealt}) {
      SCOPED_TRACE(++turn);
      const bool windowed = turn % 2 == 0 && !options.block_mask.defined();
      Problem problem(kDTypes[turn / 2 % 3], {3, 4, 2, kQueries, kLength, 16, 9}, options, turn);
      std::vector<Ranges> keys;
      keys.reserve(lengths.size());
      for (const std::int64_t length : lengths) {
        keys.push_back(ranges(split, length, turn + static_cast<int>(length)));
      }
      const auto window = windowed ? std::optional<std::int64_t>(30) : std::nullopt;
      const Pages pages = pages_of(problem, keys, lengths, window);
      problem.q = guarded_copy(problem.q, problem.q.dtype(), Layout::token_major);
      problem.out_layout = Layout::token_major;
      const Outputs outputs(problem);
      const Outputs ragged(tokens(outputs.out), tokens(outputs.lse), tokens(outputs.max_scores));
      group.decode(tokens(problem.q), pages.kv, ragged.out, pages.batch, keys,
                   writing(problem, ragged));

      problem.options.kv_lens = integers(lengths);
      problem.options.q_offsets = integers(lengths);
      problem.options.q_offset = -kQueries;
      if (windowed) {
        problem.options.mask_mod = options.mask_mod & masks::window(29, kLength);
      }
      EXPECT_TRUE(is_right(problem, outputs));
      EXPECT_TRUE(is_same_everywhere(outputs.out));
    }
  }
}

TEST(Decode, FollowsACacheOnEachRank) {
  constexpr std::int64_t kWindow = 9;
  Group group(MPI_COMM_WORLD);
  // Too few pages for a rank's share of the tokens, so the window must free some.
  KvCache cache({.groups = {{.layers = {0}, .pages = 7, .window = kWindow}},
                 .kv_heads = 1,
                 .qk_dim = 4,
                 .dtype = DType::i8,
                 .page_size = 2});
  const SequenceId sequence = cache.add();
  const Tensor q = Tensor::zeros(DType::f32, {1, 2, 4});
  const Tensor out = Tensor::empty(DType::f32, q.sizes());
  for (std::int64_t position = 0; position < 70; ++position) {
    const Append append{sequence, position / 8 % ranks() == rank() ? 1 : 0};
    const Tensor token = Tensor(&position, {}).expand({append.tokens, 1, 4}).to(DType::f32);
    cache.reserve({&append, 1});
    cache.write(0, token, token);
    RaggedBatch batch = cache.batch(0);
    batch.q_starts = integers({0, 1});
    group.decode(q, cache.layer(0), out, batch, {ranges(Split::dealt, position + 1, 0)});
    const std::int64_t first = std::max<std::int64_t>(position - kWindow + 1, 0);
    EXPECT_TRUE(is_all(out, static_cast<double>(first + position) / 2, 1e-4)) << position;
  }
}

TEST(Decode, AndPrefillTakeSizesOfZero) {
  Group group(MPI_COMM_WORLD);
  for (const Shape& shape :
       {Shape{0, 2, 1, 5, 5}, Shape{1, 0, 1, 5, 5}, Shape{1, 2, 1, 0, 5}, Shape{1, 2, 1, 5, 0},
        Shape{1, 2, 1, 5, 5, 0, 3}, Shape{1, 2, 1, 5, 5, 3, 0}}) {
    const Problem problem(DType::bf16, shape, {.mask_mod = masks::causal()});
    const mpi::Shard shard{ranges(Split::zigzag, shape.q_len, 0),
                           ranges(Split::zigzag, shape.kv_len, 0)};
    const Problem mine = part_of(problem, shard, Layout::row_major);
    const Outputs prefilled(mine);
    group.prefill(mine.q, mine.k, mine.v, prefilled.out, shard, writing(mine, prefilled));
    EXPECT_TRUE(is_right(problem, assembled(prefilled, shard.queries, shape.q_len)));
    const Outputs decoded(problem);
    group.decode(problem.q, mine.k, mine.v, decoded.out, shard.keys, writing(problem, decoded));
    EXPECT_TRUE(is_right(problem, decoded));
  }
}

TEST(Decode, TakesRequestsWithoutQueriesOrKeys) {
  Group group(MPI_COMM_WORLD);
  const Tensor q = Tensor::zeros(DType::f32, {2, 2, 4});
  const Tensor k = Tensor::zeros(DType::f32, {1, 1, 4});
  const Tensor none = k.slice(0, 0, 0);
  const Tensor out = poisoned(DType::f32, q.sizes());
  const AttentionOptions options{.score_mod = ScoreMod::parse("score + kv - q"),
                                 .mask_mod = masks::causal()};
  group.decode(q.slice(0, 0, 0), {none, none}, out.slice(0, 0, 0), {.q_starts = integers({0})}, {},
               options);
  group.decode(q, {k, k}, out, {.q_starts = integers({0, 0, 2}), .kv_starts = integers({0, 1, 1})},
               {{{rank(), rank() + 1}}, {}}, options);
  EXPECT_TRUE(is_all(out, 0));
}

TEST(Decode, TrafficDoesNotGrowWithTheContext) {
  Group group(MPI_COMM_WORLD);
  std::vector<std::int64_t> numbers;
  for (const std::int64_t length : {0, 40, 4000}) {
    const Ranges keys = ranges(Split::dealt, length, 0);
    const Tensor q = random_tensor(DType::bf16, {1, 12, 1, 8}, 0);
    const Tensor k = random_tensor(DType::bf16, {1, 1, count(keys), 8}, 1);
    const Tensor out = Tensor::empty(DType::bf16, q.sizes());
    traffic = {};
    const Counters dense = group.decode(q, k, k, out, keys);
    const Tensor packed = as_ragged(k);
    const Counters ragged = group.decode(
        q.select(2, 0), {packed, packed}, out.select(2, 0),
        {.q_starts = integers({0, 1}), .kv_starts = integers({0, count(keys)})}, {keys});
    const std::int64_t bytes = 12 / ranks() * (ranks() - 1) * ((8 + 8 * 4) + (8 + 8 * 2));
    EXPECT_EQ(dense.bytes_sent, bytes);
    EXPECT_EQ(ragged.bytes_received, bytes);
    EXPECT_EQ(traffic.bytes_sent, 2 * bytes);
    numbers.push_back(traffic.collective_numbers);
    EXPECT_EQ(numbers.back(), numbers.front());
    EXPECT_EQ(length == 0, static_cast<bool>(is_all(out, 0)));
  }
}

TEST(Group, OfOneRankSendsNothing) {
  Group alone(MPI_COMM_SELF);
  const Problem problem(DType::f32, {1, 2, 1, 5, 9});
  const Outputs prefilled(problem);
  const Outputs decoded(problem);
  traffic = {};
  alone.prefill(problem.q, problem.k, problem.v, prefilled.out, {{{0, 5}}, {{0, 9}}},
                writing(problem, prefilled));
  // Positions may have gaps.
  alone.decode(problem.q, problem.k, problem.v, decoded.out, {{50, 54}, {2, 7}},
               writing(problem, decoded));
  EXPECT_TRUE(is_right(problem, prefilled));
  EXPECT_TRUE(is_right(problem, decoded));
  EXPECT_EQ(traffic.bytes_sent, 0);
}

TEST(Zigzag, CutsEvenly) {
  EXPECT_EQ(mpi::zigzag(10, 0, 2), (Ranges{{0, 3}, {8, 10}}));
  EXPECT_EQ(mpi::zigzag(10, 1, 2), (Ranges{{3, 6}, {6, 8}}));
  EXPECT_EQ(mpi::zigzag(1000, 0, 2, 128), (Ranges{{0, 256}, {768, 1000}}));
  EXPECT_EQ(mpi::zigzag(1, 1, 3), (Ranges{{1, 1}, {1, 1}}));
  EXPECT_TRUE(is_refused({"rank 2"}, [] { mpi::zigzag(10, 2, 2); }));
}

}  // namespace
}  // namespace flexattn::test

int main(int argc, char** argv) {
  const bool threads = flexattn::test::setting("FLEXATTN_TEST_MPI_THREADS", 0) != 0;
  int level = 0;
  MPI_Init_thread(&argc, &argv, threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED, &level);
  testing::InitGoogleTest(&argc, argv);
  const flexattn::mpi::Group outlives_mpi(MPI_COMM_WORLD);
  const int result = RUN_ALL_TESTS();
  MPI_Finalize();
  return result;
}
