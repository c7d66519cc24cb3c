// The steps on pages and the KV cache.

#include <algorithm>

#include "fuzz/steps.h"

namespace flexattn::fuzz {
namespace {

void make_cache(Session& s) {
  s.sequences.clear();
  std::vector<flexattn_layer_group> groups(s.between(1, 2));
  std::int32_t next_layer = 0;
  for (flexattn_layer_group& group : groups) {
    std::vector<std::int32_t> layers(s.between(1, 2));
    std::ranges::generate(layers, [&] { return s.int32(next_layer++); });
    group = {0,
             s.array(layers),
             s.length_of(layers.size()),
             s.number(s.pick({24, 9, 2})),
             s.number(s.pick({0, 0, 1, 6})),
             s.number(s.pick({0, 0, 3}))};
  }
  flexattn_cache_options options{};
  options.groups = s.tagged_array(groups);
  options.group_count = s.length_of(groups.size());
  options.kv_heads = s.number(s.between(1, 2));
  options.qk_dim = s.number(s.pick({8, 5, 17}));
  options.v_dim = s.number(s.pick({0, 4}));
  options.latent = s.uint32(s.one_in(4) ? 1 : 0);
  options.dtype =
      s.uint32(s.pick<int>({0, FLEXATTN_F32, FLEXATTN_F16, FLEXATTN_I8, FLEXATTN_FP8_E4M3}));
  options.page_size = s.number(s.pick({4, 1, 3, 0}));
  auto* bytes = s.result<std::uint64_t>();
  const bool known = FLEXATTN_CALL(s, cache_bytes_needed, s.tagged(options), bytes);
  // ASan sees the ends of the caller's memory, but not those of a mapping.
  if (known && !s.one_in(4)) {
    s.memory(*bytes, options.memory, options.memory_bytes);
  }
  // A step in a vast cache may copy vast pages.
  if (FLEXATTN_MAKE(s, s.cache, cache_create, s.tagged(options)) && *bytes > 1 << 22) {
    s.cache.reset();
  }
}

// Makes a cache with sequences if there is none. All zero if that fails.
flexattn_cache_info some_cache(Session& s) {
  if (!s.cache) {
    make_cache(s);
  }
  for (std::size_t i = s.sequences.size(); i < 2; ++i) {
    if (auto* added = s.result<flexattn_sequence>();
        FLEXATTN_CALL(s, cache_add, s.cache.get(), added)) {
      s.sequences.push_back(*added);
    }
  }
  auto* info = s.tagged(flexattn_cache_info{}, Use::output);
  return FLEXATTN_CALL(s, cache_get_info, s.cache.get(), info) ? Caller::untagged(info)
                                                               : flexattn_cache_info{};
}

// It may have been released.
flexattn_sequence some_sequence(Session& s, std::size_t index) {
  return s.uint64(
      s.sequences.empty() ? 1 : static_cast<std::int64_t>(s.sequences[index % s.sequences.size()]));
}

// The groups' free pages and the sequences' lengths, with -1 for those that there are not.
Numbers state_of(const Session& s) {
  Numbers state(2 + s.sequences.size(), -1);
  flexattn_cache_pages_free(s.cache.get(), 0, &state[0], nullptr);
  flexattn_cache_pages_free(s.cache.get(), 1, &state[1], nullptr);
  for (std::size_t i = 0; i < s.sequences.size(); ++i) {
    flexattn_cache_length(s.cache.get(), s.sequences[i], &state[2 + i], nullptr);
  }
  return state;
}

struct Tokens {
  const flexattn_tensor* k;
  const flexattn_tensor* v;
};

Tokens tokens_of(Session& s, const Numbers& rows, std::int64_t qk_dim, std::int64_t v_dim,
                 bool latent, Use use) {
  const std::uint32_t dtype = s.float_dtype();
  return {s.pointer(s.tensor(dtype, with(rows, qk_dim), use)),
          latent ? nullptr : s.pointer(s.tensor(dtype, with(rows, v_dim), use))};
}

void attend_in_cache(Session& s, const flexattn_cache_info& info, std::int64_t requests,
                     std::int64_t tokens) {
  flexattn_cache* cache = s.cache.get();
  const std::int32_t layer = s.int32(s.between(0, 1));
  const Tokens given =
      tokens_of(s, {tokens, info.kv_heads}, info.qk_dim, info.v_dim, info.latent != 0, Use::input);
  FLEXATTN_CALL(s, cache_write, cache, layer, given.k, given.v, s.execution());

  auto* group = s.result<std::int32_t>();
  s.pass_on();
  auto* pages = s.tagged(flexattn_key_values{}, Use::output);
  auto* batch = s.tagged(flexattn_ragged_batch{}, Use::output);
  if (!FLEXATTN_CALL(s, cache_group_of, cache, layer, group) ||
      !FLEXATTN_CALL(s, cache_layer, cache, s.int32(layer), pages) ||
      !FLEXATTN_CALL(s, cache_batch, cache, s.int32(*group), batch) ||
      !FLEXATTN_CALL(s, cache_slots, cache, s.int32(*group), s.result<flexattn_tensor>()) ||
      s.one_in(2)) {
    return;
  }
  const Shape shape{.ragged = true, .batch = requests, .heads = info.kv_heads, .q_len = tokens};
  const flexattn_tensor* q = s.pointer(s.tensor(FLEXATTN_F32, with(shape.rows(), info.qk_dim)));
  const flexattn_tensor* out =
      s.pointer(s.tensor(FLEXATTN_F32, with(shape.rows(), info.v_dim), Use::output));
  FLEXATTN_CALL(s, attention_ragged, q, pages, out, batch, s.tagged(attention_options(s, shape)));
}

}  // namespace

void move_slots(Session& s) {
  Shape shape = choose_shape(s);
  make_paged(s, shape);
  const bool reads = s.one_in(2);
  const flexattn_key_values pages = key_values(s, shape, reads ? Use::input : Use::output);
  Numbers slots(s.between(0, std::min<std::int64_t>(shape.kv_len * shape.page_size, 9) + 1));
  std::ranges::generate(slots, [next = -1]() mutable { return next++; });
  const flexattn_tensor* given_slots = s.pointer(s.integers(slots));
  const Tokens given = tokens_of(s, {std::ssize(slots), shape.kv_heads}, shape.qk_dim, shape.v_dim,
                                 pages.v.data == pages.k.data, reads ? Use::output : Use::input);
  const flexattn_execution* execution = s.execution();
  if (reads) {
    FLEXATTN_CALL(s, read_slots, s.tagged(pages), given_slots, given.k, given.v, execution);
  } else {
    FLEXATTN_CALL(s, write_slots, s.tagged(pages), given_slots, given.k, given.v, execution);
  }
}

void step_cache(Session& s) {
  const flexattn_cache_info info = some_cache(s);
  std::vector<flexattn_append> step(s.pick({1, 2, 2, 3, 0}));
  std::size_t index = s.byte();
  std::uint64_t tokens = 0;
  for (flexattn_append& request : step) {
    request = {some_sequence(s, index++), s.number(s.pick({1, 5, 0, 13}))};
    tokens += request.tokens;
  }
  const flexattn_append* given = s.array(step);
  const std::int64_t requests = s.length_of(step.size());
  const Numbers before = state_of(s);
  std::int64_t needed = 0;
  flexattn_cache_pages_needed(s.cache.get(), given, requests, 0, &needed, nullptr);
  FLEXATTN_CALL(s, cache_pages_needed, s.cache.get(), given, requests, s.int32(0),
                s.result<std::int64_t>());
  if (!FLEXATTN_CALL(s, cache_reserve, s.cache.get(), given, requests)) {
    expect(state_of(s) == before, "a reserve that failed changed the cache");
    return;
  }
  expect(state_of(s)[0] == before[0] - needed, "a reserve took other pages than it needed");
  if (tokens <= 256 && !s.one_in(3)) {
    attend_in_cache(s, info, requests, static_cast<std::int64_t>(tokens));
  }
}

void edit_cache(Session& s) {
  if (!s.cache) {
    step_cache(s);
  }
  const flexattn_cache_info info = some_cache(s);
  flexattn_cache* cache = s.cache.get();
  const flexattn_sequence sequence = some_sequence(s, s.byte());
  const std::int64_t position = s.number(s.pick({0, 1, 3, 4, 9}));
  auto* number = s.result<std::int64_t>();
  const Numbers before = state_of(s);
  bool changes = false;
  switch (s.between(0, 6)) {
    case 0: {
      auto* fork = s.result<flexattn_sequence>();
      changes = FLEXATTN_CALL(s, cache_fork, cache, sequence, s.one_in(2) ? position : -1, fork);
      if (changes) {
        s.sequences.push_back(*fork);
      }
      break;
    }
    case 1:
      changes = FLEXATTN_CALL(s, cache_release, cache, sequence);
      break;
    case 2:
      changes = FLEXATTN_CALL(s, cache_truncate, cache, sequence, position);
      break;
    case 3: {
      const Numbers accepted{s.number(s.between(0, 1)), s.number(s.between(2, 4))};
      changes = FLEXATTN_CALL(s, cache_keep, cache, sequence, position, s.array(accepted),
                              s.length_of(accepted.size()));
      break;
    }
    case 4: {
      const Tokens room = tokens_of(s, {s.size(s.between(1, 3)), info.kv_heads}, info.qk_dim,
                                    info.v_dim, s.one_in(2), Use::output);
      const std::int32_t layer = s.int32(0);
      FLEXATTN_CALL(s, cache_read, cache, sequence, layer, position, room.k, room.v, s.execution());
      break;
    }
    case 5:
      changes = FLEXATTN_CALL(s, cache_cancel, cache);
      break;
    default:
      FLEXATTN_CALL(s, cache_length, cache, sequence, number);
      FLEXATTN_CALL(s, cache_first_held, cache, sequence, s.int32(0), number);
      FLEXATTN_CALL(s, cache_pages_free, cache, s.int32(s.between(0, 1)), number);
  }
  expect(changes || state_of(s) == before, "a question or a failure changed the cache");
}

}  // namespace flexattn::fuzz
