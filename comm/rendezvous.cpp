#include "comm/rendezvous.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <cstring>

#include "comm/patience.hpp"
#include "runtime/error.hpp"

namespace ht {
namespace {

constexpr int kPollMilliseconds = 2;

class Address {
 public:
  explicit Address(const std::string& name) {
    // The leading zero byte makes the address abstract: it goes when the socket does.
    const std::string path = '\0' + concat("halotile/", geteuid(), "/", name);
    address_.sun_family = AF_UNIX;
    path.copy(address_.sun_path, sizeof address_.sun_path);
    length_ = offsetof(sockaddr_un, sun_path) + path.size();
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  socklen_t length() const { return length_; }

 private:
  sockaddr_un address_{};
  socklen_t length_;
};

// One byte of data, and room for one file descriptor.
struct Envelope {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

FileDescriptor open_socket() {
  FileDescriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) fail_from_errno("open a socket for the rendezvous");
  return socket;
}

bool becomes_readable(const FileDescriptor& socket) {
  pollfd request{socket.get(), POLLIN, 0};
  return poll(&request, 1, kPollMilliseconds) > 0;
}

bool is_same_user(const FileDescriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

FileDescriptor receive_file(const FileDescriptor& socket) {
  Envelope envelope;
  if (recvmsg(socket.get(), &envelope.message, MSG_CMSG_CLOEXEC) <= 0) return FileDescriptor();
  const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  int number = -1;
  if (header != nullptr && header->cmsg_type == SCM_RIGHTS)
    std::memcpy(&number, CMSG_DATA(header), sizeof number);
  return FileDescriptor(number);
}

}  // namespace

Doorman::Doorman(const std::string& name) : listener_(open_socket()) {
  const Address address(name);
  if (bind(listener_.get(), address.get(), address.length()) != 0) {
    if (errno == EADDRINUSE)
      refuse("another rank 0 is already using the name '", name, "'; give each job its own");
    fail_from_errno("bind the rendezvous socket");
  }
  if (listen(listener_.get(), SOMAXCONN) != 0) fail_from_errno("listen for ranks");
}

void Doorman::hand_out(const FileDescriptor& memory) const {
  if (!becomes_readable(listener_)) return;
  const FileDescriptor caller(
      accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!caller || !is_same_user(caller)) return;
  Envelope envelope;
  cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  *header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  const int number = memory.get();
  std::memcpy(CMSG_DATA(header), &number, sizeof number);
  // If this fails, the caller tries again or is reported missing.
  sendmsg(caller.get(), &envelope.message, MSG_NOSIGNAL);
}

FileDescriptor fetch_shared_memory(const std::string& name, int rank, double seconds) {
  const Address address(name);
  for (Patience patience(seconds); !patience.exhausted(); poll(nullptr, 0, kPollMilliseconds)) {
    const FileDescriptor socket = open_socket();
    if (connect(socket.get(), address.get(), address.length()) != 0 || !is_same_user(socket))
      continue;
    while (!becomes_readable(socket) && !patience.exhausted()) continue;
    if (FileDescriptor memory = receive_file(socket)) return memory;
  }
  fail(HT_TIMEOUT, "rank 0 did not open the group '", name, "' in the ", seconds, " s that rank ",
       rank, " waited; check that it was started, with the same name");
}

}  // namespace ht
