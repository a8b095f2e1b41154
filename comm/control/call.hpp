// What a rank believes that it is doing, and with whom.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/control/digest.hpp"

namespace ht {

// Of a label, a place or a description of work.
constexpr size_t kMaxPhrase = 200;
// Ends the label of a call that is on one.
constexpr std::string_view kOnGpu = " on a GPU";

// Ranks that call together: a group, or the two ends of a message.
struct Party {
  explicit Party(std::vector<int64_t> job_ranks, std::string group_name = "", double limit = 0);
  std::vector<int64_t> ranks;
  std::string name;     // which tells it from others of the same ranks
  double late_seconds;  // 0 for the job's
  uint64_t id;
};

// All of a party must agree on this.
struct Signature {
  std::string label;    // such as "all_reduce (sum) of 4096 fp32"
  uint64_t digest = 0;  // of what the label leaves out, such as the counts
  // The bytes for and from each of the party, if each rank has counts of its own.
  std::vector<int64_t> sent, expected;
};

struct Meeting {
  std::shared_ptr<const Party> party;
  Signature signature;
  uint64_t number = 0;  // from 1, in the party's life
};

// A collective is one meeting. A batch of messages has one for each peer.
struct Call {
  std::vector<Meeting> meetings;
  std::string place;  // as the user last marked it
};

// What each of a party said in a vote.
using Ballots = std::vector<std::vector<int64_t>>;
// Ends the name of a party's twin, under which its votes are counted apart from its calls.
constexpr std::string_view kVotes = "\nvotes";
constexpr const char* kVoteLabel =
    "the use of a sharded model (which each rank must run too, or serve from the group's barrier)";

// "rank 1", "ranks 0 and 2", or the first few and a count of the rest.
std::string name_ranks(std::vector<int64_t> ranks);
// "collective 5", and if it is not the whole job's, whose.
std::string name_meeting(const Party& party, uint64_t number, int job_size);
std::string describe(const Call& call, int job_size);
// " at PLACE", or nothing.
std::string at_place(const std::string& place);

}  // namespace ht
