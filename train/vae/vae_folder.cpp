#include "train/vae/vae_folder.hpp"

#include <deque>
#include <nlohmann/json.hpp>

#include "train/files/settings.hpp"

namespace train {
namespace {

constexpr const char* kConfig = "config.json";

// Owns what an ht_vae_config points to, besides the keys.
class ConfigTree {
 public:
  ht_vae_config of(const Json& value, const char* key = nullptr) {
    if (value.is_null()) return {key};
    if (!value.is_structured())
      return {
          key,
          texts_.emplace_back(value.is_string() ? value.get<std::string>() : value.dump()).c_str()};
    std::vector<ht_vae_config>& items = lists_.emplace_back();
    items.reserve(value.size() + 1);  // so that even none have an address
    for (auto item = value.begin(); item != value.end(); ++item)
      items.push_back(of(*item, value.is_object() ? item.key().c_str() : nullptr));
    return {key, nullptr, items.data(), std::ssize(items)};
  }

 private:
  std::deque<std::string> texts_;
  std::deque<std::vector<ht_vae_config>> lists_;
};

}  // namespace

VaeFolder::VaeFolder(const fs::path& path, const char* role)
    : folder_(fs::is_directory(path / "vae") ? path / "vae" : path) {
  if (!fs::exists(folder_ / kConfig))
    fail(role, " is ", path, ", but must be a folder with ", kConfig, " or vae/", kConfig,
         ", as diffusers saves it");
  const Json json = read_json(folder_ / kConfig);
  ConfigTree tree;
  const ht_vae_config config = tree.of(json);
  ht_vae* vae = nullptr;
  if (ht_vae_create(&config, &vae) != HT_OK) fail(folder_ / kConfig, ": ", last_reason());
  vae_.reset(vae);
  check(ht_vae_describe(vae, &info_));

  Settings settings(json, (folder_ / kConfig).string());
  const bool is_kl = settings.text("_class_name", "") == "AutoencoderKL";
  scaling_factor_ = settings.number("scaling_factor", is_kl ? 0.18215 : 1, 1e-9, 1e9);
  nlohmann::json sorted;
  for (const auto& [key, value] : json.items())
    if (!key.starts_with('_') && key != "scaling_factor" && key != "sample_size")
      sorted[key] = value;
  const std::string text = sorted.dump();
  config_checksum_.add(std::as_bytes(std::span(text)));
}

void VaeFolder::copy_to(const fs::path& folder) const {
  copy_if_changed(weights_file(), folder / kWeightsFile);
  copy_if_changed(folder_ / kConfig, folder / kConfig);
}

std::string VaeFolder::fingerprint() const {
  return concat("VAE ", config_checksum_.crc32, "-", weights_checksum_.crc32);
}

fs::path VaeFolder::weights_file() const {
  fs::path file = find_weights(folder_);
  if (file.empty())
    fail(folder_, " lacks ", kWeightsFile, "; save the weights as one safetensors file");
  return file;
}

void VaeFolder::read_weights(bool encodes) {
  const SafetensorsReader file(weights_file());
  const auto describe = [&](int32_t index) {
    auto weight = sized(ht_vae_weight_info{});
    check(ht_vae_weight_describe(get(), index, &weight));
    return weight;
  };
  weights_.resize(info_.weight_count);
  for (const auto& [name, entry] : file.entries()) {
    int32_t index = 0;
    if (ht_vae_weight_find(get(), name.c_str(), &index) != HT_OK)
      fail(file.path(), ": ", last_reason());
    if ((describe(index).encodes != 0) != encodes) continue;
    if (weights_[index])
      fail(file.path(), " has ", describe(index).name, " under two names; remove one");
    if (!file.is_finite(entry))
      fail(file.path(), ": ", name,
           " holds NaN or infinity; the file is damaged, or overflowed when it was saved");
    weights_[index] = {entry, file.read(entry)};
  }
  for (const std::optional<Weight>& weight : weights_)
    if (weight) weights_checksum_.add(weight->bytes);
  for (int32_t index = 0; index < info_.weight_count; ++index)
    if (const auto weight = describe(index); (weight.encodes != 0) == encodes && !weights_[index])
      fail(file.path(), " lacks the tensor ", weight.name,
           "; do the weights belong to this config?");
}

std::vector<ht_tensor> VaeFolder::weights_on(Device& device, std::vector<Tensor>& uploaded) {
  std::vector<ht_tensor> tensors;
  uploaded.reserve(weights_.size());  // the results point into them
  for (std::optional<Weight>& weight : weights_) {
    ht_tensor& tensor = tensors.emplace_back();
    if (!weight) continue;
    auto& [entry, bytes] = *weight;
    tensor = {bytes.data(), device.id(), static_cast<int32_t>(entry.shape.size()), entry.dtype,
              entry.shape.data()};
    if (!device.is_gpu()) continue;
    Tensor copy = device.upload(bytes, entry.dtype, entry.shape);
    // Channels-last, so that no band has to lay them out.
    if (entry.shape.size() == 4)
      copy = device.dense_copy(copy.permute({0, 2, 3, 1}), entry.dtype).channels_first();
    tensor = *uploaded.emplace_back(copy).get();
    device.sync();  // so that only one tensor is staged at a time
    bytes = std::vector<std::byte>();
  }
  return tensors;
}

}  // namespace train
