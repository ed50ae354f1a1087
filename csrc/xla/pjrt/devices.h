// Shows a device for each process of the job, on a client of XLA's that has only two.
//
// XLA's CPU client starts two threads for each of its devices, and cuts its work, long sums too, by
// the number of its threads. With a device for each process, a large job would have thousands of
// threads in each, and round differently from a small one. So XLA's first device is this process's,
// its second never runs anything, and it is told of no others.
#pragma once

#include "pjrt_c_api.h"

namespace xla_coll::pjrt {

// What the client must be created with.
inline constexpr int kBackingDevices = 2;

// Returns XLA's table with the entries replaced that concern devices. Those have the ids from 0 to
// `count` - 1, which are also their processes' indices, and only `own` is addressable. Call it
// once.
PJRT_Api WithDeviceForEachProcess(const PJRT_Api& xla, int own, int count);

// What was given as `own`.
int OwnDeviceId();

}  // namespace xla_coll::pjrt
