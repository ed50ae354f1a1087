// fuzz_seeds <directory>
//
// Writes the first corpus: a lowered module of each kind, with its intent and without.
#include <filesystem>
#include <fstream>
#include <iostream>

#include "core/error.h"
#include "support/calls.h"
#include "support/modules.h"

namespace xla_coll::test {
namespace {

// Renames the attribute, so that the rewrite has to read the bare instructions.
std::string WithoutIntent(std::string module) {
  module.at(module.find("xla_coll_call")) = '_';
  return module;
}

void WriteSeeds(const std::filesystem::path& directory) {
  std::filesystem::create_directories(directory);
  Random random(1);
  for (Kind kind{}; kind != Kind::kBarrier; kind = static_cast<Kind>(static_cast<int>(kind) + 1)) {
    const std::string module = lowering::Lower(RandomCall(kind, 2, random), WholeWorld(2));
    std::ofstream(directory / Info(kind).name) << module;
    std::ofstream(directory / Cat("bare_", Info(kind).name)) << WithoutIntent(module);
  }
}

}  // namespace
}  // namespace xla_coll::test

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: fuzz_seeds <directory>\n";
    return EXIT_FAILURE;
  }
  xla_coll::test::WriteSeeds(argv[1]);
}
