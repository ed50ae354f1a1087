#pragma once

#include <functional>

#include "comm/algorithms/plan.h"
#include "comm/monitor.h"
#include "comm/progress/task.h"

namespace xla_coll::comm {

// Fails the group, saying what each rank called. Every rank has seen the mismatch at the same
// point, so all are still in step, and `all_gather` can run passes in which all read what each
// sends.
Task<> FailWithMismatch(const GroupInfo& group, Monitor& monitor, const Plan& plan,
                        const Activity& activity,
                        std::function<Task<>(const Pass&, Buffers)> all_gather);

}  // namespace xla_coll::comm
