#include "runtime/tuning_text.hpp"

#include <algorithm>
#include <vector>

#include "runtime/error.hpp"

namespace ht {
namespace {

constexpr std::string_view kTitle = "halotile tuning ", kFormat = "1", kArrow = " -> ";
// Raised only if a kernel's name or a problem's text comes to mean something else.
constexpr int kKernelSet = 1;
constexpr const char* kWayOut = "; run halotile tune again";
constexpr size_t kLongestLine = 300;

using Lines = std::vector<std::string_view>;

std::string device_line(const ht_gpu_info& gpu) {
  return concat("device: ", gpu.name, ", ", gpu.multiprocessors, " multiprocessors");
}

std::string build_line(const ht_gpu_info& gpu) {
  return concat("build: kernel set ", kKernelSet, ", CUDA ", gpu.compiler_version / 1000, ".",
                gpu.compiler_version % 1000 / 10);
}

std::string cudnn_line(const ht_gpu_info& gpu) {
  const int version = gpu.cudnn_version;
  return version == 0
             ? "cudnn: none"
             : concat("cudnn: ", version / 10000, ".", version / 100 % 100, ".", version % 100);
}

bool uses_cudnn(const Preferences& preferences) {
  return std::ranges::any_of(
      preferences, [](const auto& each) { return !each.first.empty() && is_cudnn(each.second); });
}

// FNV-1a.
std::string checksum_line(const Lines& lines) {
  uint32_t hash = 2166136261U;
  for (const std::string_view line : lines)
    for (const char byte : concat(line, "\n"))
      hash = (hash ^ static_cast<uint8_t>(byte)) * 16777619U;
  return concat("checksum: ", hash);
}

// Without what an editor or a checkout may add: a byte order mark, other line ends, space around a
// line, empty lines and comments.
Lines lines_of(std::string_view text) {
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  Lines lines;
  while (!text.empty()) {
    std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size()));
    if (!line.empty() && line[0] != '#')
      lines.push_back(line.substr(0, line.find_last_not_of(" \t") + 1));
  }
  return lines;
}

void require_line(std::string_view found, const std::string& needed, const char* what) {
  if (found != needed)
    refuse("the tuning is for another ", what, ": it says '", found.substr(0, kLongestLine),
           "', but this machine has '", needed, "'", kWayOut);
}

}  // namespace

void check_problem(std::string_view problem) {
  const auto is_plain = [](char c) {
    return std::isalnum(static_cast<uint8_t>(c)) != 0 || c == '_';
  };
  const auto may_stand = [&](char c) { return is_plain(c) || c == ' ' || c == '='; };
  if (problem.empty() || problem.size() > kLongestLine || !is_plain(problem[0]) ||
      !std::ranges::all_of(problem, may_stand))
    refuse("the problem is '", problem.substr(0, kLongestLine),
           "', but must be one that ht_stream_watch has reported");
}

std::string write_tuning(const Preferences& preferences, const ht_gpu_info& gpu) {
  std::string text = concat(kTitle, kFormat, "\n", device_line(gpu), "\n", build_line(gpu), "\n",
                            uses_cudnn(preferences) ? cudnn_line(gpu) : cudnn_line({}), "\n");
  for (const auto& [problem, kernel] : preferences)
    if (!problem.empty()) text += concat(problem, kArrow, name_of(kernel), "\n");
  return concat(text, checksum_line(lines_of(text)), "\n");
}

Preferences read_tuning(std::string_view text, const ht_gpu_info& gpu) {
  enum { kTitleLine, kDeviceLine, kBuildLine, kCudnnLine, kFirstChoice };
  if (text.size() > HT_MAX_TUNING_BYTES)
    refuse("the tuning has more than ", int{HT_MAX_TUNING_BYTES},
           " bytes, which is the limit; name a file that halotile tune wrote");
  Lines lines = lines_of(text);
  if (lines.empty() || !lines[kTitleLine].starts_with(kTitle))
    refuse("the tuning does not start with '", kTitle, kFormat,
           "' in UTF-8; name a file that halotile tune wrote");
  if (const std::string_view format = lines[kTitleLine].substr(kTitle.size()); format != kFormat)
    refuse("the tuning has format ", format.substr(0, 20), ", but this halotile reads format ",
           kFormat, "; upgrade halotile, or run halotile tune again");
  const std::string_view last = lines.back();
  lines.pop_back();
  if (lines.size() < kFirstChoice || last != checksum_line(lines))
    refuse("the tuning is damaged, cut short or edited: its last line is not its checksum",
           kWayOut);
  require_line(lines[kDeviceLine], device_line(gpu), "device");
  require_line(lines[kBuildLine], build_line(gpu), "build");

  Preferences preferences;
  for (const std::string_view line : std::span(lines).subspan(kFirstChoice)) {
    const size_t arrow = line.find(kArrow);
    if (arrow == std::string_view::npos)
      refuse("the tuning's line '", line.substr(0, kLongestLine), "' names no kernel", kWayOut);
    check_problem(line.substr(0, arrow));
    preferences.emplace(line.substr(0, arrow), kernel_named(line.substr(arrow + kArrow.size())));
  }
  if (uses_cudnn(preferences)) require_line(lines[kCudnnLine], cudnn_line(gpu), "cuDNN");
  return preferences;
}

}  // namespace ht
