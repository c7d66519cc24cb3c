// The steps on mods and block masks.

#include <algorithm>

#include "fuzz/steps.h"

namespace flexattn::fuzz {
namespace {

// The tables that `text` names.
std::vector<Table> tables_of(Session& s, std::string_view text) {
  const std::int64_t length = s.pick({300, 300, 300, 20});
  std::vector<Table> tables;
  for (const Table& table :
       {Table{"doc", s.pick<std::uint32_t>({FLEXATTN_I32, FLEXATTN_I64, FLEXATTN_U8}), {length}},
        Table{"on", FLEXATTN_BOOL, {8, length}}, Table{"bias", s.float_dtype(), {length}},
        Table{"w", FLEXATTN_F32, {8, 5}}}) {
    if (text.find(std::string(table.name) + "[") != std::string_view::npos) {
      tables.push_back(table);
    }
  }
  return tables;
}

const flexattn_mask_mod* some_mask_mod(Session& s) {
  if (!s.mask_mod) {
    make_mask_mod(s);
  }
  return s.mask_mod.get();
}

// Counts and indices for rows that list, of every three blocks, the one at `phase`.
void list_blocks(Session& s, const Numbers& rows, std::int64_t columns, int phase,
                 flexattn_tensor& counts, flexattn_tensor& indices) {
  Numbers row_counts;
  Numbers listed;
  for (std::int64_t row = 0; row < rows[0] * rows[1] * rows[2]; ++row) {
    row_counts.push_back(0);
    for (std::int64_t column = columns; column-- > 0;) {
      if ((column + row) % 3 == phase) {
        listed.push_back(column);
        ++row_counts.back();
      }
    }
    listed.resize((row + 1) * columns, -1);
  }
  counts = s.integers(row_counts, rows);
  indices = s.integers(listed, with(rows, columns));
}

// A few blocks, however long the sequences are.
void import_blocks(Session& s, flexattn_block_mask_options options) {
  const Numbers rows{1, s.one_in(2) ? std::clamp<std::int64_t>(options.heads, 1, 8) : 1,
                     s.between(1, 4)};
  const std::int64_t columns = s.between(1, 5);
  if (s.one_in(4)) {
    options.q_len = s.number(1LL << 40);
    options.kv_len = s.number(1LL << 48);
  }
  const auto block = [](std::int64_t length, std::int64_t count) {
    return length / count + (length % count != 0 ? 1 : 0);
  };
  options.q_block = s.number(block(options.q_len, rows[2]));
  options.kv_block = s.number(block(options.kv_len, columns));
  flexattn_block_indices lists{};
  list_blocks(s, rows, columns, 0, lists.kv_num_blocks, lists.kv_indices);
  if (!s.one_in(3)) {
    list_blocks(s, rows, columns, 1, lists.full_kv_num_blocks, lists.full_kv_indices);
  }
  const flexattn_mask_mod* mod = s.one_in(2) ? some_mask_mod(s) : nullptr;
  const flexattn_block_indices* given = s.pointer(lists);
  FLEXATTN_MAKE(s, s.block_mask, block_mask_from_indices, given, mod, s.tagged(options));
}

// Its index tensors, imported again, make a mask with the same blocks.
void export_blocks(Session& s, const flexattn_block_mask_info& info) {
  auto* lists = s.result<flexattn_block_indices>();
  if (!FLEXATTN_CALL(s, block_mask_to_indices, s.block_mask.get(), lists)) {
    return;
  }
  const flexattn_block_mask_options options{sizeof(options), info.batch,  info.heads,
                                            info.q_len,      info.kv_len, info.q_block,
                                            info.kv_block,   nullptr};
  flexattn_block_mask* again = nullptr;
  flexattn_error error{};
  flexattn_block_mask_info found{};
  found.struct_size = sizeof(found);
  const flexattn_status status =
      flexattn_block_mask_from_indices(lists, nullptr, &options, &again, &error);
  expect(status == FLEXATTN_OUT_OF_MEMORY ||
             (flexattn_block_mask_get_info(again, &found, nullptr) == FLEXATTN_OK &&
              std::abs(found.sparsity - info.sparsity) < 1e-6),
         "a mask's index tensors make another mask:", error.message);
  flexattn_block_mask_free(again);
  consume(&lists->q_indices);
  flexattn_block_indices_release(lists);
}

}  // namespace

std::vector<flexattn_capture> captures_of(Session& s, const std::vector<Table>& tables, Use use) {
  std::vector<flexattn_capture> captures;
  captures.reserve(tables.size() + 1);
  for (const Table& table : tables) {
    if (use == Use::input || table.dtype <= FLEXATTN_F16) {
      captures.push_back({s.text(table.name), s.tensor(table.dtype, table.sizes, use)});
    }
  }
  if (!captures.empty() && s.twist()) {
    captures.push_back(captures.front());
  }
  return captures;
}

void make_mask_mod(Session& s) {
  const char* text = s.pick<const char*>(
      {"q >= kv", "(q >= kv) & (q - kv < 9)", "doc[q] == doc[kv]", "on[h, kv] | (q == kv)", "True",
       "False", "(q + b) // 4 == kv // 4", "(q * kv + h) % 3 != 0", "kv % doc[q] == 0",
       "bias[q - kv] > 0", "(q << 33) > kv * kv * kv"});
  const auto captures = captures_of(s, tables_of(s, text), Use::input);
  text = s.text(text);
  if (FLEXATTN_MAKE(s, s.mask_mod, mask_mod_parse, text, s.array(captures),
                    s.length_of(captures.size())) &&
      FLEXATTN_MAKE(s, s.string, mask_mod_print, s.mask_mod.get())) {
    s.read_string();
  }
}

void make_score_mod(Session& s) {
  const char* text = s.pick<const char*>(
      {"score", "5 * tanh(score / 5)", "score + bias[h] * (kv - q)", "score + bias[q - kv]",
       "score * bias[kv] + w[h, doc[q]]", "where(on[b, kv], score, -inf)",
       "score + dot(w[doc[q]], w[kv % 8])", "sigmoid(score) * log(2 + abs(q - kv))",
       "score + bias[int(score * 9)]", "score // (kv - 3) + q // (kv - 40)"});
  const std::vector<Table> tables = tables_of(s, text);
  const auto captures = captures_of(s, tables, Use::input);
  text = s.text(text);
  if (FLEXATTN_MAKE(s, s.score_mod, score_mod_parse, text, s.array(captures),
                    s.length_of(captures.size()))) {
    s.score_tables = tables;
    if (FLEXATTN_MAKE(s, s.string, score_mod_print, s.score_mod.get())) {
      s.read_string();
    }
  }
}

void make_block_mask(Session& s, std::int64_t batch, std::int64_t heads, std::int64_t q_len,
                     std::int64_t kv_len) {
  flexattn_block_mask_options options{};
  const bool shared = s.one_in(3);
  options.batch = s.size(shared ? 0 : batch);
  options.heads = s.size(shared ? 0 : heads);
  options.q_len = s.size(q_len);
  options.kv_len = s.size(kv_len);
  options.execution = s.execution();
  // To build a mask for sizes that are both vast and within the limits would only be slow.
  const auto is_vast = [](std::int64_t size) { return size >= 1 << 20 && size <= 1LL << 48; };
  if (s.one_in(3) ||
      std::ranges::any_of(Numbers{options.batch, options.heads, options.q_len, options.kv_len},
                          is_vast)) {
    import_blocks(s, options);
    return;
  }
  options.q_block = s.number(s.pick({0, 1, 3, 16, 32}));
  options.kv_block = s.number(s.pick({0, 2, 7, 16, 64}));
  const flexattn_mask_mod* mod = some_mask_mod(s);
  FLEXATTN_MAKE(s, s.block_mask, block_mask_create, mod, s.tagged(options));
}

void use_block_mask(Session& s) {
  if (!s.block_mask) {
    const std::int64_t length = s.between(0, 90);
    make_block_mask(s, 2, 2, length, s.between(0, 90));
  }
  const flexattn_block_mask* mask = s.block_mask.get();
  auto* given = s.tagged(flexattn_block_mask_info{}, Use::output);
  if (!FLEXATTN_CALL(s, block_mask_get_info, mask, given)) {
    return;
  }
  const flexattn_block_mask_info info = Caller::untagged(given);
  expect(info.sparsity >= 0 && info.sparsity <= 100, "the sparsity is no percentage");
  const Numbers at{s.number(0), s.number(0), s.number(s.between(0, 2)), s.number(s.between(0, 2))};
  switch (s.between(0, 4)) {
    case 0:
      FLEXATTN_CALL(s, block_mask_block, mask, at[0], at[1], at[2], at[3],
                    s.result<std::uint32_t>());
      break;
    case 1:
      FLEXATTN_MAKE(s, s.block_mask, block_mask_slice, mask, at[2], s.number(info.q_blocks));
      break;
    case 2:
      FLEXATTN_MAKE(s, s.block_mask, block_mask_with_mod, mask, some_mask_mod(s));
      break;
    case 3:
      FLEXATTN_MAKE(s, s.block_mask, block_mask_with_live_mod, mask, some_mask_mod(s));
      break;
    default:
      if (info.struct_size >= sizeof(info)) {
        export_blocks(s, info);
      }
  }
}

}  // namespace flexattn::fuzz
