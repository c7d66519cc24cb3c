// No sequence sees what another wrote, whatever order the calls come in.

#include <gtest/gtest.h>

#include <atomic>
#include <thread>
#include <utility>

#include "flexattn/attention.h"
#include "flexattn/kv_cache.h"
#include "support/errors.h"
#include "support/oracle.h"
#include "values.h"

namespace flexattn::test {
namespace {

using Step = std::vector<Append>;
using Indices = std::vector<std::int64_t>;

constexpr float kSecret = 768;

Tensor filled(std::int64_t tokens, float value) {
  return Tensor(&value, {}).expand({tokens, 2, 8}).to(DType::f32);
}

KvCacheOptions two_groups(DType dtype) {
  return {.groups = {{.layers = {0, 1}, .pages = 4}, {.layers = {2}, .pages = 4}},
          .kv_heads = 2,
          .qk_dim = 8,
          .dtype = dtype,
          .page_size = 4};
}

// Every slot of the cache holds the secret of a sequence that has been released.
class Tenants : public testing::TestWithParam<DType> {
 protected:
  Tenants() {
    const SequenceId before = cache.add();
    step(before, 16, kSecret);
    cache.release(before);
  }

  void write(int layer, std::int64_t tokens, float value) {
    cache.write(layer, filled(tokens, value), filled(tokens, value));
  }
  void step(SequenceId id, std::int64_t tokens, float value) {
    cache.reserve(Step{{id, tokens}});
    for (int layer = 0; layer < cache.layers(); ++layer) {
      write(layer, tokens, value);
    }
  }
  Tensor attend(const KeyValues& pages, const RaggedBatch& batch) {
    const auto tokens = static_cast<std::int64_t>(batch.q_starts.get({batch.q_starts.size(0) - 1}));
    Tensor out = filled(tokens, -1);
    attention(filled(tokens, 0), pages, out, batch);
    return out;
  }
  Tensor attend(int layer) {
    return attend(cache.layer(layer), cache.batch(cache.group_of(layer)));
  }
  testing::AssertionResult is_unwritten(int layer) {
    return is_refused({"never written"}, [&] { attend(layer); });
  }

  KvCache cache{two_groups(GetParam())};
  SequenceId own = cache.add();
};

INSTANTIATE_TEST_SUITE_P(, Tenants, testing::ValuesIn(kStorages));

TEST_P(Tenants, AFailedWriteLeavesAnErrorUntilItsTokensAreDropped) {
  cache.reserve(Step{{own, 4}});
  EXPECT_TRUE(is_refused({"sizes"}, [&] { write(0, 3, 1); }));
  EXPECT_TRUE(is_unwritten(0));
  step(own, 4, 1);
  EXPECT_TRUE(is_unwritten(0));
  EXPECT_TRUE(is_refused({"never written"}, [&] { cache.read(own, 2, 3, filled(2, 0)); }));
  cache.read(own, 2, 4, filled(4, 0));

  step(cache.fork(own, 2), 1, 1);
  EXPECT_TRUE(is_unwritten(1));
  cache.truncate(own, 0);
  step(own, 4, 1);
  EXPECT_TRUE(is_all(attend(0), 1, 1e-6));
}

TEST_P(Tenants, ASkippedLayerIsAnErrorInThatLayerAlone) {
  cache.reserve(Step{{own, 3}});
  write(0, 3, 1);
  write(2, 3, 1);
  step(own, 1, 1);
  EXPECT_TRUE(is_all(attend(0), 1, 1e-6));
  EXPECT_TRUE(is_unwritten(1));
}

TEST_P(Tenants, AStepCanBeTakenBack) {
  step(own, 3, 1);
  const SequenceId other = cache.add();
  cache.reserve(Step{{other, 2}, {own, 6}});
  write(0, 8, 5);
  cache.cancel();
  EXPECT_EQ(cache.length(own), 3);
  EXPECT_EQ(cache.length(other), 0);
  EXPECT_EQ(cache.pages_free(0), 3);
  EXPECT_TRUE(is_refused({"no current step"}, [&] { cache.cancel(); }));
  step(own, 6, 1);
  EXPECT_TRUE(is_all(attend(0), 1, 1e-6));
  EXPECT_TRUE(is_all(attend(1), 1, 1e-6));
}

TEST_P(Tenants, ALayerMayBeWrittenInPartsButNotLeftSo) {
  cache.reserve(Step{{own, 2}});
  const auto first = static_cast<std::int64_t>(cache.batch(0).page_table.get({0, 0})) * 4;
  const KeyValues& pages = cache.layer(0);
  EXPECT_TRUE(is_refused({"never written"},
                         [&] { read_slots(cache.layer(1), Indices{first}, filled(1, 0)); }));
  write_slots(pages, Indices{first, -1}, filled(2, 1), filled(2, 1));
  EXPECT_TRUE(is_unwritten(0));
  write_slots({.k = pages.k, .k_scales = pages.k_scales}, Indices{first + 1}, filled(1, 1));
  EXPECT_TRUE(is_unwritten(0));
  for (const std::int64_t head : {1, 0}) {
    EXPECT_TRUE(is_unwritten(0));
    const auto of_head = [&](const Tensor& all) {
      return all.defined() ? all.slice(1, head, head + 1) : all;
    };
    write_slots({.k = of_head(pages.v), .k_scales = of_head(pages.v_scales)}, Indices{first + 1},
                of_head(filled(1, 1)));
  }
  EXPECT_TRUE(is_all(attend(0), 1, 1e-6));
  EXPECT_TRUE(is_refused({"has not reserved"}, [&] {
    write_slots(pages, Indices{first + 2}, filled(1, 1), filled(1, 1));
  }));
}

TEST_P(Tenants, APlanABatchAndSlotsEndWithTheirStep) {
  const std::function<void()> endings[] = {[&] { cache.reserve({}); },
                                           [&] { cache.cancel(); },
                                           [&] { cache.truncate(own, 1); },
                                           [&] { cache.keep(own, 0, Indices{1}); },
                                           [&] { cache.release(cache.fork(own)); },
                                           [&] {
                                             // The next sequence gets the same page and length.
                                             cache.release(own);
                                             step(own = cache.add(), 2, kSecret);
                                           }};
  const Tensor q = filled(2, 0);
  const Tensor out = filled(2, 0);
  for (const auto& end : endings) {
    cache.truncate(own, 0);
    step(own, 2, 1);
    const RaggedBatch batch = cache.batch(0);
    const Tensor slots = cache.slots(0);
    RaggedBatch copy = batch;
    copy.page_table = batch.page_table.to(DType::i64);
    const Plan plans[] = {{q, cache.layer(0), batch}, {q, cache.layer(0), copy}};
    for (const Plan& plan : plans) {
      plan.run(q, cache.layer(1), out);
    }
    end();
    for (const Plan& plan : plans) {
      EXPECT_TRUE(is_refused({"current step"}, [&] { plan.run(q, cache.layer(0), out); }));
    }
    EXPECT_TRUE(is_refused({"current step"}, [&] { attention(q, cache.layer(0), out, batch); }));
    EXPECT_TRUE(is_refused({"current step"}, [&] { write_slots(cache.layer(0), slots, q, q); }));
    EXPECT_TRUE(is_refused({"current step"}, [&] { read_slots(cache.layer(0), slots, out); }));
    EXPECT_TRUE(is_all(out, 1, 1e-6));
  }
}

TEST_P(Tenants, APlanServesOneGroupOfOneCache) {
  step(own, 2, 1);
  KvCache other(two_groups(GetParam()));
  const Tensor q = filled(2, 0);
  const Plan plan(q, cache.layer(0), cache.batch(0));
  const auto is_foreign = [&](const KeyValues& pages) {
    return is_refused({"current step"}, [&] { plan.run(q, pages, filled(2, 0)); });
  };
  EXPECT_TRUE(is_foreign(cache.layer(2)));
  EXPECT_TRUE(is_foreign(other.layer(0)));
  other.reserve(Step{{other.add(), 2}});
  other.write(0, q, q);
  EXPECT_TRUE(is_foreign(other.layer(0)));

  KeyValues values_alone = cache.layer(2);
  values_alone.k = values_alone.k.to(GetParam());
  EXPECT_TRUE(is_foreign(values_alone));
  KeyValues mixed = cache.layer(0);
  mixed.v = cache.layer(2).v;
  EXPECT_TRUE(is_refused({"layer 0"}, [&] { plan.run(q, mixed, filled(2, 0)); }));
}

TEST_P(Tenants, AnEditedBatchMaySeeLessButNotMore) {
  const SequenceId other = cache.add();
  step(other, 4, kSecret);
  cache.reserve(Step{{other, 1}, {own, 6}});
  write(0, 7, 1);
  const Tensor table = cache.batch(0).page_table;
  const auto over = [&](const Tensor& pages, std::int64_t length) {
    return attend(cache.layer(0),
                  {.q_starts = Indices{0, 1}, .kv_lens = Indices{length}, .page_table = pages});
  };
  EXPECT_TRUE(is_all(over(table.slice(0, 1, 2), 5), 1, 1e-6));
  EXPECT_TRUE(is_all(over(table.slice(0, 1, 2).slice(1, 1, 2), 2), 1, 1e-6));
  EXPECT_TRUE(is_refused({"no sequence"}, [&] { over(table.slice(0, 1, 2), 7); }));
  EXPECT_TRUE(is_refused({"no sequence"}, [&] { over(table.transpose(0, 1).slice(0, 0, 1), 8); }));
}

TEST_P(Tenants, AnotherThreadMayEndTheStepAtAnyTime) {
  std::atomic<bool> done = false;
  const std::jthread server([&] {
    for (int round = 0; round < 300; ++round) {
      const SequenceId id = cache.add();
      step(id, 4, round % 2 == 0 ? 1 : kSecret);
      cache.release(id);
    }
    done = true;
  });
  while (!done) {
    try {
      const Tensor out = attend(cache.layer(0), {.q_starts = Indices{0, 1},
                                                 .kv_lens = Indices{4},
                                                 .page_table = Tensor(Indices{0}).view({1, 1})});
      EXPECT_TRUE(is_all(out, 1, 1e-6) || is_all(out, kSecret, 1e-3));
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::invalid_argument);
    }
  }
}

TEST(Workspace, ServesOneRunAtATime) {
  // Starts a second run, on another thread, in the middle of the first.
  struct Interrupting : ThreadPool {
    int threads() const override { return 1; }
    void run(int /*count*/, Task task, void* context) override {
      if (const auto call = std::exchange(second, {})) {
        std::thread(call).join();
      }
      task(context, 0);
    }
    std::function<void()> second;
  } pool;
  const Tensor x = filled(4, 1).unsqueeze(0);
  const Plan plan(x, x, x, {.execution = {.pool = &pool}});
  std::vector<std::byte> workspace(plan.workspace_bytes());
  const auto run = [&] { plan.run(x, x, x, x.to(DType::f32), {.workspace = workspace}); };
  testing::AssertionResult refused = testing::AssertionFailure() << "there was no second run";
  pool.second = [&] { refused = is_refused({"another run"}, run); };
  run();
  EXPECT_TRUE(refused);
  run();
}

TEST(KvCache, ACacheWhoseMemoryWentToAnotherIsRefused) {
  KvCacheOptions options = two_groups(DType::f32);
  std::vector<std::byte> memory(KvCache::bytes_needed(options));
  options.memory = memory;
  KvCache first(options);
  first.reserve(Step{{first.add(), 1}});
  const KvCache second(options);
  EXPECT_TRUE(is_refused({"later cache"}, [&] { first.write(0, filled(1, 1), filled(1, 1)); }));
}

}  // namespace
}  // namespace flexattn::test
