// Plays a script to a real Hub, as its ranks, or to a real Member, as its hub, over Unix sockets of
// this process. Each poll() of theirs plays a line and moves a made-up clock, so nothing sleeps and
// limits run out at the same point each time.
//
// Few mutations of a message's bytes keep its lengths right, and none finds a party's id. So a
// script has a character for each field, and an escape for any bytes at all:
//
//   script   the job's size, from 2 to 4, to play to a hub, or else anything; then steps
//   step     '.' for half a second, or a sender's digit, a topic, fields, and ';' or a line feed
//   topic    one of kTopics; '!' for fields without a frame; '$' to hang up
//   field    see append_field
#include <cxxabi.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <bit>

#include "comm/control/member.hpp"
#include "tests/fuzz/target.hpp"

namespace fuzz {
namespace {

using namespace ht;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr std::string_view kTopics = "0hawbpctWflv";  // in Topic's order
constexpr int kMemberJobSize = 3;

// Far ahead of the real one, so that a timed wait for a condition lasts until it is notified.
std::atomic<Clock::time_point> now;
constexpr Clock::time_point kStart(1'000'000h);

std::string word(uint64_t value) { return {reinterpret_cast<const char*>(&value), sizeof value}; }
std::string text(std::string_view value) { return word(value.size()) += value; }

Terms terms_of(int rank, int size) {
  static const std::string name = concat("fuzz-", getpid());
  return Terms({.rank = rank,
                .size = size,
                .name = name.c_str(),
                .token = "t",
                .join_seconds = 4,
                .heartbeat_seconds = 5,
                .warning_seconds = 0.6,
                .late_seconds = 2});
}

class Player {
 public:
  Player(std::string_view script, const Terms& terms) : rest_(script), terms_(terms) {
    if (terms.rank != 0) listener_ = terms.endpoint.listen();
  }

  Socket connect_rank_zero() {
    auto [own, hubs] = Socket::connected_pair();
    sockets_[0] = std::move(own);
    return std::move(hubs);
  }

  void play_a_line() {
    now = now.load() + (rest_.empty() || rest_[0] == '.' ? 500ms : 30ms);
    if (rest_.empty())
      for (const Socket& socket : sockets_) shutdown(socket.get(), SHUT_WR);
    else
      while (play_a_step()) continue;
  }

 private:
  char take() {
    const std::string_view taken = take(1);
    return taken.empty() ? '\n' : taken[0];
  }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void append_field(std::string& to, char field) {
    static const std::string own_host = host_identity();
    switch (field) {
      case '0' ... '9': to += word(field - '0'); break;
      case '-': to += word(-1); break;
      case '^': to += word(uint64_t{1} << 62); break;
      case '=': to += word(std::bit_cast<uint64_t>(1.0)); break;
      case 'P': to += word(kProtocol); break;
      case 'A' ... 'F': to += word(party_ids_[field - 'A']); break;  // in order of their messages
      case '_': to += text(""); break;
      case 'a' ... 'z': to += text({&field, 1}); break;
      case 'G': to += text(kOnGpu); break;
      case 'H': to += text(own_host); break;
      case 'S': to += text(terms_.settings); break;
      case 'V': to += text(kVotes); break;
      case '\\': to += take(static_cast<uint8_t>(take())); break;
      default: break;
    }
  }

  void note_party(std::string_view fields) try {
    Reader message(Topic::party, fields);
    party_ids_[parties_ % party_ids_.size()] =
        Party{message.words(), std::string(message.text())}.id;
    ++parties_;
  } catch (const Garbled&) {
    // The hub will say so too.
  }

  const Socket& socket_of(uint8_t sender) {
    Socket& socket = sockets_[listener_ ? 0 : sender % sockets_.size()];
    if (std::string problem; !socket)
      socket = listener_ ? listener_.accept() : terms_.endpoint.dial(problem);
    return socket;
  }

  // Whether the line goes on.
  bool play_a_step() {
    const char sender = take();
    if (sender == '.' || sender == '\n') return false;
    const Socket& socket = socket_of(sender);
    const char kind = take();
    const auto topic = static_cast<uint8_t>(kTopics.find(kind));
    std::string bytes;
    char field = take();
    for (; field != ';' && field != '\n'; field = take()) append_field(bytes, field);
    if (Topic{topic} == Topic::party) note_party(bytes);
    if (kind != '!') bytes.insert(0, word(bytes.size() << 8 | topic));
    if (kind == '$')
      shutdown(socket.get(), SHUT_WR);
    else
      send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    return field == ';';
  }

  std::string_view rest_;
  const Terms& terms_;
  Socket listener_;
  std::array<Socket, 8> sockets_;
  std::array<uint64_t, 6> party_ids_{};
  size_t parties_ = 0;
};

// Only one thread polls at a time: the hub's, or a member's maker and then its own.
Player* player = nullptr;

// Asks what a Job asks, and checks what it would rely on.
void be_a_rank(const Terms& terms) try {
  const Party everyone({0, 1, 2});
  Journal journal;
  journal.on_cpu().started = journal.add({{std::make_shared<Party>(everyone), {"barrier"}, 1}});
  Failure failure;
  Member member(terms, journal, failure);
  member.wait_for_everyone();
  require(member.trade({""}).size() == kMemberJobSize, "a trade has a text from each rank");
  require(member.vote(everyone, {}).size() == kMemberJobSize, "a vote has a ballot from each rank");
} catch (const Error&) {
  // A clean refusal.
}

}  // namespace

void try_input(std::string_view input) {
  if (input.empty()) return;
  const bool is_for_hub = input[0] >= '2' && input[0] <= '4';
  const Terms terms = is_for_hub ? terms_of(0, input[0] - '0') : terms_of(1, kMemberJobSize);
  Player own(input.substr(1), terms);
  player = &own;
  now = kStart;
  if (is_for_hub)
    const Hub hub(terms, own.connect_rank_zero());
  else
    be_a_rank(terms);
}

// The linker sends the calls here: see CMakeLists.txt.
Clock::time_point made_up_now() asm("__wrap__ZNSt6chrono3_V212steady_clock3nowEv");
Clock::time_point made_up_now() { return now; }

extern "C" {

int __wrap_nanosleep(const timespec*, timespec*) { return 0; }

int __real_poll(pollfd* awaited, nfds_t count, int milliseconds);
int __wrap_poll(pollfd* awaited, nfds_t count, int) {
  player->play_a_line();
  return __real_poll(awaited, count, 0);
}

// The control threads catch everything, which would hide an exception that nobody meant.
void* __real___cxa_begin_catch(void* exception);
void* __wrap___cxa_begin_catch(void* exception) {
  void* caught = __real___cxa_begin_catch(exception);
  const std::type_info& type = *abi::__cxa_current_exception_type();
  require(type == typeid(Error) || type == typeid(Garbled), "only Error and Garbled are thrown");
  return caught;
}

}  // extern "C"

}  // namespace fuzz
