#include "comm/control/call.hpp"

#include <algorithm>

#include "runtime/error.hpp"

namespace ht {

Party::Party(std::vector<int64_t> job_ranks, std::string group_name, double limit)
    : ranks(std::move(job_ranks)),
      name(std::move(group_name)),
      late_seconds(limit),
      id(digest_of(name)) {
  for (const int64_t rank : ranks) id = add_to_digest(id, rank);
}

std::string name_ranks(std::vector<int64_t> ranks) {
  constexpr size_t kMostNamed = 8;
  std::ranges::sort(ranks);
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < std::min(ranks.size(), kMostNamed); ++i)
    text += concat(i == 0 ? "" : i + 1 == ranks.size() ? " and " : ", ", ranks[i]);
  return ranks.size() > kMostNamed ? concat(text, " and ", ranks.size() - kMostNamed, " more")
                                   : text;
}

std::string name_meeting(const Party& party, uint64_t number, int job_size) {
  const bool votes = party.name.ends_with(kVotes);
  const std::string name = party.name.substr(0, party.name.size() - (votes ? kVotes.size() : 0));
  return concat(votes ? "vote " : "collective ", number,
                std::ssize(party.ranks) == job_size ? "" : " of " + name_ranks(party.ranks),
                name.empty() ? "" : concat(" in the group '", name, "'"));
}

std::string describe(const Call& call, int job_size) {
  const Meeting& first = call.meetings.front();
  const size_t others = call.meetings.size() - 1;
  return concat(name_meeting(*first.party, first.number, job_size), ", ", first.signature.label,
                others == 0 ? "" : concat(" (with messages for ", others, " more)"),
                at_place(call.place));
}

std::string at_place(const std::string& place) { return place.empty() ? "" : " at " + place; }

}  // namespace ht
