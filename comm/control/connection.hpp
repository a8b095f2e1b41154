// Messages between a rank and the hub. Each is its length and kind in one word, and then fields:
// little-endian 64-bit words, and texts and lists that start with their length.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "comm/control/socket.hpp"
#include "runtime/error.hpp"

namespace ht {

// "halotil" and a version, which changes with any message or transport.
constexpr uint64_t kProtocol = 0x68616c6f74696c03;

constexpr size_t kMaxHelloBytes = 8 << 10, kMaxMessageBytes = 1 << 20;

enum class Topic : uint8_t {
  hello = 1,  // protocol, token, rank, size, host, settings
  admitted,   // heartbeat limit, join limit
  welcome,    // whether all share a host; the number by which other hosts reach this rank
  beat,       // from a rank: calls finished, long work, place. From the hub: nothing
  party,      // the ranks, name and late limit of a group or pair, before the first call in it
  call,       // one that the rank has started
  trade,      // texts: one for all ranks or one for each, and back, one from each
  warning,    // text
  failure,    // status, text
  leave,      // from the hub: how many of the rank's calls it has seen finish
  vote,       // party, calls made, place, ballot. Back: the distinct ballots, and who cast which
};

// What reading throws if a message breaks the format.
struct Garbled : std::exception {};

class Letter {
 public:
  explicit Letter(Topic topic) : topic_(topic) {}

  Letter& word(uint64_t value);
  Letter& seconds(double value);
  Letter& text(std::string_view value);
  Letter& words(std::span<const int64_t> values);
  Letter& texts(std::span<const std::string> values);
  static Letter of(const Error& failure);

 private:
  friend class Connection;
  Topic topic_;
  std::string fields_;
};

// Valid until its connection next receives.
class Reader {
 public:
  Reader(Topic topic, std::string_view fields) : topic_(topic), rest_(fields) {}

  Topic topic() const { return topic_; }
  uint64_t word();
  double seconds();
  std::string_view text();
  std::vector<int64_t> words();
  std::vector<std::string> texts();
  Error failure();
  // A list's length, which the rest of the message could hold.
  size_t length();

 private:
  std::string_view take(uint64_t bytes);

  Topic topic_;
  std::string_view rest_;
};

class Connection {
 public:
  Connection() = default;
  explicit Connection(Socket socket) : socket_(std::move(socket)) {}

  const Socket& socket() const { return socket_; }
  short awaited_events() const;

  void post(const Letter& letter);
  void post_last_words(const Error& error) noexcept;  // if memory allows
  // Writes what the socket takes. A broken one shows when it is read.
  void flush();
  // Flushes, and once nothing is left, tells the peer that nothing will follow.
  void finish();

  // Reads what has come, up to about `limit` bytes. False at the end, or if the socket broke.
  bool receive(size_t limit);
  std::optional<Reader> next(size_t limit);
  // Receives likewise, and drops it.
  bool discard();

 private:
  Socket socket_;
  std::string unsent_, received_;
  size_t consumed_ = 0;
};

}  // namespace ht
