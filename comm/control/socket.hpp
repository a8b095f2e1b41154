// The sockets of the control channel. None blocks.
#pragma once

#include <string>

#include "comm/control/file_descriptor.hpp"

namespace ht {

constexpr size_t kMaxGroupName = 64;

// A forked child, such as a data loader's worker, loses its copy. Otherwise it would hold the
// connection open after the rank's death.
class Socket {
 public:
  Socket() = default;
  explicit Socket(int number);
  Socket(Socket&&) = default;
  Socket& operator=(Socket&&) = default;
  ~Socket();

  static std::pair<Socket, Socket> connected_pair();

  explicit operator bool() const { return static_cast<bool>(file_); }
  int get() const { return file_.get(); }

  // Whether one of poll's `events` came in time.
  bool wait(short events, int milliseconds) const;
  // Of a listener. Absent if nobody is calling, or only another user of this host.
  Socket accept() const;
  // As a number; "" unless this is TCP.
  std::string own_address() const;

 private:
  FileDescriptor file_;
};

// Where rank 0 listens: at a name on this host, or at a TCP address.
class Endpoint {
 public:
  static Endpoint named(std::string name);
  static Endpoint parse(const std::string& address);

  const std::string& text() const { return text_; }
  bool is_tcp() const { return !port_.empty(); }

  Socket listen() const;
  // One try, of about a second at most. If the socket is absent, `problem` says why.
  Socket dial(std::string& problem) const;

 private:
  std::string text_, host_, port_;
};

// Equal for processes that can share memory and names of sockets.
std::string host_identity();

}  // namespace ht
