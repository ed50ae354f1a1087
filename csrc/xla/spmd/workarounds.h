// Keeps a module away from the cases that XLA's partitioner gets wrong.
//
// Convolutions. Where both operands are tiled and a spatial dim is sharded, or there are groups,
// it may have each device convolve its tiles and then add up the results of all devices
// (PartitionConvolutionWithSpatialDimensionHaloExchangeOnLHS, in convolution_handler.cc). That
// ignores replication, so a tile that two devices hold counts twice. The shardings are not known
// before XLA has propagated them, so each convolution gets constraints that rule the case out.
//
// Scatters. It pads indices that the mesh does not divide with an int32, whatever their type, and
// then aborts the process over the mismatch. So indices become int32.
#pragma once

#include "xla/hlo/module.h"
#include "xla/spmd/regions.h"

namespace xla_coll::spmd {

// `module` is to be partitioned for that many devices. It computes the same afterwards.
void ApplyWorkarounds(hlo::Module& module, const Regions& regions, int devices);

}  // namespace xla_coll::spmd
