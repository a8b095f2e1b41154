#include "train/files/loss_curve.hpp"

#include <algorithm>
#include <cmath>

#include "train/base/console.hpp"

namespace train {
namespace {

constexpr double kLeft = 64, kRight = 696, kTop = 44, kBottom = 352;
constexpr double kSmallestLoss = 1e-12;

struct Axes {
  double last_step, low, high;

  double x(double step) const { return kLeft + (kRight - kLeft) * step / last_step; }
  double y(double loss) const {
    return kBottom -
           (kBottom - kTop) * std::log(std::max(loss, kSmallestLoss) / low) / std::log(high / low);
  }
};

// The 1, 2 and 5 of each decade from low to high.
std::vector<double> round_values(double low, double high) {
  std::vector<double> values;
  for (int power = static_cast<int>(std::floor(std::log10(low))); std::pow(10, power) <= high;
       ++power)
    for (const int digit : {1, 2, 5})
      if (const double value = digit * std::pow(10, power); value >= low && value <= high)
        values.push_back(value);
  return values;
}

std::string label(double x, double y, const char* anchor, const std::string& text) {
  return concat("<text x='", x, "' y='", y, "' text-anchor='", anchor, "'>", text, "</text>\n");
}

std::string rule(double x1, double y1, double x2, double y2) {
  return concat("<path d='M", x1, " ", y1, "L", x2, " ", y2, "' stroke='#e2e2e2'/>\n");
}

// The mean of each point's neighbours within `reach`, at no more than 2,000 points.
std::string curve(const std::vector<LossPoint>& points, int64_t reach, const Axes& axes,
                  const char* style) {
  const int64_t count = std::ssize(points);
  std::string text = concat("<polyline fill='none' ", style, " points='");
  for (int64_t i = 0; i < count; i += count / 2000 + 1) {
    const int64_t near = std::min({reach, i, count - 1 - i});
    double sum = 0;
    for (int64_t j = i - near; j <= i + near; ++j) sum += points[j].loss;
    text += concat(fixed(axes.x(static_cast<double>(points[i].step)), 1), ",",
                   fixed(axes.y(sum / static_cast<double>(2 * near + 1)), 1), " ");
  }
  return text + "'/>\n";
}

}  // namespace

void write_loss_curve(const fs::path& path, const std::vector<LossPoint>& points) {
  if (points.empty()) return;
  const auto [least, most] = std::ranges::minmax(points, {}, &LossPoint::loss);
  const double low = std::max(least.loss, kSmallestLoss) / 1.6;
  const Axes axes{static_cast<double>(points.back().step), low,
                  std::max(most.loss * 1.2, low * 2.6)};
  const int64_t reach = std::ssize(points) / 50;

  std::string svg =
      "<svg xmlns='http://www.w3.org/2000/svg' width='720' height='400' viewBox='0 0 720 400' "
      "font-family='sans-serif' font-size='13' fill='#333'>\n"
      "<rect width='720' height='400' fill='white'/>\n";
  svg += label(kLeft, 26, "start",
               concat("Training loss: each step, and the mean of ", 2 * reach + 1));
  svg += label((kLeft + kRight) / 2, 390, "middle", "step");
  for (const double loss : round_values(axes.low, axes.high))
    svg += rule(kLeft, axes.y(loss), kRight, axes.y(loss)) +
           label(kLeft - 8, axes.y(loss) + 4, "end", concat(loss));
  const auto spacing = static_cast<int64_t>(
      round_values(std::max(1.0, axes.last_step / 8), std::max(1.0, axes.last_step)).front());
  for (int64_t step = 0; step <= points.back().step; step += spacing) {
    const double x = axes.x(static_cast<double>(step));
    svg += rule(x, kTop, x, kBottom) + label(x, kBottom + 18, "middle", concat(step));
  }
  svg += curve(points, 0, axes, "stroke='#a9c6e8'");
  svg += curve(points, reach, axes, "stroke='#1455a3' stroke-width='2'");
  write_file(path, svg + "</svg>\n");
}

}  // namespace train
