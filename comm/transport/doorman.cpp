#include "comm/transport/doorman.hpp"

#include <poll.h>
#include <sys/random.h>
#include <sys/socket.h>

#include <cstring>

#include "comm/control/patience.hpp"
#include "comm/control/socket.hpp"
#include "comm/control/ticker.hpp"

namespace ht {
namespace {

// One byte of data, and room for one file descriptor.
struct Envelope {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

void wait_to_read(const Socket& socket, const Lifeline& lifeline) {
  for (Patience patience(lifeline.join_seconds); !socket.wait(POLLIN, kTick.count());) {
    lifeline.failure().throw_if_set();
    if (patience.exhausted()) fail(HT_TIMEOUT, "the ranks did not come to share their memory");
  }
}

}  // namespace

void hand_to_all(const FileDescriptor& file, Lifeline& lifeline) {
  uint64_t random = 0;
  if (getrandom(&random, sizeof random, 0) < 0) fail_from_errno("draw a name for a socket");
  const Endpoint door = Endpoint::named(concat("memory-", random));
  const Socket listener = door.listen();
  lifeline.trade({door.text()});
  for (int served = 1; served < lifeline.size;) {
    wait_to_read(listener, lifeline);
    const Socket caller = listener.accept();
    if (!caller) continue;
    Envelope envelope;
    cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
    *header = {
        .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    const int number = file.get();
    std::memcpy(CMSG_DATA(header), &number, sizeof number);
    if (sendmsg(caller.get(), &envelope.message, MSG_NOSIGNAL) == 1) ++served;
  }
}

FileDescriptor fetch_from_doorman(Lifeline& lifeline) {
  std::string problem = "none was sent";
  const Socket socket = Endpoint::named(lifeline.trade({""})[0]).dial(problem);
  if (socket) {
    wait_to_read(socket, lifeline);
    Envelope envelope;
    if (recvmsg(socket.get(), &envelope.message, MSG_CMSG_CLOEXEC) == 1)
      if (const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
          header != nullptr && header->cmsg_type == SCM_RIGHTS) {
        int number = -1;
        std::memcpy(&number, CMSG_DATA(header), sizeof number);
        return FileDescriptor(number);
      }
  }
  lifeline.throw_cause_of(
      {HT_SYSTEM, concat("rank ", lifeline.rank, " got no shared memory from rank 0: ", problem)});
}

}  // namespace ht
