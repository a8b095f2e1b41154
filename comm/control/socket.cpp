#include "comm/control/socket.hpp"

#include <arpa/inet.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <mutex>
#include <set>
#include <vector>

#include "runtime/error.hpp"

namespace ht {
namespace {

constexpr int kFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

struct OpenSockets {
  std::mutex mutex;
  std::set<int> numbers;

  static OpenSockets& all() {
    static auto* const instance = [] {
      auto* made = new OpenSockets;  // never destroyed: a group may outlive main()
      pthread_atfork([] { all().mutex.lock(); }, [] { all().mutex.unlock(); }, drop_in_child);
      return made;
    }();
    return *instance;
  }

  // The numbers stay taken, since objects in the child still hold them.
  static void drop_in_child() {
    const FileDescriptor nothing(open("/dev/null", O_RDWR | O_CLOEXEC));
    for (const int number : all().numbers) dup3(nothing.get(), number, O_CLOEXEC);
    all().mutex.unlock();
  }
};

struct Address {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  int family() const { return storage.ss_family; }

  std::string number() {
    char text[NI_MAXHOST] = "";
    if (family() != AF_UNIX)
      getnameinfo(get(), length, text, sizeof text, nullptr, 0, NI_NUMERICHOST);
    // A listener of both families sees an IPv4 number in IPv6's form.
    const std::string_view whole = text, mapped = "::ffff:";
    return std::string(whole.substr(whole.starts_with(mapped) ? mapped.size() : 0));
  }
};

// The leading zero byte makes it abstract: it goes when the socket does.
Address local_address(const std::string& name) {
  const std::string path = '\0' + concat("halotile/", geteuid(), "/", name);
  sockaddr_un local{.sun_family = AF_UNIX};
  path.copy(local.sun_path, sizeof local.sun_path);
  Address address{.length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + path.size())};
  std::memcpy(&address.storage, &local, sizeof local);
  return address;
}

std::vector<Address> resolve(const std::string& host, const std::string& port,
                             std::string& problem) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), port.c_str(), &hints, &found); error != 0) {
    problem = gai_strerror(error);
    return {};
  }
  std::vector<Address> addresses;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    Address& address = addresses.emplace_back(Address{.length = each->ai_addrlen});
    std::memcpy(&address.storage, each->ai_addr, each->ai_addrlen);
  }
  freeaddrinfo(found);
  return addresses;
}

bool is_loopback(const std::string& number) {
  return number.starts_with("127.") || number == "::1";
}

void set_option(const Socket& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

// Refuses another user's end of a Unix socket.
bool prepare(const Socket& socket) {
  if (!socket.own_address().empty()) {
    set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    return true;
  }
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

// 0, or else errno.
int connect_to(const Socket& socket, Address address) {
  constexpr int kMilliseconds = 1200;  // enough for one lost packet to be sent again
  if (!socket) return errno;
  if (connect(socket.get(), address.get(), address.length) == 0) return 0;
  if (errno != EINPROGRESS) return errno;
  if (!socket.wait(POLLOUT, kMilliseconds)) return ETIMEDOUT;
  int error = 0;
  socklen_t length = sizeof error;
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &length);
  return error;
}

// TCP lets a socket that dials a free port of its own host connect to itself.
bool is_own_peer(const Socket& socket) {
  Address own, peer;
  getsockname(socket.get(), own.get(), &own.length);
  getpeername(socket.get(), peer.get(), &peer.length);
  return own.length == peer.length && std::memcmp(own.get(), peer.get(), own.length) == 0;
}

}  // namespace

Socket::Socket(int number) : file_(number) {
  if (number < 0) return;
  const std::lock_guard lock(OpenSockets::all().mutex);
  OpenSockets::all().numbers.insert(number);
}

Socket::~Socket() {
  if (!file_) return;
  const std::lock_guard lock(OpenSockets::all().mutex);
  OpenSockets::all().numbers.erase(get());
  file_ = FileDescriptor();
}

std::pair<Socket, Socket> Socket::connected_pair() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | kFlags, 0, ends) != 0) fail_from_errno("open a socket");
  return {Socket(ends[0]), Socket(ends[1])};
}

bool Socket::wait(short events, int milliseconds) const {
  pollfd request{get(), events, 0};
  return poll(&request, 1, milliseconds) > 0;
}

Socket Socket::accept() const {
  Socket caller(accept4(get(), nullptr, nullptr, kFlags));
  if (!caller && (errno == EMFILE || errno == ENFILE))
    fail(HT_SYSTEM, "rank 0 needs an open file for each rank, and has too few; raise ulimit -n");
  return caller && prepare(caller) ? std::move(caller) : Socket();
}

std::string Socket::own_address() const {
  Address address;
  return getsockname(get(), address.get(), &address.length) == 0 ? address.number() : "";
}

Endpoint Endpoint::named(std::string name) {
  Endpoint endpoint;
  endpoint.text_ = std::move(name);
  return endpoint;
}

Endpoint Endpoint::parse(const std::string& address) {
  Endpoint endpoint = named(address);
  const size_t colon = std::min(address.rfind(':'), address.size());
  std::string& host = endpoint.host_ = address.substr(0, colon);
  const std::string& port = endpoint.port_ = address.substr(std::min(colon + 1, address.size()));
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  uint16_t number = 0;
  const char* end = port.data() + port.size();
  if (host.empty() || (!bracketed && host.find(':') != std::string::npos) ||
      std::from_chars(port.data(), end, number).ptr != end || number == 0)
    refuse("address is '", address.substr(0, 300),
           "', but must be host:port, such as node1:29600 or [::1]:29600");
  return endpoint;
}

Socket Endpoint::listen() const {
  std::string problem;
  std::vector addresses =
      is_tcp() ? resolve(host_, port_, problem) : std::vector{local_address(text_)};
  // Others may know a name by any of its numbers; or by none, if it has Debian's loopback one.
  if (is_tcp() && !addresses.empty() && !is_loopback(host_) && !host_.starts_with("localhost") &&
      (addresses.size() > 1 || is_loopback(addresses[0].number()))) {
    addresses = resolve("::", port_, problem);
    std::ranges::copy(resolve("0.0.0.0", port_, problem), std::back_inserter(addresses));
  }
  for (Address& address : addresses) {
    Socket listener(socket(address.family(), SOCK_STREAM | kFlags, 0));
    set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address.family() == AF_INET6) set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(listener.get(), address.get(), address.length) == 0 &&
        ::listen(listener.get(), SOMAXCONN) == 0)
      return listener;
    if (errno == EADDRINUSE)
      refuse("another rank 0", is_tcp() ? ", or another program," : "", " is already using '",
             text_, "'; give each job its own ", is_tcp() ? "port" : "name");
    problem = std::strerror(errno);
  }
  fail(HT_SYSTEM, "rank 0 cannot listen on '", text_, "': ", problem,
       "; give it an address of its own host, or 0.0.0.0 for all of them");
}

Socket Endpoint::dial(std::string& problem) const {
  for (const Address& address :
       is_tcp() ? resolve(host_, port_, problem) : std::vector{local_address(text_)}) {
    Socket socket(::socket(address.family(), SOCK_STREAM | kFlags, 0));
    const int error = connect_to(socket, address);
    if (error == 0 && !is_own_peer(socket) && prepare(socket)) return socket;
    problem = std::strerror(error != 0 ? error : ECONNREFUSED);
  }
  return {};
}

std::string host_identity() {
  char boot[64] = "";
  const FileDescriptor file(open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC));
  if (read(file.get(), boot, sizeof boot - 1) <= 0) gethostname(boot, sizeof boot - 1);
  struct stat network {};
  stat("/proc/thread-self/ns/net", &network);
  return concat(boot, " ", network.st_ino, " ", geteuid());
}

}  // namespace ht
