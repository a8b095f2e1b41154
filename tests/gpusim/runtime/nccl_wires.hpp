// What joins the processes of one communicator in NCCL's double: a ring of bytes for each channel
// and ordered pair, in a file with no name. It is found through /proc, so it works between network
// namespaces, and it leaves nothing behind.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace gpusim {

// Sends and collectives never match each other.
enum class Channel { messages, collectives };

class Wires {
 public:
  static constexpr int kMaxRanks = 64;

  // Returns the path by which each rank opens them, for as long as this process lives.
  static std::string create();

  // `card` is the same for ranks that NCCL would see as on one GPU.
  Wires(const std::string& path, int rank, uint64_t card);
  ~Wires() { close(); }
  Wires(const Wires&) = delete;
  Wires& operator=(const Wires&) = delete;

  // To the others, this is the same as an exit.
  void close();

  bool has_joined(int peer) const { return card_of(peer) != 0; }
  uint64_t card_of(int peer) const;
  bool has_exited(int peer) const;

  // Says that this rank wants the connection, and returns whether the peer has said so too.
  bool connect(Channel channel, int peer);

  // Each moves what it can, and returns how much that was.
  size_t write(Channel channel, int to, std::string_view bytes);
  size_t read(Channel channel, int from, std::span<char> bytes);

 private:
  struct Shared;
  int rank_, file_;
  Shared* shared_;
};

}  // namespace gpusim
