#pragma once

#include <string_view>

namespace xla_coll::comm {

// Points every reference that `library` (from dlopen) has to the imported function `symbol` at
// `replacement`.
void Rebind(void* library, std::string_view symbol, void* replacement);

// Keeps the destructors of `library` from running when the process exits.
void SkipDestructors(void* library);

}  // namespace xla_coll::comm
