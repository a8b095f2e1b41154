#include "train/data/resize.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace train {
namespace {

constexpr double kLobes = 3;

double lanczos(double x) {
  const auto sinc = [](double t) {
    return t == 0 ? 1 : std::sin(std::numbers::pi * t) / (std::numbers::pi * t);
  };
  return std::abs(x) < kLobes ? sinc(x) * sinc(x / kLobes) : 0;
}

struct Taps {
  int64_t first;
  std::vector<float> weights;
};

// Of `count` outputs that start at input position `start` and are `step` inputs wide.
std::vector<Taps> taps_along(int64_t length, double start, double step, int64_t count) {
  const double width = std::max(step, 1.0);
  std::vector<Taps> all;
  all.reserve(count);
  for (int64_t index = 0; index < count; ++index) {
    if (step == 1) {  // a plain crop stays sharp
      all.push_back({std::llround(start) + index, {1}});
      continue;
    }
    const double centre = start + (static_cast<double>(index) + 0.5) * step;
    Taps& taps =
        all.emplace_back(Taps{std::max<int64_t>(std::llround(centre - kLobes * width), 0)});
    float total = 0;
    for (int64_t at = taps.first;
         at < std::min<int64_t>(std::llround(centre + kLobes * width), length); ++at)
      total += taps.weights.emplace_back(lanczos((static_cast<double>(at) + 0.5 - centre) / width));
    for (float& weight : taps.weights) weight /= total;
  }
  return all;
}

}  // namespace

std::vector<float> fit_picture(const Picture& picture, Size size, int64_t channels, Crop crop) {
  const auto ratio = [](int64_t from, int64_t to) {
    return static_cast<double>(from) / static_cast<double>(to);
  };
  const double step =
      std::min(ratio(picture.size.width, size.width), ratio(picture.size.height, size.height));
  const auto along = [&](int64_t from, int64_t to) {
    const double spare = std::max(static_cast<double>(from) - step * static_cast<double>(to), 0.0);
    return taps_along(from, spare * crop.position, step, to);
  };
  std::vector<Taps> columns = along(picture.size.width, size.width);
  const int64_t stored = picture.channels, left = columns.front().first;
  std::vector<float> row((columns.back().first + std::ssize(columns.back().weights) - left) *
                         stored);
  if (crop.is_flipped) std::ranges::reverse(columns);

  std::vector<float> result;
  result.reserve(size.height * size.width * channels);
  for (const Taps& rows : along(picture.size.height, size.height)) {
    // Down first, since that runs along memory.
    std::ranges::fill(row, 0);
    for (int64_t y = rows.first; const float weight : rows.weights) {
      const uint8_t* levels = &picture.levels[(y++ * picture.size.width + left) * stored];
      for (size_t at = 0; at < row.size(); ++at) row[at] += weight * static_cast<float>(levels[at]);
    }
    for (const Taps& taps : columns) {
      const auto level = [&](int64_t channel) {
        float sum = 0;
        for (int64_t x = taps.first - left; const float weight : taps.weights)
          sum += weight * row[x++ * stored + channel];
        return sum;
      };
      for (int64_t channel = 0; channel < channels; ++channel) {
        const float value = channels == stored
                                ? level(channel)
                                : 0.299F * level(0) + 0.587F * level(1) + 0.114F * level(2);
        result.push_back(std::clamp(value, 0.F, 255.F) / 127.5F - 1);
      }
    }
  }
  return result;
}

std::vector<float> as_planes(const std::vector<float>& pixels, int64_t channels) {
  const int64_t plane = std::ssize(pixels) / channels;
  std::vector<float> planes(pixels.size());
  for (int64_t at = 0; at < std::ssize(pixels); ++at)
    planes[at % channels * plane + at / channels] = pixels[at];
  return planes;
}

}  // namespace train
