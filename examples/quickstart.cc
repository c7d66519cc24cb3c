// examples/quickstart.cc: causal attention within packed documents, with ALiBi.
#include <flexattn/flexattn.h>

#include <cstdio>
#include <vector>

namespace fa = flexattn;

int main() {
  const int heads = 2, n = 1000, dim = 64;
  std::vector<int> doc_ids(600, 0);  // Two documents, of 600 and 400 tokens.
  doc_ids.resize(n, 1);
  std::vector<float> slope_values = {0.5F, 0.25F};

  fa::Captured doc(doc_ids), slopes(slope_values);
  fa::MaskMod packed([&](auto, auto, auto q, auto kv) { return q >= kv && doc(q) == doc(kv); });
  fa::ScoreMod alibi(
      [&](auto score, auto, auto h, auto q, auto kv) { return score + slopes(h) * (kv - q); });
  auto mask = fa::BlockMask::create(packed, {.q_len = n, .kv_len = n});

  // A Tensor can also view your own memory, with any strides.
  auto tensor = [&] { return fa::Tensor::zeros(fa::DType::bf16, {1, heads, n, dim}); };
  fa::Tensor q = tensor(), k = tensor(), v = tensor(), out = tensor();
  v.set({0, 0, 600, 0}, 1.0);
  fa::attention(q, k, v, out, {.score_mod = alibi, .block_mask = mask});

  // Prints: 62% skipped, out = 0.38
  std::printf("%.0f%% skipped, out = %.2f\n", mask.sparsity(), out.get({0, 0, 601, 0}));
}
