// examples/quantization_error.cc: what each storage dtype of a cache costs in accuracy, on Gaussian
// data, and with one channel of the keys 20 times as large as the others, or offset by 100.
#include <flexattn/flexattn.h>

#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <utility>
#include <vector>

namespace fa = flexattn;

double relative_error(const fa::Tensor& actual, const fa::Tensor& exact) {
  double error = 0, norm = 0;
  for (std::int64_t i = 0; i < exact.numel(); ++i) {
    error += std::pow(actual.data_as<float>()[i] - exact.data_as<float>()[i], 2);
    norm += std::pow(exact.data_as<float>()[i], 2);
  }
  return std::sqrt(error / norm);
}

int main() {
  std::mt19937 engine(1);
  auto normal = [&](int tokens) {
    std::vector<float> values(tokens * 128);
    for (float& value : values) {
      value = std::normal_distribution<float>()(engine);
    }
    return fa::Tensor(std::move(values)).view({tokens, 1, 128});
  };
  auto attend = [](const fa::Tensor& q, const fa::Tensor& k, const fa::Tensor& v) {
    auto dense = [](const fa::Tensor& tokens) { return tokens.transpose(0, 1).unsqueeze(0); };
    fa::Tensor out = fa::Tensor::empty(fa::DType::f32, q.sizes());
    fa::attention(dense(q), dense(k), dense(v), dense(out),
                  {.execution = {.backend = fa::Backend::reference}});
    return out;
  };
  const fa::Tensor q = normal(64), plain = normal(1024), v = normal(1024);
  for (const auto& [factor, offset] : {std::pair(1, 0), std::pair(20, 0), std::pair(1, 100)}) {
    const fa::Tensor k = plain.to(fa::DType::f32);
    for (int i = 0; i < 1024; ++i) {
      k.set({i, 0, 0}, k.get({i, 0, 0}) * factor + offset);
    }
    for (auto dtype : {fa::DType::f16, fa::DType::bf16, fa::DType::i8, fa::DType::fp8_e4m3,
                       fa::DType::q8_0, fa::DType::q4_0}) {
      fa::KvCache cache(
          {.groups = {{.layers = {0}, .pages = 32}}, .kv_heads = 1, .qk_dim = 128, .dtype = dtype});
      const fa::Append all{cache.add(), 1024};
      cache.reserve({&all, 1});
      cache.write(0, k, v);
      const fa::Tensor stored_k = fa::Tensor::empty(fa::DType::f32, k.sizes());
      const fa::Tensor stored_v = fa::Tensor::empty(fa::DType::f32, v.sizes());
      cache.read(all.sequence, 0, 0, stored_k, stored_v);
      std::printf("x%-2d +%-3d %-8s %.1e\n", factor, offset, std::string(to_string(dtype)).c_str(),
                  relative_error(attend(q, stored_k, stored_v), attend(q, k, v)));
    }
  }
}
