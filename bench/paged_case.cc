#include "bench/paged_case.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "bench/checking.h"
#include "bench/inputs.h"
#include "core/blocks.h"
#include "core/check.h"
#include "core/math.h"

namespace flexattn::bench {
namespace {

constexpr std::int64_t kPageSize = 32;
constexpr DType kQueryType = DType::bf16;

std::string list_requests(const std::vector<Request>& requests) {
  const auto text = [](const Request& r) { return concat(r.q_len, " x ", r.kv_len); };
  if (std::ranges::count(requests, requests.front()) == std::ssize(requests)) {
    return text(requests.front());
  }
  std::string list;
  for (std::size_t r = 0; r < requests.size(); ++r) {
    if (r == 0 || r + 2 >= requests.size()) {
      list += concat(r == 0 ? "" : " + ", text(requests[r]));
    } else if (r == 1) {
      list += " + ...";
    }
  }
  return list;
}

// The query's row of the mask over the new tokens. Every query sees all the older keys.
std::vector<std::int8_t> visible_new_tokens(const PagedProblem& problem, std::int64_t q_len,
                                            std::int64_t query) {
  std::vector<std::int8_t> visible(q_len, problem.parents.empty() ? 1 : 0);
  for (std::int64_t seen = query; !problem.parents.empty() && seen >= 0;) {
    visible[seen] = 1;
    seen = problem.parents[seen];
  }
  if (problem.causal) {
    std::fill(visible.begin() + query + 1, visible.end(), 0);
  }
  return visible;
}

KeyValues one_head(KeyValues pages, std::int64_t kv_head) {
  for (Tensor* tensor : {&pages.k, &pages.v, &pages.k_scales, &pages.v_scales}) {
    *tensor = tensor->defined() ? tensor->slice(1, kv_head, kv_head + 1) : Tensor();
  }
  return pages;
}

}  // namespace

std::string to_string(const PagedProblem& problem) {
  return concat(problem.requests.size(), ", ", problem.heads, "/", problem.kv_heads, ", ",
                list_requests(problem.requests), ", ", problem.dim,
                problem.latent_dim ? concat("/", *problem.latent_dim, " latent") : "", ", ",
                kQueryType, "; ", problem.storage, " pages", problem.causal ? "; q >= kv" : "",
                problem.parents.empty() ? "" : "; a tree",
                problem.shared_keys > 0 ? concat("; ", problem.shared_keys, " shared keys") : "",
                to_string(problem.selecting));
}

PagedCase::PagedCase(PagedProblem problem, const Execution& execution)
    : problem_(std::move(problem)), v_dim_(problem_.latent_dim.value_or(problem_.dim)) {
  require(problem_.shared_keys % kPageSize == 0, problem_.shared_keys,
          " shared keys are not whole pages");
  for (const Request& request : problem_.requests) {
    require(request.q_len > 0 && request.q_len <= request.kv_len - problem_.shared_keys &&
                (problem_.parents.empty() || request.q_len == std::ssize(problem_.parents)),
            "a request of ", request.q_len, " x ", request.kv_len, " does not fit the problem");
    q_starts_.push_back(q_starts_.back() + request.q_len);
  }
  options_.execution = execution;
  if (problem_.causal) {
    options_.mask_mod = MaskMod::parse("q >= kv");
  }
  const Selecting& selecting = problem_.selecting;
  for (std::int64_t index = 0; selecting.defined() && index < kSelections; ++index) {
    const Tensor all =
        Tensor::empty(DType::i32, {q_starts_.back(), selecting.heads, selecting.count});
    for (std::int64_t r = 0; r < all.size(0); ++r) {
      all.slice(0, r, r + 1)
          .copy_from(selecting.draw(problem_.requests[r].kv_len - 1, 1, r * kSelections + index));
    }
    options_.selected = selections_.emplace_back(all);
    options_.selected_block = selecting.block;
  }
}

std::int64_t PagedCase::pairs() const {
  std::int64_t pairs = 0;
  for (const auto& [q_len, kv_len] : problem_.requests) {
    for (std::int64_t query = 0; query < q_len; ++query) {
      pairs += problem_.selecting.defined()
                   ? problem_.selecting.visible_keys(kv_len - 1)
                   : kv_len - std::ranges::count(visible_new_tokens(problem_, q_len, query), 0);
    }
  }
  return pairs * problem_.heads;
}

std::int64_t PagedCase::distinct_keys() const {
  std::int64_t keys = problem_.shared_keys;
  for (const Request& request : problem_.requests) {
    keys += problem_.selecting.defined() ? problem_.selecting.visible_keys(request.kv_len - 1)
                                         : request.kv_len - problem_.shared_keys;
  }
  return keys;
}

Fields PagedCase::description() const {
  return {{"kind", selections_.empty() ? "paged" : "selected"},
          {"batch", std::ssize(problem_.requests)},
          {"tokens", q_starts_.back()},
          {"heads", problem_.heads},
          {"kv_heads", problem_.kv_heads},
          {"dim", problem_.dim},
          {"v_dim", v_dim_},
          {"dtype", std::string(to_string(kQueryType))},
          {"storage", std::string(to_string(problem_.storage))},
          {"page_size", kPageSize},
          {"mask", problem_.causal ? "q >= kv" : ""},
          {"shared_keys", problem_.shared_keys},
          {"pairs", pairs()}};
}

Work PagedCase::work() const {
  const std::int64_t row_bytes = bytes_of(problem_.storage, problem_.dim) +
                                 (has_row_scales(problem_.storage) ? bytes_of(DType::f32, 1) : 0);
  const std::int64_t rows = distinct_keys() * problem_.kv_heads * (problem_.latent_dim ? 1 : 2);
  return {.flops = 2 * static_cast<double>(problem_.dim + v_dim_) * static_cast<double>(pairs()),
          .bytes = bytes_of(kQueryType, q_starts_.back() * problem_.heads * problem_.dim) +
                   rows * row_bytes,
          .dtype = kQueryType,
          .warm = problem_.warm};
}

std::int64_t PagedCase::place_pages() {
  const std::int64_t shared = problem_.shared_keys / kPageSize;
  std::int64_t pages = shared;
  std::int64_t columns = 0;
  std::vector<std::int32_t> kv_lens;
  std::vector<std::int64_t> parents;
  for (const Request& request : problem_.requests) {
    pages += ceil_div(request.kv_len, kPageSize) - shared;
    columns = std::max(columns, ceil_div(request.kv_len, kPageSize));
    kv_lens.push_back(static_cast<std::int32_t>(request.kv_len));
    parents.insert(parents.end(), problem_.parents.begin(), problem_.parents.end());
  }
  std::vector<std::int32_t> shuffled(pages);
  std::iota(shuffled.begin(), shuffled.end(), 0);
  for (std::int64_t i = 1; i < pages; ++i) {
    std::swap(shuffled[i], shuffled[random_below(10, i, i + 1)]);
  }
  const std::int64_t requests = std::ssize(kv_lens);
  std::vector<std::int32_t> table(requests * columns, -1);
  std::int64_t next = shared;
  for (std::int64_t r = 0; r < requests; ++r) {
    for (std::int64_t column = 0; column * kPageSize < kv_lens[r]; ++column) {
      table[r * columns + column] = shuffled[column < shared ? column : next++];
    }
  }
  batch_ = {.q_starts = std::vector(q_starts_),
            .kv_lens = std::move(kv_lens),
            .page_table = Tensor(std::move(table)).view({requests, columns}),
            .parents = parents.empty() ? Tensor() : Tensor(std::move(parents)),
            .share_prefixes = shared > 0};
  return pages;
}

std::vector<std::int64_t> PagedCase::slots(std::int64_t request) const {
  const auto* pages = batch_.page_table.select(0, request).data_as<const std::int32_t>();
  std::vector<std::int64_t> slots(problem_.requests[request].kv_len);
  for (std::int64_t key = 0; key < std::ssize(slots); ++key) {
    slots[key] = pages[key / kPageSize] * kPageSize + key % kPageSize;
  }
  return slots;
}

void PagedCase::set_up(std::int64_t copies) {
  const Execution& execution = options_.execution;
  LayerGroup group{.layers = std::vector<int>(copies), .pages = place_pages()};
  const double stored_share =
      static_cast<double>(group.pages * kPageSize) / static_cast<double>(distinct_keys());
  require_memory(static_cast<double>(copies + 2) * static_cast<double>(work().bytes) *
                 stored_share);
  std::iota(group.layers.begin(), group.layers.end(), 0);
  cache_.emplace(KvCacheOptions{.groups = {group},
                                .kv_heads = problem_.kv_heads,
                                .qk_dim = problem_.dim,
                                .v_dim = v_dim_,
                                .latent = problem_.latent_dim.has_value(),
                                .dtype = problem_.storage,
                                .page_size = kPageSize});

  for (std::int64_t r = 0; r < std::ssize(problem_.requests); ++r) {
    const Tensor own =
        Tensor(slots(r)).slice(0, r == 0 ? 0 : problem_.shared_keys, problem_.requests[r].kv_len);
    const auto rows = [&](std::uint64_t seed) {
      const Dims sizes = {own.size(0), problem_.kv_heads, problem_.dim};
      return normal_copies(kQueryType, 1, sizes, seed, execution).select(0, 0);
    };
    const Tensor k = rows(100 + 2 * r);
    const Tensor v = problem_.latent_dim ? Tensor() : rows(101 + 2 * r);
    for (const int layer : group.layers) {
      write_slots(cache_->layer(layer), own, k, v, execution);
    }
  }
  const std::int64_t tokens = q_starts_.back();
  q_ = normal_copies(kQueryType, copies, {tokens, problem_.heads, problem_.dim}, 1, execution);
  out_ = unwritten(kQueryType, {tokens, problem_.heads, v_dim_});
}

void PagedCase::run(std::int64_t copy) {
  if (!selections_.empty()) {
    options_.selected = selections_[runs_++ % kSelections];
  }
  attention(q_.select(0, copy), cache_->layer(static_cast<int>(copy)), out_, batch_, options_);
}

// In each request, one row from each of equal stretches of its rows, with its first and its last.
std::vector<PagedCase::Sample> PagedCase::samples() const {
  constexpr std::int64_t kRows = 48;
  const std::int64_t requests = std::ssize(problem_.requests);
  std::vector<Sample> samples;
  for (std::int64_t r = 0; r < requests; ++r) {
    const std::int64_t q_len = problem_.requests[r].q_len;
    const std::int64_t rows = problem_.heads * q_len;
    const std::int64_t count = std::min(rows, ceil_div(kRows, requests) + std::min(q_len, kRows));
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t inner = i * rows / count + random_below(4, r * kRows + i, rows / count);
      const std::int64_t row = i == 0 ? 0 : i == count - 1 ? rows - 1 : inner;
      samples.push_back({r, q_starts_[r] + row % q_len, row / q_len});
    }
  }
  return samples;
}

// The reference gets dense tensors and a mask of its own, so it shares nothing with the ragged
// call.
Tensor PagedCase::reference_rows(const std::vector<Sample>& samples) const {
  Tensor expected = Tensor::empty(DType::f32, {std::ssize(samples), v_dim_});
  const std::int64_t longest = std::ranges::max(problem_.requests, {}, &Request::kv_len).kv_len;
  const Tensor buffer = Tensor::empty(DType::f32, {2, longest, 1, problem_.dim});
  const auto dense = [](const Tensor& rows) { return rows.transpose(0, 1).unsqueeze(0); };
  std::pair<std::int64_t, std::int64_t> buffered = {-1, -1};
  for (std::int64_t i = 0; i < std::ssize(samples); ++i) {
    const auto [request, token, head] = samples[i];
    const auto [q_len, kv_len] = problem_.requests[request];
    const std::int64_t kv_head = head / (problem_.heads / problem_.kv_heads);
    const Tensor k = buffer.select(0, 0).slice(0, 0, kv_len);
    const Tensor v =
        buffer.select(0, problem_.latent_dim ? 0 : 1).slice(0, 0, kv_len).slice(2, 0, v_dim_);
    if (buffered != std::pair(request, kv_head)) {
      buffered = {request, kv_head};
      read_slots(one_head(cache_->layer(0), kv_head), slots(request), k,
                 problem_.latent_dim ? Tensor() : v, options_.execution);
    }
    const Captured visible(visible_new_tokens(problem_, q_len, token - q_starts_[request]));
    const std::int64_t old_keys = kv_len - q_len;
    const MaskMod mask([&](auto, auto, auto, auto kv) {
      return kv < old_keys || visible(max(kv - old_keys, 0)) != 0;
    });
    const Tensor q = q_.select(0, 0).select(0, token).select(0, head).to(DType::f32);
    const Selecting& selecting = problem_.selecting;
    const Tensor selected = selections_.empty()
                                ? Tensor()
                                : options_.selected.select(0, token)
                                      .select(0, head * selecting.heads / problem_.heads)
                                      .view({1, 1, 1, selecting.count});
    attention(q.view({1, 1, 1, problem_.dim}), dense(k), dense(v),
              expected.select(0, i).view({1, 1, 1, v_dim_}),
              {.mask_mod = mask,
               .execution = {.threads = 1, .backend = Backend::reference},
               .selected = selected,
               .selected_block = selecting.block});
  }
  return expected;
}

Accuracy PagedCase::check() const {
  const std::vector<Sample> rows = samples();
  const Tensor expected = reference_rows(rows);
  RelativeError error;
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
    for (std::int64_t d = 0; d < v_dim_; ++d) {
      const double want = expected.get({i, d});
      error.add(out_.get({rows[i].token, rows[i].head, d}), want);
    }
  }
  return {.error = error.value(), .limit = error_limit(kQueryType, expected.numel())};
}

NamedTensors PagedCase::tensors() const {
  const std::vector<Sample> sampled = samples();
  std::vector<std::int64_t> rows(sampled.size());
  std::ranges::transform(sampled, rows.begin(),
                         [&](const Sample& s) { return s.token * problem_.heads + s.head; });
  KeyValues pages = cache_->layer(0);
  if (has_blocks(problem_.storage)) {
    pages = {as_bytes(pages.k), as_bytes(pages.v)};
  }
  NamedTensors tensors{{"q", q_.select(0, 0)},
                       {"k", pages.k},
                       {"v", problem_.latent_dim ? Tensor() : pages.v},
                       {"k_scales", pages.k_scales},
                       {"v_scales", pages.v_scales},
                       {"q_starts", batch_.q_starts},
                       {"kv_lens", batch_.kv_lens},
                       {"page_table", batch_.page_table},
                       {"parents", batch_.parents},
                       {"check.rows", std::move(rows)},
                       {"check.expected", reference_rows(sampled)}};
  std::erase_if(tensors, [](const auto& named) { return !named.second.defined(); });
  return tensors;
}

}  // namespace flexattn::bench
