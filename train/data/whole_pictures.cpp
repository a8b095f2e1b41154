#include "train/data/whole_pictures.hpp"

#include <atomic>
#include <map>

#include "train/base/console.hpp"
#include "train/data/workers.hpp"

namespace train {
namespace {

// Returns what is wrong with each, if anything.
std::vector<std::string> check_each(std::vector<Sample>& samples) {
  std::vector<std::string> all(samples.size());
  std::atomic<size_t> next = 0;
  const auto check_some = [&] {
    for (size_t index = next++; index < samples.size(); index = next++) {
      try {
        const std::string bytes = samples[index].place.read(kMostPictureMib);
        samples[index].size = check_picture(bytes);
        samples[index].crc32 = crc32_of(bytes);
      } catch (const Error& error) {
        all[index] = concat(samples[index].name(), " ", error.what());
      }
    }
  };
  std::vector<std::future<void>> threads(workers_for(1));
  for (auto& thread : threads) thread = std::async(std::launch::async, check_some);
  std::optional<ProgressBar> bar;
  for (auto& thread : threads) {
    while (thread.wait_for(std::chrono::seconds(1)) != std::future_status::ready) {
      if (!bar) bar.emplace("checking pictures", 0, std::ssize(samples), true);
      if (const size_t begun = next; begun < samples.size())
        bar->update(static_cast<int64_t>(begun));
    }
    thread.get();
  }
  if (bar) bar->update(std::ssize(samples));
  return all;
}

// Such as a backup that lies beside what was unpacked from it. A few may be meant.
void warn_of_copies(const std::vector<Sample>& samples) {
  std::map<std::pair<uint32_t, Size>, const Sample*> firsts;
  std::string example;
  for (const Sample& sample : samples)
    if (const auto [first, is_new] = firsts.try_emplace({sample.crc32, sample.size}, &sample);
        !is_new && example.empty())
      example = concat(sample.name(), " of ", first->second->name());
  if (const size_t copies = samples.size() - firsts.size();
      copies > 3 && 10 * copies > samples.size())
    say("warning: ", copies, " of the ", samples.size(), " pictures are copies, such as ", example);
}

}  // namespace

std::vector<Sample> whole_pictures(Listing listing, bool skips_bad_files) {
  const std::vector<std::string> problems = check_each(listing.samples);
  std::vector<Sample> whole;
  for (size_t index = 0; index < problems.size(); ++index) {
    if (problems[index].empty())
      whole.push_back(std::move(listing.samples[index]));
    else
      listing.problems.push_back(problems[index]);
  }
  for (const std::string& problem : listing.problems)
    say(skips_bad_files ? "skipped: " : "bad: ", problem);
  if (!listing.strangers.empty())
    say("passed over ", listing.strangers.size(),
        " files that are not named like pictures, such as ", listing.strangers.front());
  warn_of_copies(whole);
  if (!skips_bad_files && !listing.problems.empty())
    fail("the ", listing.problems.size(),
         " above must be mended or removed; or set bad_files or --bad-files to skip");
  return whole;
}

}  // namespace train
