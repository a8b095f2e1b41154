#include "comm/control/journal.hpp"

#include <cmath>

#include "runtime/error.hpp"

namespace ht {
namespace {

constexpr uint64_t kRemembered = 64;

// One line, cut between UTF-8 characters.
std::string phrase(std::string_view given) {
  size_t length = std::min(given.size(), kMaxPhrase);
  while (length > 0 && length < given.size() && (given[length] & 0xc0) == 0x80) --length;
  std::string text(given.substr(0, length));
  for (char& letter : text)
    if (static_cast<uint8_t>(letter) < ' ') letter = ' ';
  return text;
}

}  // namespace

uint64_t Journal::add(std::vector<Meeting> meetings) {
  const std::lock_guard lock(mutex_);
  for (; entries_.size() >= kRemembered && dropped_ < reported_; ++dropped_) entries_.pop_front();
  entries_.push_back({{std::move(meetings), place_}, Clock::now()});
  return added();
}

void Journal::mark(std::string_view place) {
  const std::lock_guard lock(mutex_);
  place_ = phrase(place);
}

void Journal::declare(std::string_view long_work) {
  const std::lock_guard lock(mutex_);
  long_work_ = phrase(long_work);
}

void Journal::follow_gpu(std::shared_ptr<const Progress> progress) {
  const std::lock_guard lock(mutex_);
  on_gpu_ = std::move(progress);
}

uint64_t Journal::furthest(uint64_t Progress::*count) const {
  return std::max(read_shared(on_cpu_.*count), on_gpu_ ? read_shared(*on_gpu_.*count) : 0);
}

Journal::State Journal::report(const std::function<void(const Call&)>& tell) {
  const std::lock_guard lock(mutex_);
  const uint64_t finished = furthest(&Progress::finished);  // first, or it could pass the other
  for (const uint64_t started = furthest(&Progress::started); reported_ < started; ++reported_)
    tell(entries_[reported_ - dropped_].call);
  return {finished, long_work_, place_};
}

std::optional<Call> Journal::call_beyond(uint64_t count) const {
  const std::lock_guard lock(mutex_);
  if (added() <= count) return std::nullopt;
  return entries_.back().call;
}

bool Journal::has_unfinished_call() const {
  const std::lock_guard lock(mutex_);
  return furthest(&Progress::finished) < added();
}

std::pair<uint64_t, std::string> Journal::position() const {
  const std::lock_guard lock(mutex_);
  return {added(), place_};
}

std::string Journal::history(int job_size, bool failed) const {
  const std::lock_guard lock(mutex_);
  const uint64_t finished = furthest(&Progress::finished), started = furthest(&Progress::started);
  std::string text;
  for (uint64_t index = added() - std::min(added(), kRemembered); index < added(); ++index) {
    const Entry& entry = entries_[index - dropped_];
    const char* state = index < finished  ? "done"
                        : index < started ? failed ? "failed" : "running"
                        : failed          ? "never started"
                                          : "queued";
    const double age = std::chrono::duration<double>(Clock::now() - entry.made).count();
    text += concat(describe(entry.call, job_size), ": ", state, ", called ",
                   std::round(age * 1000) / 1000, " s ago\n");
  }
  return text;
}

}  // namespace ht
