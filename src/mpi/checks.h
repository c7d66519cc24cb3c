#pragma once

// The checks at the front of a collective call, and what the ranks compare.

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "flexattn/mpi.h"
#include "mpi/channel.h"

namespace flexattn::mpi {

// A call's tensors and options, dense or ragged.
struct Call {
  const Tensor& q;
  const KeyValues& kv;
  const Tensor& out;
  const AttentionOptions& options;
};

// Checks the outputs, and signs the shapes and options, of a call whose q, k and v have passed
// `attention`'s checks.
void check_and_sign(const Call& call, Signature& signature);
// The same for dense tensors, after all of `attention`'s checks that do not depend on positions.
void check_and_sign_dense(const Call& call, Signature& signature);

// Signs a tensor's values, or that it is unset.
void sign_values(std::string_view name, const Tensor& tensor, Signature& signature);

// The values of a one-dimensional host tensor of integers.
std::vector<std::int64_t> integers(std::string_view name, const Tensor& tensor, std::int64_t count);

// Checks that `ranges` give a position to each of `rows` rows.
void check_ranges(std::string_view name, const Ranges& ranges, std::int64_t rows);
// Checks that no position is held twice; and with `gapless`, that none is left out from 0 on.
void check_disjoint(std::string_view name, const std::vector<Ranges>& by_rank, bool gapless);

// A number whose sum over the ranks is that of the one range [0, n), if and only if their ranges
// hold each of those positions once; but for a chance of about 2^-64. It takes the place of
// exchanging the ranges, whose number may grow with the context.
std::uint64_t fingerprint(std::span<const Range> ranges);
inline bool is_gapless(std::uint64_t length, std::uint64_t summed_fingerprints) {
  const Range whole{0, static_cast<std::int64_t>(length)};
  return summed_fingerprints == fingerprint({&whole, 1});
}

}  // namespace flexattn::mpi
