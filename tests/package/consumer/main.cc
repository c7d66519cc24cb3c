#include <flexattn/flexattn.h>

#include <cstdio>
#include <vector>

namespace fa = flexattn;

int main() {
  std::vector<float> zeros(4), positions = {0, 1, 2, 3}, means(4);
  const fa::Dims sizes = {1, 1, 4, 1};
  const fa::Tensor q(zeros.data(), sizes), v(positions.data(), sizes), out(means.data(), sizes);
  const fa::MaskMod causal([](auto, auto, auto query, auto key) { return query >= key; });
  fa::attention(q, q, v, out, {.mask_mod = causal});
  try {
    fa::attention(q, q, v.slice(2, 0, 3), out);
  } catch (const fa::Error& error) {
    std::printf("flexattn %s: mean %.1f, caught code %d\n", fa::system_info().version.c_str(),
                means[3], static_cast<int>(error.code()));
  }
}
