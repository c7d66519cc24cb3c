#include "cuda/resident_problem.h"

#include "cuda/tensor_maps.h"

namespace flexattn::cuda {
namespace {

kernel::Launch problem_launch(const plan::Problem& problem, const ResidentLists& lists,
                              const ResidentBlocks* blocks) {
  kernel::Launch launch = lists.launch;
  if (const mask::BlockMaskData* mask = problem.blocks()) {
    launch.blocks = {
        .starts = blocks->starts,
        .runs = blocks->runs,
        .batch_step = mask->batch_planes > 1 ? mask->head_planes * mask->q_blocks() : 0,
        .head_step = mask->head_planes > 1 ? mask->q_blocks() : 0,
        .kv_block = mask->kv_block,
        .q_block = saturate(mask->q_block)};
  }
  launch.kv_offset = problem.kv_offset;
  launch.window = problem.window;
  launch.work_count = static_cast<int>(lists.counts.works);
  launch.heads = static_cast<int>(problem.heads);
  launch.head_offset = static_cast<int>(problem.head_offset);
  launch.group = static_cast<int>(problem.group());
  launch.qk_dim = static_cast<int>(problem.qk_dim);
  launch.v_dim = static_cast<int>(problem.v_dim);
  launch.partial_step = static_cast<int>(round_up(problem.v_dim, 8));
  launch.page_size = saturate(problem.page_size);
  launch.trees = problem.trees;
  launch.whole = lists.counts.whole;
  return launch;
}

}  // namespace

void ResidentProblem::prepare(const plan::Problem& problem, const expr::Derivative* derivative) {
  device_ = problem.device.index;
  score_mod_.prepare(problem, ModKind::score, derivative);
  mask_mod_.prepare(problem, ModKind::mask);
  late_faults_.reset();
  if (score_mod_.may_fault() || mask_mod_.may_fault()) {
    late_faults_.emplace(problem);
  }
}

void ResidentProblem::list(const plan::Problem& problem, const Tiling& tiling) {
  blocks_ = resident_blocks(problem);
  lists_ = resident_lists(problem, tiling, blocks_.get());
  fixed_ = problem_launch(problem, *lists_, blocks_.get());
}

Parameters ResidentProblem::bind(const plan::Arguments& arguments) const {
  const bool captured = is_capturing(arguments.stream);
  if (captured) {
    keep_for_good(blocks_);
    keep_for_good(lists_);
    keep_for_good(program_);
  }
  kernel::Launch launch = fixed_;
  launch.q = view_of(arguments.q);
  launch.k = view_of(arguments.k);
  launch.v = view_of(arguments.v);
  launch.out = view_of(arguments.out);
  launch.lse = view_of(arguments.lse);
  launch.sinks = view_of(arguments.sinks);
  launch.scale = static_cast<float>(arguments.scale);
  launch.dropout = {.query_state = arguments.dropout.query_state(),
                    .key_state = arguments.dropout.key_state(),
                    .threshold = arguments.dropout.threshold,
                    .factor = static_cast<float>(arguments.dropout.factor)};
  launch.status = arguments.status;
  if (late_faults_ && arguments.status == nullptr) {
    late_faults_->watch(launch, captured);
  }
  return {launch, score_mod_.bind(arguments), mask_mod_.bind(arguments)};
}

}  // namespace flexattn::cuda
