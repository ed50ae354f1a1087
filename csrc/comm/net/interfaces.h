#pragma once

#include <string>

namespace xla_coll::comm {

// Returns the network interfaces to use, separated by commas: those that are `asked` for in that
// form, or else the one that the host's name resolves to, or else the loopback. That is how Gloo
// chooses. Throws CommError if one has no address, or is down.
std::string ChooseInterfaces(const std::string& asked);

}  // namespace xla_coll::comm
