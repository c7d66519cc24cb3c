#include "weights/strips.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "core/memory.h"
#include "core/scalar.h"
#include "core/threads.h"
#include "weights/allocation.h"

namespace flexattn::weights {
namespace {

// One block's part of a strip, as the source has it: a row for each output feature.
struct alignas(kCacheLine) Patch {
  std::byte rows[kStrip][kBlock * sizeof(float)] = {};
};

template <std::size_t kUnit>
void transpose(const Patch& patch, std::size_t row_bytes, std::byte* to) {
  for (std::size_t at = 0; at < row_bytes; at += kUnit) {
    for (const auto& row : patch.rows) {
      std::memcpy(to, row + at, kUnit);
      to += kUnit;
    }
  }
}

}  // namespace

Strips::Strips(const Source& source)
    : out_features_(source.out_features()),
      in_features_(source.in_features()),
      dtype_(source.dtype()),
      element_bytes_(static_cast<std::int64_t>(size_of(dtype_))),
      scales_(source.scales().begin(), source.scales().end()) {
  const std::int64_t count = ceil_div(out_features_, kBlock);
  groups_.reserve(count + 1);
  groups_.push_back({0, 0});
  for (std::int64_t group = 0; group < count; ++group) {
    std::int64_t depth = 0;
    for (std::int32_t column = 0; column < ceil_div(in_features_, kBlock); ++column) {
      if (!source.is_zero_block(group, column)) {
        columns_.push_back(column);
        depth += block_span(column, in_features_).size();
      }
    }
    stored_elements_ += depth * block_span(group, out_features_).size();
    groups_.push_back(
        {std::ssize(columns_),
         groups_.back().offset + kGroupStrips * round_up(depth, kQuad) * row_bytes()});
  }
  columns_.shrink_to_fit();
  memory_ = allocate_packed(groups_.back().offset + kLookAheadBytes);
  spread_over_nodes();
  parallel_for(source.pool(), source.threads(), node_ends(),
               [&](std::int64_t group, int) { pack(source, group); });
}

// Each node gets consecutive groups, with about as many bytes as the others.
void Strips::spread_over_nodes() {
  constexpr std::int64_t kLeastSpread = std::int64_t{1} << 20;
  // Each placed part is a mapping, of which Linux gives a process 65,530. Further ones get to their
  // node by being written from there.
  constexpr std::int64_t kMostPlaced = 16384;
  static constinit std::atomic<std::int64_t> placed = 0;
  const std::int64_t total = groups_.back().offset;
  const NodeSet nodes = total >= kLeastSpread ? NodeSet::for_memory() : NodeSet();
  for (int part = 0; part < nodes.size(); ++part) {
    const std::int64_t begin = node_ends_.empty() ? 0 : node_ends_.back();
    const std::int64_t end =
        part + 1 == nodes.size()
            ? groups()
            : std::ranges::lower_bound(groups_, total / nodes.size() * (part + 1), {},
                                       &Group::offset) -
                  groups_.begin();
    node_ends_.resize(nodes[part], begin);
    node_ends_.push_back(end);
    if (nodes.spreads() && placed++ < kMostPlaced) {
      place_memory({memory_.get() + groups_[begin].offset, memory_.get() + groups_[end].offset},
                   nodes[part]);
    }
  }
}

std::size_t Strips::bytes() const {
  return groups_.back().offset + kLookAheadBytes + std::span(groups_).size_bytes() +
         std::span(columns_).size_bytes() + std::span(scales_).size_bytes();
}

std::int64_t Strips::position(std::int64_t lane, std::int64_t input) const {
  return dtype_ == DType::bf16 ? (input / 2 * kStrip + lane) * 2 + input % 2
                               : input * kStrip + lane;
}

// A strip that is all padding is not written, and so takes no memory.
void Strips::pack(const Source& source, std::int64_t group) {
  const Span features = block_span(group, out_features_);
  const Blocks all = blocks(group, 0, stored_blocks(group));
  const auto put = dtype_ == DType::i8    ? transpose<1>
                   : dtype_ == DType::f16 ? transpose<2>
                                          : transpose<4>;
  std::byte* to = memory_.get() + groups_[group].offset;
  Patch patch;
  for (std::int64_t first = features.begin; first < features.end; first += kStrip) {
    const std::int64_t lanes = std::min(kStrip, features.end - first);
    for (const std::int32_t column : all.columns) {
      const Span inputs = block_span(column, in_features_);
      if (lanes < kStrip || inputs.size() < kBlock) {
        patch = {};
      }
      for (std::int64_t lane = 0; lane < lanes; ++lane) {
        source.read(first + lane, inputs, patch.rows[lane]);
      }
      const std::int64_t depth = round_up(inputs.size(), kQuad);
      put(patch, depth * element_bytes_, to);
      to += depth * row_bytes();
    }
  }
}

void Strips::unpack(float* values) const {
  std::fill_n(values, out_features_ * in_features_, 0);
  for (std::int64_t row = 0; row < out_features_; ++row) {
    const std::int64_t group = row / kBlock;
    const double scale = scales_.empty() ? 1 : scales_[row];
    for (std::int64_t index = 0; index < stored_blocks(group); ++index) {
      const Blocks block = blocks(group, index, 1);
      const std::byte* strip = block.data + row % kBlock / kStrip * block.strip_bytes;
      const Span inputs = block_span(block.columns[0], in_features_);
      for (std::int64_t input = 0; input < inputs.size(); ++input) {
        values[row * in_features_ + inputs.begin + input] =
            static_cast<float>(scale * load_double(strip, dtype_, position(row % kStrip, input)));
      }
    }
  }
}

}  // namespace flexattn::weights
