#pragma once

// Adds a square's share to the gradients of the captured tables. A warp leaves its pairs in shared
// memory. Each lane then walks 32 of them along the term's grain, and adds up those that follow
// each other with the same entry, so that a run of them takes one atomic addition.

#include "backward_steps.cuh"

namespace flexattn::cuda::kernel {

struct alignas(8) TablePair {
  float score;
  float gradient;  // Of the mod's result. 0 if the pair is hidden.
};

// A warp's 16 rows of a square.
struct WarpPairs {
  const TablePair (*rows)[kSquareSide];
  int first_row;  // Of the band.
  int first_key;
};

inline constexpr int kLanePairs = 16 * kSquareSide / 32;

struct Place {
  int row;
  int column;
};

// In each step, the lanes of a half warp use different banks.
__forceinline__ Place place_along(Grain grain, int step) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  if (grain == Grain::square || grain == Grain::row) {
    return {lane % 16, lane / 16 * 32 + (step + lane) % 32};
  }
  const int row = step % 16;
  return {row, (step / 16 * 32 + lane + (grain == Grain::diagonal ? row : 0)) % kSquareSide};
}

struct Addend {
  i64 entry;
  float value;  // If it is 0, the entry may be anything.
};

template <class AddendAt>
__forceinline__ void add_runs(Grain grain, double* sums, const AddendAt& addend_at) {
  Addend run = {-1, 0};
  const auto flush = [&] {
    if (run.value != 0) {
      atomicAdd(sums + run.entry, static_cast<double>(run.value));
    }
  };
#pragma unroll 2
  for (int step = 0; step < kLanePairs; ++step) {
    const Addend addend = addend_at(step);
    if (addend.value != 0 && addend.entry != run.entry) {
      flush();
      run = {addend.entry, 0};
    }
    run.value += addend.value;
  }
  if (grain == Grain::square) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      run.entry = max(run.entry, __shfl_xor_sync(kAllLanes, run.entry, distance));
    }
    const float total = sum_over_lanes<32>(run.value);
    run.value = threadIdx.x % 32 == 0 ? total : 0;
  }
  flush();
}

// The terms [kFirst, kEnd). The whole warp calls this.
template <int kFirst, int kEnd, class Mod>
__forceinline__ void add_terms(const Launch& launch, const Mod& mod, const Item& item,
                               const WarpPairs& pairs, double* sums) {
  if constexpr (kEnd - kFirst > 1) {
    add_terms<kFirst, (kFirst + kEnd) / 2>(launch, mod, item, pairs, sums);
    add_terms<(kFirst + kEnd) / 2, kEnd>(launch, mod, item, pairs, sums);
  } else if constexpr (kEnd > kFirst) {
    constexpr Grain kGrain = Backward::kTerms[kFirst].grain;
    const auto term_at = [&](int step) {
      const Place place = place_along(kGrain, step);
      const TablePair pair = pairs.rows[place.row][place.column];
      const Row row = item.row(launch, pairs.first_row + place.row);
      mod_ops::Term term =
          at_pair<Mod>(launch, item, row, i64{pairs.first_key} + place.column,
                       [&](auto... at) { return mod.evaluate(pair.score, at...).terms[kFirst]; });
      term.factor = pair.gradient != 0 ? pair.gradient * term.factor : 0;
      return term;
    };
    if constexpr (Backward::kTerms[kFirst].of_rows) {
      mod_ops::Term terms[kLanePairs];
#pragma unroll 1
      for (int step = 0; step < kLanePairs; ++step) {
        terms[step] = term_at(step);
      }
#pragma unroll 1
      for (i64 d = 0; d < terms[0].length; ++d) {
        add_runs(kGrain, sums, [&](int step) -> Addend {
          const mod_ops::Term& term = terms[step];
          const char* partner = term.partner + d * term.partner_step;
          return {term.entry + d,
                  term.factor != 0 ? term.factor * Mod::load_partner(kFirst, partner) : 0};
        });
      }
    } else {
      add_runs(kGrain, sums, [&](int step) -> Addend {
        const mod_ops::Term term = term_at(step);
        return {term.entry, term.factor};
      });
    }
  }
}

}  // namespace flexattn::cuda::kernel
