#include "comm/diagnostics/recorder.h"

#include <array>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <map>

#include "comm/diagnostics/planned_faults.h"
#include "comm/process/per_process.h"
#include "core/error.h"

namespace xla_coll::comm {
namespace {

std::string Quoted(std::string_view text) {
  std::ostringstream out;
  out << '"' << std::hex << std::setfill('0');
  for (const char character : text) {
    const auto code = static_cast<unsigned char>(character);
    if (code < 0x20 || character == '"' || character == '\\') {
      out << "\\u" << std::setw(4) << int{code};
    } else {
      out << character;
    }
  }
  out << '"';
  return std::move(out).str();
}

// As a string, since JSON numbers do not hold 64 bits.
std::string Id(uint64_t value) { return Cat('"', std::hex, value, '"'); }

}  // namespace

Recorder& Recorder::Get() {
  return PerProcess<Recorder>([] { return new Recorder; });
}

void Recorder::Configure(GlobalRank rank, int world_size, std::string directory) {
  const std::lock_guard lock(mutex_);
  rank_ = rank;
  world_size_ = world_size;
  directory_ = std::move(directory);
}

uint64_t Recorder::Begin(const std::shared_ptr<const GroupInfo>& group, ChannelId channel,
                         uint64_t sequence, const Summary& summary) {
  PassFaultPoint(summary.kind);
  const std::lock_guard lock(mutex_);
  Record& record = records_[count_ % kCapacity];
  record = {record.group == group ? std::move(record.group) : std::shared_ptr(group),
            sequence,
            Ticks(),
            0,
            summary,
            channel,
            State::kStarted};
  return count_++;
}

void Recorder::End(uint64_t number, bool succeeded) {
  const std::lock_guard lock(mutex_);
  Record& record = records_[number % kCapacity];
  if (count_ - number > kCapacity || record.state != State::kStarted) return;
  record.end_ns = Ticks();
  record.state = succeeded ? State::kCompleted : State::kFailed;
}

std::vector<Recorder::Record> Recorder::Records() {
  const std::lock_guard lock(mutex_);
  return InWallTime();
}

std::vector<Recorder::Record> Recorder::InWallTime() const {
  const Moment now{};
  std::vector<Record> records;
  for (uint64_t number = count_ - std::min(count_, kCapacity); number < count_; ++number) {
    Record& record = records.emplace_back(records_[number % kCapacity]);
    record.start_ns = now.NsSinceEpoch(record.start_ns, origin_);
    if (record.state != State::kStarted) record.end_ns = now.NsSinceEpoch(record.end_ns, origin_);
  }
  return records;
}

// One record a line, and those last, so that a dump that is cut off can still be read.
std::string Recorder::ToJson(const std::string& reason) const {
  constexpr std::array kStates = {"started", "completed", "failed"};
  std::map<uint64_t, std::string> groups;
  std::vector<std::string> lines;
  const uint64_t dropped = count_ - std::min(count_, kCapacity);
  for (const Record& record : InWallTime()) {
    const GroupInfo& group = *record.group;
    const Summary& summary = record.summary;
    if (!groups.contains(group.id)) {
      groups[group.id] = Cat(Id(group.id), R"(: {"name": )", Quoted(group.name), R"(, "ranks": [)",
                             Join(group.members), "]}");
    }
    lines.push_back(
        Cat(R"({"group": )", Id(group.id), R"(, "channel": )", Quoted(Name(record.channel)),
            R"(, "sequence": )", record.sequence, R"(, "op": )", Quoted(Info(summary.kind).name),
            R"(, "call": )", Quoted(Cat(summary)), R"(, "signature": )", Id(summary.signature),
            R"(, "peer": )", summary.peer, R"(, "tag": )", summary.tag, R"(, "bytes": )",
            summary.bytes, R"(, "state": )", Quoted(kStates.at(static_cast<size_t>(record.state))),
            R"(, "start_ns": )", record.start_ns, R"(, "end_ns": )", record.end_ns, "}"));
  }
  std::vector<std::string> group_entries;
  group_entries.reserve(groups.size());
  for (const auto& [id, entry] : groups) group_entries.push_back(entry);
  return Cat(R"({"format": "xla_coll.trace", "version": )", kFormatVersion, R"(, "rank": )", rank_,
             R"(, "world_size": )", world_size_, R"(, "time_ns": )", Moment().since_epoch.count(),
             R"(, "dropped": )", dropped, R"(, "reason": )", Quoted(reason), R"(, "groups": {)",
             Join(group_entries), R"(}, "records": [)", "\n", Join(lines, ",\n"), "\n]}\n");
}

std::string Recorder::Dump(const std::string& reason, std::string directory) {
  const std::lock_guard lock(mutex_);
  if (directory.empty()) directory = directory_;
  const std::filesystem::path path = std::filesystem::path(directory) / Cat("rank", rank_, ".json");
  std::filesystem::create_directories(directory);
  std::ofstream file(path);
  if (!(file << ToJson(reason)).flush()) {
    throw std::system_error(errno, std::system_category(), "cannot write " + path.string());
  }
  return path;
}

}  // namespace xla_coll::comm
