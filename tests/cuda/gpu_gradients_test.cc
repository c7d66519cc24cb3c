// The backward pass on tensors that lie on a real GPU. See gpu_test.cc.

#include <gtest/gtest.h>

#include "cuda/compiler.h"
#include "cuda/on_gpu.h"
#include "plan/status.h"
#include "support/errors.h"
#include "support/gradients.h"
#include "support/oracle.h"

namespace flexattn::test {
namespace {

using Int = std::int64_t;

// After the forward pass. Every gradient is poisoned, in an allocation of exactly its size.
struct GpuBackward {
  GpuBackward(const Problem& problem, const Loss& loss, const Execution& execution)
      : forward(problem, execution), host(make_gradients(problem, loss)) {
    forward.call();
    for (Tensor Gradients::* field : {&Gradients::out, &Gradients::lse, &Gradients::q,
                                      &Gradients::k, &Gradients::v, &Gradients::sinks}) {
      gpu.*field = to_gpu(host.*field);
    }
    const std::vector<Captured> tables = forward.options.score_mod.captures();
    for (const auto& [table, gradient] : host.captures) {
      gpu.captures.push_back(
          {*std::ranges::find(tables, table.name(), &Captured::name), to_gpu(gradient)});
    }
  }

  void call() const {
    attention_backward(forward.q, forward.k, forward.v, forward.out, gpu, forward.options);
  }

  NamedGradients take() const {
    void* stream = forward.options.execution.stream;
    for (Tensor Gradients::* field :
         {&Gradients::q, &Gradients::k, &Gradients::v, &Gradients::sinks}) {
      if ((host.*field).defined()) {
        copy_back(host.*field, gpu.*field, stream);
      }
    }
    for (std::size_t index = 0; index < host.captures.size(); ++index) {
      copy_back(host.captures[index].gradient, gpu.captures[index].gradient, stream);
    }
    return take_gradients(host);
  }

  GpuCall forward;
  Gradients host;
  Gradients gpu;
};

void expect_right(const Problem& problem, const Loss& loss, const Execution& execution) {
  const GpuBackward backward(problem, loss, execution);
  backward.call();
  EXPECT_TRUE(GradientOracle(problem, loss).accepts(backward.take())) << problem.describe();
}

// No length divides by a tile, and the tables have every grain.
Problem learning_problem(DType dtype, std::int64_t dim, std::int64_t q_len = 141,
                         std::int64_t kv_len = 203) {
  const std::vector<Captured> tables = {
      Captured(random_tensor(DType::f32, {4}, 1), "gain"),
      Captured(random_tensor(DType::bf16, {kv_len}, 2), "by_kv"),
      Captured(random_tensor(DType::f32, {4, q_len + kv_len - 1}, 3), "relative"),
      Captured(random_tensor(DType::f16, {q_len, 3}, 4, 0.5), "left"),
      Captured(random_tensor(DType::f32, {kv_len, 3}, 5, 0.5), "right")};
  return {
      dtype,
      {2, 4, 2, q_len, kv_len, dim},
      {.score_mod = ScoreMod::parse(
           "score + gain[h] * by_kv[kv] + relative[h, kv - q] + dot(left[q], right[kv])", tables),
       .block_mask = BlockMask::create(MaskMod::parse("(kv <= q + 70) & (kv // 16 % 5 != 1)"),
                                       {{}, {}, q_len, kv_len, 100, 37}),
       .sinks = random_tensor(DType::f32, {4}, 6),
       .kv_lens = integers({kv_len, kv_len - 75})}};
}

// Each size is at the edge of a tile shape, or comes in pieces.
TEST(GpuGradients, HeadSizesOfEveryTileShape) {
  on_gpu_targets([](const Execution& execution) {
    std::size_t round = 0;
    for (const auto& [qk_dim, v_dim] : {std::pair(128, 128),
                                        {32, 256},
                                        {128, 96},
                                        {160, 160},
                                        {192, 128},
                                        {256, 256},
                                        {256, 40},
                                        {320, 328},
                                        {100, 400}}) {
      const DType dtype = kDTypes[++round % 3];
      if (takes_turn()) {
        const Problem problem(dtype, {2, 2, 1, 150, 281, qk_dim, v_dim},
                              {.mask_mod = masks::causal(), .q_offset = 131});
        expect_right(problem, Loss(problem), execution);
      }
    }
  });
}

TEST(GpuGradients, TensorsOfAnyLayout) {
  on_gpu_targets([](const Execution& execution) {
    for (const Layout layout : kLayouts) {
      Problem problem = learning_problem(DType::bf16, 40);
      for (Tensor* tensor : {&problem.q, &problem.k, &problem.v}) {
        *tensor = guarded_copy(*tensor, tensor->dtype(), layout);
      }
      problem.out_layout = layout;
      expect_right(problem, Loss(problem), execution);
    }
  });
}

TEST(GpuGradients, OnlyThoseOfTablesChangeBetweenRuns) {
  on_gpu_targets([](const Execution& execution) {
    const Problem problem(
        DType::bf16, {3, 4, 2, 523, 601, 128, 128, true},
        {.mask_mod = masks::causal(), .sinks = random_tensor(DType::f32, {4}, 1)});
    const Loss loss(problem);
    const GpuBackward backward(problem, loss, execution);
    backward.call();
    const NamedGradients first = backward.take();
    EXPECT_TRUE(GradientOracle(problem, loss).accepts(first));
    for (int round = 1; round < 20; ++round) {
      const GpuBackward again(problem, loss, execution);
      again.call();
      ASSERT_TRUE(same_bits(again.take(), first)) << "run " << round;
    }
  });
}

// The first request's queries and keys, as a call of their own.
std::pair<Problem, Loss> first_request(Problem problem, Loss loss) {
  for (Tensor* tensor : {&problem.q, &problem.k, &problem.v, &loss.d_out, &loss.d_lse}) {
    *tensor = tensor->slice(0, 0, 1);
  }
  return {problem, loss};
}

// Alone, each segment of a sum has a block of its own. In a large batch one block makes them all.
// Some rows of the second mod have a coarse lse, and its hidden key is not finite.
TEST(GpuGradients, ARequestHasTheSameBitsAloneAndInABatch) {
  on_gpu_targets([](const Execution& execution) {
    for (const DType dtype : kDTypes) {
      for (const char* text : {"", "where(kv == 700, -inf, where(q % 500 == 3, -1e9, score))"}) {
        if (!takes_turn()) {
          continue;
        }
        Problem batch(dtype, {24, 1, 1, 1100, 1300, 24},
                      {.mask_mod = masks::causal(), .q_offset = 200});
        if (*text != 0) {
          batch.options.score_mod = ScoreMod::parse(text);
          batch.score_size.exact_from = 1e8;
          fill(batch.v.slice(2, 700, 701), kNan);
        }
        const Loss losses(batch);
        const auto [problem, loss] = first_request(batch, losses);
        const NamedGradients alone = differentiate(problem, loss, execution);
        EXPECT_TRUE(GradientOracle(problem, loss).accepts(alone)) << problem.describe();
        for (const auto& [name, gradient] : differentiate(batch, losses, execution)) {
          EXPECT_TRUE(same_bits(gradient.slice(0, 0, 1), alone.at(name)))
              << name << " of " << problem.describe();
        }
      }
    }
  });
}

// A group's heads share bands, unless the score mod tells them apart, and the keys are split.
TEST(GpuGradients, FewQueries) {
  on_gpu_targets([](const Execution& execution) {
    const Captured gate(random_tensor(DType::f32, {1500}, 1), "gate");
    for (const auto& [score, mask] : {std::pair("score", "kv <= q"),
                                      {"score * gate[kv]", "(kv // 100 + h) % 3 != 0"},
                                      {"score + gate[h] * (kv - q) / 999", "kv <= q"}}) {
      if (!takes_turn()) {
        continue;
      }
      for (const Shape& shape :
           {Shape{2, 12, 2, 1, 1500}, Shape{1, 14, 2, 50, 700}, Shape{1, 131, 1, 2, 600}}) {
        const Problem problem(DType::bf16, shape,
                              {.score_mod = ScoreMod::parse(score, {gate}),
                               .mask_mod = MaskMod::parse(mask),
                               .q_offset = shape.kv_len - shape.q_len});
        expect_right(problem, Loss(problem), execution);
      }
    }
  });
}

// The requests of a shared K or V follow each other within one sum, which few keys cut into parts.
TEST(GpuGradients, ManyRequestsShareKeysOrValues) {
  on_gpu_targets([](const Execution& execution) {
    for (const auto& [keys, values] : {std::pair(1, 1), {1, 7}, {7, 1}}) {
      Problem problem(DType::bf16, {7, 2, 1, 300, 200},
                      {.kv_lens = integers({130, 0, 200, 64, 3, 200, 129})});
      problem.k = problem.k.slice(0, 0, keys);
      problem.v = problem.v.slice(0, 0, values);
      expect_right(problem, Loss(problem), execution);
    }
  });
}

// Early keys have weights near 2^-28, and their gradients are large enough for f16 all the same.
TEST(GpuGradients, F16KeepsSmallWeights) {
  on_gpu_targets([](const Execution& execution) {
    const Problem problem(DType::f16, {1, 1, 1, 300, 200, 64},
                          {.score_mod = ScoreMod::parse("score + kv / 12")});
    Loss loss(problem);
    loss.d_out = random_tensor(DType::f16, loss.d_out.sizes(), 1, 4096);
    expect_right(problem, loss, execution);
  });
}

// Every term of dV has one sign, so sums that are rounded towards zero would fall short.
TEST(GpuGradients, LongSumsDoNotDrift) {
  on_gpu_targets([](const Execution& execution) {
    for (const DType dtype : {DType::f16, DType::f32}) {
      const Problem problem(dtype, {1, 8, 1, 1 << 17, 3, 8});
      Loss loss(problem, false);
      fill(loss.d_out, 0.01);
      expect_right(problem, loss, execution);
      const Problem wide(dtype, {1, 1, 1, 3, 70001, 8});
      expect_right(wide, Loss(wide), execution);
    }
  });
}

// With fewer queries, the forward pass would take the decode kernel.
TEST(GpuGradients, NewLengthsAndValuesCompileNothing) {
  on_gpu_targets([](const Execution& execution) {
    std::int64_t compiled = 0;
    for (const auto& [q_len, kv_len] : {std::pair(141, 203), {9, 90}, {128, 192}}) {
      const Problem problem = learning_problem(DType::bf16, 40, q_len, kv_len);
      expect_right(problem, Loss(problem), execution);
      EXPECT_TRUE(compiled == 0 || compiled == cuda::compilations()) << q_len << " x " << kv_len;
      compiled = cuda::compilations();
    }
  });
}

// Work on any other stream would end the capture, or would be missing from the graph.
TEST(GpuGradients, ACallIsCapturedOnTheCallersStream) {
  on_gpu_targets([](Execution execution) {
    const Stream stream;
    execution.stream = stream.get();
    const Problem problem = learning_problem(DType::bf16, 40);
    const Loss loss(problem);
    const GpuBackward backward(problem, loss, execution);
    backward.call();
    const GpuBackward captured(problem, loss, execution);
    CUgraph graph = nullptr;
    FLEXATTN_CUDA(cuStreamBeginCapture, stream.get(), CU_STREAM_CAPTURE_MODE_GLOBAL);
    EXPECT_NO_THROW(captured.call());
    FLEXATTN_CUDA(cuStreamEndCapture, stream.get(), &graph);
    EXPECT_TRUE(is_all(captured.take().at("k"), kNan)) << "capturing ran something";
    CUgraphExec replay = nullptr;
    FLEXATTN_CUDA(cuGraphInstantiateWithFlags, &replay, graph, 0);
    for (int round = 0; round < 2; ++round) {
      FLEXATTN_CUDA(cuGraphLaunch, replay, stream.get());
      EXPECT_TRUE(GradientOracle(problem, loss).accepts(captured.take()));
    }
    FLEXATTN_CUDA(cuGraphExecDestroy, replay);
    FLEXATTN_CUDA(cuGraphDestroy, graph);
  });
}

TEST(GpuGradients, TheStatusTellsOfAFault) {
  on_gpu_targets([](const Execution& execution) {
    const Captured bias(random_tensor(DType::f32, {99}, 1), "bias");
    Problem problem(DType::bf16, {.q_len = 70, .kv_len = 100},
                    {.score_mod = ScoreMod::parse("score + bias[kv]", {bias})});
    problem.options.kv_lens = integers({99});
    GpuBackward backward(problem, Loss(problem), execution);
    AttentionOptions& options = backward.forward.options;
    options.status = to_gpu(integers({-1}));
    for (const std::int64_t kv_len : {100, 99}) {
      options.kv_lens = integers({kv_len});
      backward.call();
      const Tensor status = integers({-1});
      copy_back(status, options.status);
      EXPECT_EQ(status.get({0}), kv_len == 100 ? plan::table_status(plan::ModKind::score, 0) : 0);
    }
  });
}

// The table changes after the forward pass, so the backward pass is the first to fault.
TEST(GpuGradients, AFaultSpoilsItsRowsAndFailsTheNextCall) {
  on_gpu_targets([](const Execution& execution) {
    const Tensor places = Tensor::zeros(DType::i32, {100});
    const Captured bias(random_tensor(DType::f32, {3}, 1), "bias");
    const Problem problem(DType::bf16, {.q_len = 100, .kv_len = 100},
                          {.score_mod = ScoreMod::parse("score + bias[place[q] + kv % 3]",
                                                        {bias, Captured(places, "place")}),
                           .mask_mod = masks::causal()});
    const GpuBackward backward(problem, Loss(problem), execution);
    backward.call();
    const NamedGradients sound = backward.take();
    fill(places.slice(0, 70, 71), 1);
    const std::vector<Captured> tables = backward.forward.options.score_mod.captures();
    const cuda::DeviceGuard guard(0);
    cuda::upload(std::ranges::find(tables, "place", &Captured::name)->values().mutable_data(),
                 bytes_of(places), nullptr);
    backward.call();
    const NamedGradients got = backward.take();
    EXPECT_TRUE(is_all(got.at("q").slice(2, 70, 71), kNan));
    EXPECT_TRUE(same_bits(got.at("q").slice(2, 0, 70), sound.at("q").slice(2, 0, 70)));
    EXPECT_TRUE(is_all(got.at("table bias").slice(0, 2, 3), kNan));
    for (const char* name : {"k", "v"}) {
      EXPECT_TRUE(is_all(got.at(name).slice(2, 0, 71), kNan)) << name;
      EXPECT_TRUE(same_bits(got.at(name).slice(2, 71, 100), sound.at(name).slice(2, 71, 100)));
    }
    EXPECT_TRUE(fails_with(ErrorCode::mod_fault, {"'bias'"}, [&] { backward.call(); }));
  });
}

void expect_right_both_ways(const Problem& problem, const Execution& execution) {
  EXPECT_TRUE(Oracle(problem).accepts(run(problem, execution))) << problem.describe();
  expect_right(problem, Loss(problem), execution);
}

// With Q = 0 and the identity for V and dO, the output and dV each show every pair's factor. The
// first two shapes have few enough rows for the decode kernel, and fold their heads.
TEST(GpuDropout, DropsWhatTheCpuDrops) {
  on_gpu_targets([](const Execution& execution) {
    const auto zeros_of = [](const Tensor& tensor) {
      return tabulate(DType::f32, tensor.sizes(),
                      [&](const Dims& i) { return tensor.get(i) == 0; });
    };
    for (const auto& [heads, q_len] : {std::pair(4, 1), {4, 3}, {1, 128}}) {
      Problem problem(DType::bf16, {2, 2 * heads, 2, q_len, 128, 128},
                      {.q_offset = Int{1} << 33,
                       .kv_offset = (Int{1} << 32) - 50,
                       .head_offset = 5,
                       .dropout = 0.3,
                       .dropout_seed = 0xFEDCBA9876543210});
      fill(problem.q, 0);
      problem.v =
          tabulate(DType::bf16, problem.v.sizes(), [](const Dims& i) { return i[2] == i[3]; });
      Loss loss(problem);
      loss.d_out = tabulate(DType::bf16, loss.d_out.sizes(),
                            [&](const Dims& i) { return i[1] * q_len % 128 + i[2] == i[3]; });
      EXPECT_TRUE(same_bits(zeros_of(run(problem, execution).out), zeros_of(run(problem, {}).out)));
      EXPECT_TRUE(same_bits(zeros_of(differentiate(problem, loss, execution).at("v")),
                            zeros_of(differentiate(problem, loss, {}).at("v"))));
    }
  });
}

// Long sums come in parts, and the widest heads in pieces.
TEST(Sanitized, DropoutInEveryTileShape) {
  on_gpu_targets([](const Execution& execution) {
    for (const auto& [dtype, shape] : {std::pair(DType::bf16, Shape{1, 2, 1, 150, 1100, 128}),
                                       {DType::f16, Shape{1, 2, 2, 1100, 150, 40}},
                                       {DType::bf16, Shape{2, 2, 1, 70, 141, 256}}}) {
      if (takes_turn()) {
        expect_right_both_ways({dtype, shape, {.dropout = 0.2, .dropout_seed = 9}}, execution);
      }
    }
    for (const auto& [dtype, dim] : {std::pair(DType::bf16, 128), {DType::f16, 300}}) {
      if (takes_turn()) {
        Problem problem = learning_problem(dtype, dim);
        problem.options.dropout = 0.5;
        expect_right_both_ways(problem, execution);
      }
    }
  });
}

// The careful kernels take the rows that have a coarse lse, or meet the hidden value.
TEST(GpuDropout, GoesWithHugeBiasesAndValuesThatAreNotFinite) {
  on_gpu_targets([](const Execution& execution) {
    Problem problem(
        DType::bf16, {2, 2, 1, 300, 300, 64},
        {.score_mod = ScoreMod::parse("where(kv == 70, -inf, where(q == 3, -1e9, score))"),
         .dropout = 0.4});
    problem.score_size.exact_from = 1e8;
    fill(problem.v.slice(2, 70, 71), kNan);
    expect_right_both_ways(problem, execution);
  });
}

TEST(Sanitized, GradientsBesideADocumentThatIsNotFinite) {
  on_gpu_targets([](const Execution& execution) {
    const Tensor ids = tabulate(DType::i32, {150}, [](const Dims& i) { return i[0] >= 90; });
    for (const auto& [dtype, dim] :
         {std::pair(DType::bf16, 128), {DType::f16, 300}, {DType::f32, 23}}) {
      if (!takes_turn()) {
        continue;
      }
      const Problem problem(dtype, {1, 2, 1, 150, 150, dim}, {.mask_mod = masks::document(ids)});
      const Loss loss(problem);
      const NamedGradients clean = differentiate(problem, loss, execution);
      for (const Tensor& tensor : {problem.q, problem.k, problem.v, loss.d_out}) {
        fill(tensor.slice(2, 95, 96), kInf);
      }
      for (const auto& [name, gradient] : differentiate(problem, loss, execution)) {
        EXPECT_TRUE(same_bits(gradient.slice(2, 0, 90), clean.at(name).slice(2, 0, 90))) << name;
      }
    }
  });
}

// With this many heads, a call finds each square's visible pairs once, and each block takes several
// works: of one step and of many, copied by TMA and by threads.
TEST(Sanitized, GradientsUnderMasksThatManyHeadsShare) {
  on_gpu_targets([](const Execution& execution) {
    if (!takes_turn()) {
      return;
    }
    const Captured doc(tabulate(DType::i32, {601}, [](const Dims& i) { return i[0] / 170; }),
                       "doc");
    const MaskMod mod = MaskMod::parse("(doc[q] == doc[kv]) & (q + 99 * b >= kv)", {doc});
    Problem problem(
        DType::bf16, {2, 32, 16, 601, 601, 8},
        {.block_mask = BlockMask::create(mod, {2, {}, 601, 601}), .kv_lens = integers({601, 400})});
    const Loss loss(problem);
    GpuBackward backward(problem, loss, execution);
    backward.call();
    EXPECT_TRUE(GradientOracle(problem, loss).accepts(backward.take()));

    AttentionOptions& options = backward.forward.options;
    options.block_mask = {};
    options.mask_mod = mod;
    options.q_offset = 1;
    options.status = to_gpu(integers({0}));
    backward.call();
    const Tensor status = integers({0});
    copy_back(status, options.status);
    EXPECT_EQ(status.get({0}), plan::table_status(plan::ModKind::mask, 0));
    EXPECT_TRUE(is_all(backward.take().at("q").slice(0, 0, 1).slice(2, 600, 601), kNan));
  });
}

TEST(Sanitized, GradientsInParts) {
  on_gpu_targets([](const Execution& execution) {
    for (const auto& [q_len, kv_len] : {std::pair(1100, 70), {3, 1100}}) {
      if (takes_turn()) {
        const Problem problem(DType::bf16, {1, 2, 1, q_len, kv_len, 100, 21});
        expect_right(problem, Loss(problem), execution);
      }
    }
  });
}

TEST(Sanitized, GradientsOfRaggedLengthsAndExactTables) {
  on_gpu_targets([](const Execution& execution) {
    for (const auto& [dtype, dim] :
         {std::pair(DType::bf16, 128), {DType::f16, 300}, {DType::f32, 23}}) {
      if (takes_turn()) {
        const Problem problem = learning_problem(dtype, dim);
        expect_right(problem, Loss(problem), execution);
      }
    }
  });
}

}  // namespace
}  // namespace flexattn::test
