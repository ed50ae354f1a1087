#pragma once

#include <c10/util/Exception.h>

#include "core/error.h"

namespace xla_coll::pytorch {

// Runs `body`, turning our exceptions into those that PyTorch raises in Python as ValueError and
// as torch.distributed.DistBackendError.
template <typename Body>
decltype(auto) Translated(const Body& body) {
  try {
    return body();
  } catch (const ArgumentError& error) {
    C10_THROW_ERROR(ValueError, error.what());
  } catch (const CommError& error) {
    C10_THROW_ERROR(DistBackendError, error.what());
  }
}

}  // namespace xla_coll::pytorch
