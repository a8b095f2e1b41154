#include "comm/control/connection.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <bit>
#include <cerrno>
#include <cstring>

namespace ht {
namespace {

static_assert(std::endian::native == std::endian::little);
constexpr size_t kWord = sizeof(uint64_t);

void append_word(std::string& to, uint64_t value) {
  to.append(reinterpret_cast<const char*>(&value), kWord);
}

}  // namespace

Letter& Letter::word(uint64_t value) {
  append_word(fields_, value);
  return *this;
}

Letter& Letter::seconds(double value) { return word(std::bit_cast<uint64_t>(value)); }

Letter& Letter::text(std::string_view value) {
  word(value.size()).fields_ += value;
  return *this;
}

Letter& Letter::words(std::span<const int64_t> values) {
  word(values.size());
  for (const int64_t value : values) word(value);
  return *this;
}

Letter& Letter::texts(std::span<const std::string> values) {
  word(values.size());
  for (const std::string& value : values) text(value);
  return *this;
}

Letter Letter::of(const Error& failure) {
  constexpr size_t kLongest = 4000;
  return Letter(Topic::failure)
      .word(failure.status())
      .text(std::string_view(failure.what()).substr(0, kLongest));
}

std::string_view Reader::take(uint64_t bytes) {
  if (bytes > rest_.size()) throw Garbled();
  const std::string_view taken = rest_.substr(0, bytes);
  rest_.remove_prefix(bytes);
  return taken;
}

uint64_t Reader::word() {
  uint64_t value = 0;
  std::memcpy(&value, take(kWord).data(), kWord);
  return value;
}

double Reader::seconds() {
  const auto value = std::bit_cast<double>(word());
  if (!(value >= 0)) throw Garbled();
  return value;
}

std::string_view Reader::text() { return take(word()); }

size_t Reader::length() {
  const uint64_t count = word();
  if (count > rest_.size() / kWord) throw Garbled();
  return count;
}

std::vector<int64_t> Reader::words() {
  std::vector<int64_t> values(length());
  for (int64_t& value : values) value = static_cast<int64_t>(word());
  return values;
}

std::vector<std::string> Reader::texts() {
  std::vector<std::string> values(length());
  for (std::string& value : values) value = text();
  return values;
}

Error Reader::failure() {
  const uint64_t status = word();
  if (status == HT_OK || status > HT_INTERNAL) throw Garbled();
  return {static_cast<ht_status>(status), std::string(text())};
}

short Connection::awaited_events() const { return unsent_.empty() ? POLLIN : POLLIN | POLLOUT; }

void Connection::post(const Letter& letter) {
  if (!socket_) return;
  unsent_.reserve(unsent_.size() + sizeof(uint64_t) + letter.fields_.size());  // all or nothing
  append_word(unsent_, letter.fields_.size() << 8 | static_cast<uint8_t>(letter.topic_));
  unsent_ += letter.fields_;
}

void Connection::post_last_words(const Error& error) noexcept {
  try {
    post(Letter::of(error));
  } catch (const std::exception&) {  // hanging up says enough
  }
}

void Connection::flush() {
  if (unsent_.empty()) return;
  const ssize_t sent = send(socket_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  if (sent >= 0)
    unsent_.erase(0, sent);
  else if (errno != EAGAIN && errno != EINTR)
    unsent_.clear();
}

void Connection::finish() {
  flush();
  if (unsent_.empty()) shutdown(socket_.get(), SHUT_WR);
}

bool Connection::receive(size_t limit) {
  received_.erase(0, std::exchange(consumed_, 0));
  char piece[16 << 10];
  while (received_.size() < limit + kWord) {
    const ssize_t bytes = recv(socket_.get(), piece, sizeof piece, 0);
    if (bytes <= 0) return bytes < 0 && (errno == EAGAIN || errno == EINTR);
    received_.append(piece, bytes);
  }
  return true;
}

bool Connection::discard() {
  consumed_ = received_.size();
  return receive(kMaxMessageBytes);
}

std::optional<Reader> Connection::next(size_t limit) {
  const std::string_view rest = std::string_view(received_).substr(consumed_);
  if (rest.size() < kWord) return std::nullopt;
  const uint64_t head = Reader(Topic{}, rest).word();
  const uint64_t bytes = head >> 8;
  if (bytes > limit) throw Garbled();
  if (rest.size() < kWord + bytes) return std::nullopt;
  consumed_ += kWord + bytes;
  return Reader(static_cast<Topic>(head), rest.substr(kWord, bytes));
}

}  // namespace ht
