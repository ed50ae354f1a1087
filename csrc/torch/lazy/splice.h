// Turns a call on XLA tensors into a node of torch_xla's lazy graph.
#pragma once

#include "torch/ops/checks.h"
#include "xla/lowering/lower.h"

namespace xla_coll::pytorch {

class Group;

// Adds a described call to the graph, and returns its results. `like` is as for Describe.
Tensors Splice(Group& group, Call call, const Tensors& inputs, const Tensors& like,
               bool pin_layout);

// The same among the devices of a Mesh. Throws ArgumentError unless `inputs` are in a manually
// sharded region.
Tensors SpliceManual(const lowering::DeviceGroups& groups, Call call, const Tensors& inputs);

}  // namespace xla_coll::pytorch
