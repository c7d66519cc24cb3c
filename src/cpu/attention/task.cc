#include "cpu/attention/kernels.h"
#include "cpu/attention/value_filter.h"

namespace flexattn::cpu {

bool run_task(const Context& context, RunItems kernel, const Task& task, const Scratch& scratch) {
  if (kernel(context, task, scratch)) {
    return true;
  }
  for (const plan::WorkItem& item : task.items) {
    ValueFilter filter(context, item, scratch);
    kernel(context, {.items = {&item, 1}, .filter = &filter}, scratch);
  }
  return false;
}

}  // namespace flexattn::cpu
