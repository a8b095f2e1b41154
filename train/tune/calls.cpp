#include "train/tune/calls.hpp"

#include <algorithm>
#include <charconv>
#include <sstream>

#include "train/base/error.hpp"

namespace train {
namespace {

constexpr size_t kLongestLine = 1000, kMostProblems = 4096, kMostSizes = 8;

Call parse(const std::string& problem, const std::string& sizes) {
  Call call{problem};
  std::istringstream words(problem + " " + sizes);
  words >> call.pass >> call.dtype;
  for (std::string word; words >> word;) {
    const size_t equals = std::min(word.find('='), word.size() - 1);
    int32_t value = -1;
    const char* end = word.data() + word.size();
    if (std::from_chars(word.data() + equals + 1, end, value).ptr != end || value < 0)
      fail("the log has '", word, "' in '", problem,
           "', but needs a name=number there; log the run again");
    call.numbers[word.substr(0, equals)] = value;
  }
  return call;
}

}  // namespace

int64_t Call::operator[](const std::string& name) const {
  if (!numbers.contains(name))
    fail("the log gives no ", name, " for '", problem, "'; log the run again");
  return numbers.at(name);
}

// A launcher or a progress bar may have put text before the line's own.
void Calls::add_line(std::string_view line) {
  constexpr std::string_view kStart = "halotile: ", kBar = " | ", kArrow = " -> ";
  const size_t start = line.rfind(kStart);
  if (start == std::string_view::npos) return;
  line = line.substr(start + kStart.size(), kLongestLine);
  const size_t arrow = line.find(kArrow), bar = line.substr(0, arrow).find(kBar);
  const bool has_choices = line.starts_with("conv_") || line.starts_with("attention_");
  if (!has_choices || arrow == std::string_view::npos || bar == std::string_view::npos) return;
  const size_t sizes = bar + kBar.size();
  ++counts_[std::string(line.substr(0, bar))][std::string(line.substr(sizes, arrow - sizes))];
  if (counts_.size() > kMostProblems)
    fail("the log has more than ", kMostProblems, " problems, which is the limit; log fewer sizes");
}

std::vector<std::vector<Call>> Calls::by_problem() const {
  std::vector<std::vector<Call>> all;
  all.reserve(counts_.size());
  for (const auto& [problem, by_sizes] : counts_) {
    std::vector<std::pair<std::string, int64_t>> ranked(by_sizes.begin(), by_sizes.end());
    std::ranges::stable_sort(ranked, std::greater(), [](const auto& each) {
      return std::pair(each.first.ends_with("vendor=1"), each.second);
    });
    ranked.resize(std::min(ranked.size(), kMostSizes));
    std::vector<Call>& calls = all.emplace_back();
    for (const auto& each : ranked) calls.push_back(parse(problem, each.first));
  }
  return all;
}

}  // namespace train
