#pragma once

#include <string>

#include "cpu/attention/context.h"
#include "plan/schedule.h"

namespace flexattn::cpu {

// What a forward plan has chosen.
struct Choices {
  const plan::Problem& problem;
  const Operands& operands;
  const plan::Schedule& schedule;
  Chosen<ScoreProduct> score_product;
  Chosen<ValueProduct> value_product;
  Chosen<ByteProducts> byte_products;
  const ByteChoice& byte_choice;
  const Prepared* prepared;
  const CompiledMod& mask_mod;
  const CompiledMod& score_mod;
  bool skips_negligible;
  int threads;
};

// For Plan::explain.
std::string explain(const Choices& plan);

}  // namespace flexattn::cpu
