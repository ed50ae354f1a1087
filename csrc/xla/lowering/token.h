// Ties collective instructions to the ordering token.
//
// XLA keeps an instruction, and keeps it after another, only for a data dependency: it deletes what
// only an opt-barrier holds on to. So each collective reads something made from the token, and the
// next token is made from something that the collective wrote.
//
// A manually sharded region has no such order to keep. Its instructions are emitted as they are,
// and with one operand each, since XLA's partitioner takes no other all-reduce.
#pragma once

#include <functional>

#include "xla/hlo/builder.h"

namespace xla_coll::lowering {

class Context;

// Sets that bit of the token if any element of `predicate` holds.
void SetTokenBit(Context& context, int32_t bit, const hlo::Value& predicate);

// For an instruction that takes any number of operands. `emit` gets `operands` and one more, of
// shape `dims`, that is made from the token. Returns the results of `operands`, which are
// untouched.
//
// That also keeps XLA from folding the instruction, which it does only with a single operand.
hlo::Values OrderVariadic(Context& context, hlo::Values operands, const Dims& dims,
                          const std::function<hlo::Values(const hlo::Values&)>& emit);

// For an instruction that takes one array, which must have elements. Its first element is written
// again, with the value that it has. XLA does that in place unless the array is still needed.
hlo::Value OrderSingle(Context& context, const hlo::Value& operand,
                       const std::function<hlo::Value(const hlo::Value&)>& emit);

// `value` if the token is not negative, which it never is. XLA cannot know that.
hlo::Value Opaque(Context& context, const hlo::Value& value);

}  // namespace xla_coll::lowering
