// An input is a list of steps, each a few calls of the C API. caller.cc judges every call.

#include <array>

#include "fuzz/steps.h"

namespace flexattn::fuzz {
namespace {

void use_tensors(Session& s) {
  Numbers sizes(s.between(0, 4));
  for (std::int64_t& size : sizes) {
    size = s.size(s.between(1, 5));
  }
  const auto dtype = [&] { return s.uint32(s.between(FLEXATTN_F32, FLEXATTN_FP8_E4M3)); };
  const flexattn_tensor* from = s.pointer(s.tensor(dtype(), sizes));
  const flexattn_tensor* to = s.pointer(s.tensor(dtype(), sizes, Use::output));
  FLEXATTN_CALL(s, tensor_copy, from, to);

  auto* zeros = s.result<flexattn_tensor>();
  const std::uint32_t rank = s.twist() ? FLEXATTN_MAX_RANK + 1 : sizes.size();
  const std::uint32_t type = dtype();
  if (FLEXATTN_CALL(s, tensor_zeros, type, rank, s.array(sizes), zeros)) {
    consume(zeros);
  }
}

void ask_system(Session& s) {
  FLEXATTN_CALL(s, get_system_info, s.tagged(flexattn_system_info{}, Use::output));
  if (FLEXATTN_MAKE(s, s.string, backend_detail, s.uint32(s.between(0, 2)))) {
    s.read_string();
  }
  expect(*flexattn_status_name(s.uint32(s.byte())) != 0 && *flexattn_version() != 0, "no name");
}

void free_handles(Session& s) {
  int bits = s.byte();
  const auto maybe_free = [&](auto& handle) {
    if (bits % 2 != 0) {
      handle.reset();
    }
    bits /= 2;
  };
  maybe_free(s.mask_mod);
  maybe_free(s.score_mod);
  maybe_free(s.block_mask);
  maybe_free(s.plan);
  maybe_free(s.cache);
  maybe_free(s.weight);
  maybe_free(s.constants);
}

constexpr std::array kSteps = {
    attend_dense,   attend_ragged,  run_plan,         merge,       make_mask_mod, make_score_mod,
    use_block_mask, move_slots,     step_cache,       edit_cache,  freeze_weight, use_weight,
    prune,          edit_constants, freeze_constants, use_tensors, ask_system,    free_handles};

void run(std::string_view input) {
  constexpr int kMaxSteps = 12;
  Session s(input);
  for (int i = 0; i < kMaxSteps && !s.empty(); ++i) {
    const auto step = kSteps[s.byte() % kSteps.size()];
    s.begin_step();
    step(s);
  }
}

}  // namespace

void consume(flexattn_tensor* made) {
  expect(made->owner != nullptr, "a new tensor has no owner");
  std::size_t bytes = element_bytes(made->dtype);
  for (std::uint32_t dim = 0; dim < made->rank; ++dim) {
    bytes *= made->sizes[dim];
  }
  static std::string copy;
  copy.assign(static_cast<const char*>(made->data), bytes);
  flexattn_tensor_release(made);
  expect(made->data == nullptr && made->owner == nullptr, "a released tensor is not zero");
}

Target capi_target() {
  Target target{"capi", run, {}, split_words("\x80 \x83 \xa0 \xb0 \xc0 \xd0 \xe0 \xff \x01 \x02")};
  for (std::size_t i = 0; i < 8 * kSteps.size(); ++i) {
    target.seeds.push_back(random_seed(i % kSteps.size(), i < 4 * kSteps.size() ? 64 : 160, i));
  }
  return target;
}

}  // namespace flexattn::fuzz
