// A Call as text, the form in which it travels inside HLO:
//   kind size reduction peer tag split_dim concat_dim sources targets inputs like [lenient]
// Each list is its length followed by its items; a tensor is its dtype followed by its dims.
#include <sstream>

#include "core/call.h"
#include "core/error.h"

namespace xla_coll {
namespace {

constexpr std::string_view kLenient = "lenient";

void Write(std::ostream& out, int64_t number) { out << ' ' << number; }
void Write(std::ostream& out, const TensorSpec& spec);

template <typename T>
void Write(std::ostream& out, const std::vector<T>& items) {
  out << ' ' << items.size();
  for (const T& item : items) Write(out, item);
}

void Write(std::ostream& out, const TensorSpec& spec) {
  out << ' ' << Info(spec.dtype).xla_name;
  Write(out, spec.dims);
}

template <typename T>
T Known(std::optional<T> value) {
  if (!value) Refuse("a collective's description has an unknown name in it");
  return *value;
}

template <typename T>
void Read(std::istream& in, T& value) {
  if (!(in >> value)) Refuse("a collective's description is cut off or malformed");
}

std::string ReadWord(std::istream& in) {
  std::string word;
  Read(in, word);
  return word;
}

void Read(std::istream& in, TensorSpec& spec);

template <typename T>
void Read(std::istream& in, std::vector<T>& items) {
  size_t count = 0;
  Read(in, count);
  for (size_t i = 0; i < count; ++i) Read(in, items.emplace_back());
}

void Read(std::istream& in, TensorSpec& spec) {
  spec.dtype = Known(FindDType(&DTypeInfo::xla_name, ReadWord(in)));
  Read(in, spec.dims);
}

}  // namespace

std::string Serialize(const Call& call) {
  std::ostringstream out;
  out << Info(call.kind).name << ' ' << call.size << ' ' << Name(call.reduction) << ' ' << call.peer
      << ' ' << call.tag << ' ' << call.split_dim << ' ' << call.concat_dim;
  Write(out, call.sources);
  Write(out, call.targets);
  Write(out, call.inputs);
  Write(out, call.like);
  if (call.is_lenient) out << ' ' << kLenient;
  return std::move(out).str();
}

Call ParseCall(std::string_view text) {
  std::istringstream in{std::string(text)};
  Call call;
  call.kind = Known(FindKind(ReadWord(in)));
  Read(in, call.size);
  call.reduction = Known(FindReduction(ReadWord(in)));
  Read(in, call.peer);
  Read(in, call.tag);
  Read(in, call.split_dim);
  Read(in, call.concat_dim);
  Read(in, call.sources);
  Read(in, call.targets);
  Read(in, call.inputs);
  Read(in, call.like);
  std::string last;
  call.is_lenient = in >> last && last == kLenient;
  Validate(call, Info(call.kind).name);
  return call;
}

}  // namespace xla_coll
