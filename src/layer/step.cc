#include "layer/step.h"

#include <algorithm>

#include "cache/slots.h"
#include "cache/stamp.h"
#include "core/check.h"
#include "layer/checks.h"
#include "plan/page_table.h"

namespace flexattn {
namespace layer {
namespace {

// Calls `visit(request, tokens, first_key)`: a request's new tokens, and the key of the first.
template <class Visit>
void for_each_request(const RaggedBatch& batch, const Visit& visit) {
  const std::int64_t requests = batch.q_starts.size(0) - 1;
  const plan::Integers starts({"q_starts", batch.q_starts}, requests + 1);
  for (std::int64_t request = 0; request < requests; ++request) {
    const Span tokens{starts[request], starts[request + 1]};
    const std::int64_t keys = batch.kv_lens.defined()
                                  ? plan::Integers({"kv_lens", batch.kv_lens}, requests)[request]
                                  : tokens.size();
    require(keys >= tokens.size(), "kv_lens[", request, "] is ", keys,
            ", but must count the request's ", tokens.size(), " new tokens");
    visit(request, tokens, keys - tokens.size());
  }
}

}  // namespace

void StepTokens::take(const LayerStep& step, std::int64_t tokens) {
  // The views of a cache's step do not change while this lives.
  const cache::LayerAccess access(step.pages);
  cache_step_ = access.step(step.batch);
  access.check_step(cache::step_of(step.slots));
  positions_.resize(tokens);
  take_positions(step);
  take_lengths(step);
  slots_.clear();
  if (step.pages.k.defined()) {
    slots_.resize(tokens);
    take_slots(step);
  }
}

void StepTokens::take_positions(const LayerStep& step) {
  const RaggedBatch& batch = step.batch;
  const std::int64_t count = std::ssize(positions_);
  const Named given = step.rotary_positions.defined()
                          ? Named{"rotary_positions", step.rotary_positions}
                          : Named{"positions", batch.positions};
  if (given.tensor.defined()) {
    const plan::Integers positions = checked_positions(given, count);
    for (std::int64_t token = 0; token < count; ++token) {
      positions_[token] = positions[token];
    }
    return;
  }
  for_each_request(batch, [&](std::int64_t, Span tokens, std::int64_t first_key) {
    for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
      const std::int64_t parent = batch.parents.defined()
                                      ? plan::Integers({"parents", batch.parents}, count)[token]
                                      : token - tokens.begin - 1;
      positions_[token] = parent < 0 ? first_key : positions_[tokens.begin + parent] + 1;
    }
  });
}

void StepTokens::take_lengths(const LayerStep& step) {
  rotary_lengths_.resize(positions_.size());
  growths_.clear();
  growths_.reserve(step.batch.q_starts.size(0));
  window_ = step.batch.window;
  most_keys_ = 0;
  for_each_request(step.batch, [&](std::int64_t request, Span tokens, std::int64_t first_key) {
    if (tokens.empty()) {
      return;
    }
    most_keys_ = std::max(most_keys_, first_key + tokens.size());
    const auto [first, last] =
        std::ranges::minmax(std::span(positions_).subspan(tokens.begin, tokens.size()));
    std::int64_t length = last + 1;
    if (step.rotary_lengths.defined()) {
      length = plan::Integers({"rotary_lengths", step.rotary_lengths},
                              step.batch.q_starts.size(0) - 1)[request];
      require(length > 0, "rotary_lengths[", request, "] must be positive, but is ", length);
    } else if (first_key > 0) {
      growths_.push_back({first, length});
    }
    std::fill_n(rotary_lengths_.begin() + tokens.begin, tokens.size(), length);
  });
}

void StepTokens::check_fit(const Layer& layer) const {
  if (const Rotary& rotary = layer.config.rotary; rotary.long_frequencies.defined()) {
    const std::int64_t limit = rotary.original_length.value_or(0);
    for (const Span growth : growths_) {
      require(growth.begin > limit || growth.end <= limit, "a request grows from ", growth.begin,
              " to ", growth.end, " tokens, but past ", limit,
              " its rotary frequencies (longrope) are not those of its cached keys: compute it "
              "again from its first token, or give every step its final length in rotary_lengths");
    }
  }
  if (!layer.reach) {
    return;
  }
  const std::int64_t needed = std::min(layer.reach->window.value_or(most_keys_), most_keys_);
  const std::int64_t shown = std::min(window_.value_or(most_keys_), most_keys_);
  require(shown >= needed, "the step's window shows ", shown, " keys, but by its config.json the ",
          "layer sees ", needed, ": give its cache group the layer's window()");
  require(shown == needed || !layer.reach->mask_lacks_window, "by its config.json the layer has a ",
          "sliding_window of ", needed, ", but its mask and the step show ", shown,
          " keys: load it with AttentionLayer::load(folder, layer)");
}

void StepTokens::take_slots(const LayerStep& step) {
  const std::int64_t pages = step.pages.k.size(0);
  const std::int64_t page_size = step.pages.k.size(2);
  if (step.slots.defined()) {
    const plan::Integers slots({"slots", step.slots}, std::ssize(slots_));
    for (std::int64_t token = 0; token < std::ssize(slots_); ++token) {
      slots_[token] = slots[token];
      require(slots[token] >= -1 && slots[token] < pages * page_size, "slots[", token, "] is ",
              slots[token], ", but the pages have ", pages * page_size, " slots");
    }
  } else {
    const plan::PageTable table(step.batch, step.batch.q_starts.size(0) - 1, pages, page_size);
    for_each_request(step.batch, [&](std::int64_t request, Span tokens, std::int64_t first_key) {
      for (std::int64_t i = 0; i < tokens.size(); ++i) {
        const std::int64_t page = table.page(request, (first_key + i) / page_size);
        slots_[tokens.begin + i] = page * page_size + (first_key + i) % page_size;
      }
    });
  }
  sorted_slots_ = slots_;
  if (const auto twice = cache::repeated_slot(sorted_slots_)) {
    fail(ErrorCode::invalid_argument, "two new tokens have the slot ", *twice);
  }
}

void StepTokens::write(const KeyValues& pages, const Tensor& k, const Tensor& v,
                       const Execution& execution) const {
  cache::LayerAccess access(pages);
  access.check_step(cache_step_);
  access.check_in_step();
  cache::write_distinct_slots(access, pages, slots_, k, v, execution);
}

}  // namespace layer

LayerStep LayerStep::of(KvCache& cache, int layer) {
  const int group = cache.group_of(layer);
  return {.batch = cache.batch(group), .pages = cache.layer(layer), .slots = cache.slots(group)};
}

}  // namespace flexattn
