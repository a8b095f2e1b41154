#include "train/base/console.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

namespace train {
namespace {

constexpr const char* kClearLine = "\r\x1b[J";  // and what is below it

bool on_terminal() { return isatty(STDERR_FILENO) != 0; }

int64_t terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

void print_line(const std::string& line) {
  std::fputs(((on_terminal() ? kClearLine : "") + line + "\n").c_str(), stderr);
}

bool logs_kernels() {
  const char* setting = std::getenv("HALOTILE_LOG");
  if (setting == nullptr || *setting == '\0') return false;
  if (std::string_view(setting) != "kernels")
    fail("HALOTILE_LOG is '", setting, "', but must be kernels, or unset");
  return true;
}

std::string fixed(double value, int decimals) {
  char text[64];
  std::snprintf(text, sizeof text, "%.*f", decimals, value);
  return text;
}

std::string duration_text(double seconds) {
  const auto whole = std::llround(seconds);
  char text[64];
  if (whole >= 3600)
    std::snprintf(text, sizeof text, "%lld:%02lld:%02lld", whole / 3600, whole / 60 % 60,
                  whole % 60);
  else
    std::snprintf(text, sizeof text, "%lld:%02lld", whole / 60, whole % 60);
  return text;
}

ProgressBar::ProgressBar(std::string title, int64_t done, int64_t total, bool visible)
    : title_(std::move(title)), first_(done), total_(total), visible_(visible) {}

void ProgressBar::update(int64_t done, const std::string& details, const std::string& more) {
  const double now = running_.seconds();
  const bool is_last = done == total_;
  const bool is_due = last_drawn_ < 0 || now - last_drawn_ >= (on_terminal() ? 0.1 : 10);
  if (!visible_ || !(is_last || is_due)) return;
  last_drawn_ = now;

  const double left = now * static_cast<double>(total_ - done) / static_cast<double>(done - first_);
  const std::string figures =
      concat(done, "/", total_, details.empty() ? "" : "  ", details, "  ",
             is_last ? "took " + duration_text(now) : duration_text(left) + " left");
  const int64_t room = terminal_width() - std::ssize(title_) - std::ssize(figures) - 5;
  const int64_t width = std::clamp<int64_t>(room, 0, 24);
  const int64_t filled = width * done / total_;
  const std::string line = concat(title_, " [", std::string(filled, '#'),
                                  std::string(width - filled, '.'), "] ", figures);
  if (is_last || !on_terminal())
    return print_line(line + (more.empty() ? "" : on_terminal() ? "\n" : "  ") + more);
  const auto fitted = [](const std::string& text) { return text.substr(0, terminal_width() - 1); };
  constexpr const char* kUp = "\x1b[A";
  std::fputs((kClearLine + fitted(line) + (more.empty() ? "" : "\n" + fitted(more) + kUp)).c_str(),
             stderr);
}

}  // namespace train
