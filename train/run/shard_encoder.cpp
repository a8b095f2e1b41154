#include "train/run/shard_encoder.hpp"

#include <utility>

#include "train/data/resize.hpp"

namespace train {
namespace {

// Enough pictures of one size to fill a GPU. A picture's bits do not depend on its batch.
ShardEncoder::Entries first_batch(ShardEncoder::Entries entries) {
  constexpr int64_t kEnoughPixels = 1 << 19;
  size_t count = 0;
  for (int64_t pixels = 0;
       count < entries.size() && pixels < kEnoughPixels && entries[count].size == entries[0].size;
       ++count)
    pixels += entries[0].size.width * entries[0].size.height;
  return entries.first(count);
}

}  // namespace

bool ShardEncoder::write(const fs::path& folder, const std::string& maker, Entries shard,
                         const std::function<bool(int64_t)>& goes_on) {
  SafetensorsWriter file = begin_shard(folder, maker, contents_of(shard));
  Loading ahead = start_loading(first_batch(shard));
  for (Entries rest = shard; !rest.empty();) {
    const Entries batch = first_batch(rest);
    rest = rest.subspan(batch.size());
    Loading loading = std::exchange(ahead, start_loading(first_batch(rest)));
    file.write_next(encode(batch, loading).values);
    if (!goes_on(std::ssize(batch))) return false;
  }
  file.commit();
  return true;
}

SafetensorsWriter::Contents ShardEncoder::contents_of(Entries shard) {
  const bool has_posterior =
      encoder_.output_shape(shape_of(first_batch(shard)))[1] > vae_.latent_channels;
  SafetensorsWriter::Contents contents;
  for (const Entry& entry : shard) {
    const Shape shape{vae_.latent_channels, entry.size.height / vae_.scale,
                      entry.size.width / vae_.scale};
    contents.emplace_back(StoredShards::name_of(entry.name, LatentCache::kMean), shape);
    if (has_posterior)
      contents.emplace_back(StoredShards::name_of(entry.name, LatentCache::kLogVariance), shape);
  }
  return contents;
}

Shape ShardEncoder::shape_of(Entries batch) const {
  return {std::ssize(batch), vae_.input_channels, batch[0].size.height, batch[0].size.width};
}

ShardEncoder::Loading ShardEncoder::start_loading(Entries batch) {
  Loading loading;
  for (const Entry& entry : batch)
    loading.push_back(workers_.submit([&entry, channels = vae_.input_channels] {
      return as_planes(fit_picture(entry.dataset->picture(entry.picture), entry.size, channels,
                                   {.is_flipped = entry.is_flipped}),
                       channels);
    }));
  return loading;
}

Batch ShardEncoder::encode(Entries batch, Loading& loading) {
  Batch pixels{shape_of(batch)};
  for (auto& picture : loading) std::ranges::copy(picture.get(), std::back_inserter(pixels.values));
  try {
    return encoder_.run(pixels);
  } catch (const Error& error) {
    fail("could not encode ", batch[0].dataset->sample(batch[0].picture).name(),
         batch.size() > 1 ? concat(" and ", batch.size() - 1, " more") : "", ": ", error.what());
  }
}

}  // namespace train
