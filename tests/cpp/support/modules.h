// HLO modules to test with, and ways to look into them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "xla/hlo/builder.h"
#include "xla/lowering/lower.h"
#include "xla/rewrite/rewrite.h"

namespace xla_coll::test {

// A group "g" of all `size` replicas.
lowering::Target WholeWorld(int size);

// A group of replicas is named by listing them.
rewrite::Process FakeProcess(int rank, int world_size);

// Builds a module as stock torch_xla does: with collective instructions and no intent.
class BareModule {
 public:
  hlo::Builder& entry() { return entry_; }

  // Adds a computation that `build` fills, and returns its id.
  int64_t Define(const std::function<void(hlo::Builder&)>& build);
  // Adds the computations of a lowered module, and returns the id of its entry. Call it first.
  int64_t Include(std::string_view module);
  // The fields of an instruction that reduces float32 with `opcode`.
  hlo::Message ReducingBy(std::string_view opcode);

  std::string Finish();

 private:
  int64_t next_id_ = 1;
  hlo::Builder entry_{"entry", next_id_};
  std::vector<hlo::Message> computations_;
};

hlo::Message Calling(const Dims& computations);
hlo::Message WithGroups(hlo::Message fields, const std::vector<Dims>& groups);

// All instructions with that opcode, in the order in which the module lists them.
std::vector<hlo::Message> Find(std::string_view module, std::string_view opcode);

hlo::Message Entry(std::string_view module);

// A graph that calls a lowered module once, on its own parameters.
std::string GraphCalling(std::string_view module);

// Whether data flows from one instruction to another of the same computation.
bool Feeds(std::string_view module, const hlo::Message& source, const hlo::Message& user);

// The arrays of a shape, which may be a tuple of them.
std::vector<TensorSpec> Arrays(const hlo::Message& shape);

}  // namespace xla_coll::test
