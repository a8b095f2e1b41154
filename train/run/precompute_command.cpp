// Encodes a data set's pictures into a cache, on all ranks. An entry is named after its picture's
// content and framing, so whatever is already there under that name is right.
#include <nlohmann/json.hpp>

#include "train/base/console.hpp"
#include "train/data/buckets.hpp"
#include "train/files/png.hpp"
#include "train/run/commands.hpp"
#include "train/run/launcher.hpp"
#include "train/run/shard_encoder.hpp"

namespace train {
namespace {

using Entry = ShardEncoder::Entry;
using Entries = ShardEncoder::Entries;

void check_cache_folder(const fs::path& cache, const fs::path& data) {
  if (LatentCache::lies_in(cache)) return refuse_newer_index(cache / LatentCache::kFolder);
  std::error_code absent;
  if (fs::equivalent(cache, data, absent))
    fail("CACHE is ", cache, ", which is DATA itself; choose another folder");
  for (const char* part : {"vae", "model_index.json", LatentCache::kFolder})
    if (fs::exists(cache / part))
      fail("CACHE is ", cache, ", which has ", part, " but is not a cache; choose another folder");
}

void check_sizes(const PrecomputeOptions& options, const ht_vae_info& vae) {
  if (vae.is_video != 0 || !fits_png(vae.input_channels))
    fail("VAE is ", options.vae, ", which is not for still pictures of 1 or 3 channels");
  for (const auto& [name, value] : {std::pair{"--size", options.size}, {"--step", options.step}})
    if (value % vae.scale != 0)
      fail(name, " is ", value, ", but this VAE needs a multiple of ", vae.scale);
}

// What there is to encode, and what is missing of it.
class Work {
 public:
  Work(const PrecomputeOptions& options, bool writes)
      : options_(options),
        folder_(fs::path(options.cache) / LatentCache::kFolder),
        vae_(options.vae, "VAE") {
    check_sizes(options, vae_.info());
    check_cache_folder(options.cache, options.data);
    vae_.read_weights(true);
    maker_ = concat(vae_.fingerprint(), " in ", options.dtype);
    list_entries();
    refuse_to_replace_other_pictures();
    if (writes) {
      make_folders(folder_);
      lock_.emplace(folder_);
      write_file(folder_ / kOwnFolderMark, "");
    }
    const StoredShards shards(folder_, maker_);
    std::erase_if(missing_, [&](const Entry& entry) {
      return static_cast<bool>(shards.find(entry.name, LatentCache::kMean));
    });
    if (writes && shards.has_other_makers())
      say("the VAE or --dtype has changed; the old latents go once the new ones are whole");
  }

  std::string summary() const { return concat(missing_.size(), " of ", names_.size(), " latents"); }
  std::string settings() const {
    std::string names;
    for (const Entry& entry : missing_) names += entry.name;
    return concat("VAE=", maker_, "\nwhat is missing (CACHE must be a shared folder)=", summary(),
                  ", ", stamp_of(names), "\n");
  }

  int run(Device& device) {
    check(ht_group_busy(device.group(), "encoding latents"));
    const bool is_whole = write_own_shards(device);
    check(ht_group_busy(device.group(), nullptr));
    if (device.on_any_rank(!is_whole)) {
      if (device.leads()) say("stopped; run the same command to go on");
      return kExitInterrupted;
    }
    if (device.leads()) finish();
    return 0;
  }

 private:
  void list_entries() {
    const Dataset::Options reading{Dataset::Labels::as_written, options_.bad_files == "skip",
                                   options_.cache};
    training_ = Dataset::open(options_.data, reading);
    training_.require_pictures("halotile precompute");
    held_out_ = training_.held_out(reading);
    if (const auto fixed = training_.fixed_shape();
        fixed && fixed->back() != vae_.info().input_channels)
      fail(training_.source(), " has pictures of ", fixed->back(), " channels, but the VAE takes ",
           vae_.info().input_channels);
    add_rows(training_, false);
    if (held_out_) add_rows(*held_out_, true);
    std::ranges::stable_sort(missing_, {}, &Entry::size);
  }

  // A slip in DATA must not cost hours of work.
  void refuse_to_replace_other_pictures() const {
    std::set<std::string> keys;
    for (const LatentCache::Row& row : rows_) keys.insert(row.sample.key);
    int64_t earlier = 0, kept = 0;
    try {
      read_index(
          folder_, [](const Json&) {},
          [&](const Json& line) { ++earlier, kept += keys.contains(line.at("key")) ? 1 : 0; });
    } catch (const Error&) {  // there is none, or it is damaged
      return;
    }
    if (earlier > 0 && kept == 0)
      fail("CACHE has the latents of ", earlier,
           " pictures, and DATA has none of them; choose another CACHE, or remove ", folder_);
  }

  void add_rows(const Dataset& dataset, bool is_held_out) {
    const Size square{options_.size, options_.size};
    // Stable Diffusion's UNet halves its latents three times.
    const int64_t step = options_.step > 0 ? options_.step : 8 * vae_.info().scale;
    const Buckets buckets = options_.buckets ? Buckets::around(square, step) : Buckets(square);
    for (int64_t picture = 0; picture < dataset.size(); ++picture) {
      const Sample sample = dataset.sample(picture);
      const Size size = buckets.nearest(sample.size);
      const auto add = [&](bool is_flipped) {
        std::string name = stamp_of(concat(sample.key, '\0', sample.crc32, ' ', size.width, ' ',
                                           size.height, ' ', is_flipped));
        if (names_.insert(name).second)
          missing_.push_back({&dataset, picture, size, is_flipped, name});
        return name;
      };
      rows_.push_back({sample, is_held_out, add(false)});
      flipped_.push_back(options_.flips ? add(!is_held_out) : "");
    }
  }

  // The shards do not depend on the ranks, or on where an earlier run stopped. False if it is asked
  // to stop.
  bool write_own_shards(Device& device) {
    const size_t each = std::clamp<size_t>(names_.size() / 64, 1, 256);
    std::vector<Entries> shards;
    int64_t total = 0;
    for (size_t first = each * device.rank(); first < missing_.size();
         first += each * device.ranks())
      total += std::ssize(shards.emplace_back(
          Entries(missing_).subspan(first, std::min(each, missing_.size() - first))));
    if (shards.empty()) return true;
    ShardEncoder encoder(vae_, device, {true, dtype_named(options_.dtype), options_.memory});
    ProgressBar bar(device.ranks() > 1 ? "encoding rank 0's share" : "encoding", 0, total,
                    device.leads());
    int64_t done = 0;
    const auto goes_on = [&](int64_t more) {
      bar.update(done += more);
      check(ht_group_check(device.group()));
      return done == total || !stop_requested();
    };
    return std::ranges::all_of(
        shards, [&](Entries shard) { return encoder.write(folder_, maker_, shard, goes_on); });
  }

  void finish() const {
    const StoredShards shards(folder_, maker_);
    for (const std::string& name : names_)
      if (!shards.find(name, LatentCache::kMean))
        fail("rank 0 does not see all the shards in ", folder_, "; CACHE must be a shared folder");
    vae_.copy_to(fs::path(options_.cache) / "vae");
    const int64_t side = options_.size / vae_.info().scale;
    const LatentCache::Notes notes{vae_.fingerprint(),    vae_.info().latent_channels,
                                   vae_.info().scale,     {side, side},
                                   vae_.scaling_factor(), options_.flips};
    write_index(folder_, maker_, notes.to_json(), std::ssize(rows_),
                [&](int64_t row) { return LatentCache::index_line(rows_[row], flipped_[row]); });
    shards.keep_only(names_);
    say("cache: ", options_.cache, ", with ", training_.size(), " pictures for training and ",
        held_out_ ? held_out_->size() : 0, " held out; ",
        std::ranges::count_if(
            rows_, [](const auto& row) { return row.sample.description.caption.has_value(); }),
        " have a caption");
  }

  const PrecomputeOptions& options_;
  fs::path folder_;
  VaeFolder vae_;
  std::string maker_;
  Dataset training_;
  std::optional<Dataset> held_out_;
  std::vector<LatentCache::Row> rows_;
  std::vector<std::string> flipped_;  // by row
  std::set<std::string> names_;
  std::vector<Entry> missing_;
  std::optional<FolderLock> lock_;
};

}  // namespace

int precompute_command(const PrecomputeOptions& options) {
  const auto [hardware, description] =
      choose_hardware(options.device, options.ranks, options.threads);
  Work work(options, hardware.launcher.rank == 0);
  if (hardware.launcher.rank == 0)
    say("encoding ", work.summary(), " in ", options.dtype, " with ", description);
  return run_on_ranks(
      hardware, [&](Device& device) { return work.run(device); }, work.settings());
}

}  // namespace train
