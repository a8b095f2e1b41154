#include "train/vae/ends.hpp"

#include <algorithm>
#include <optional>

#include "train/base/console.hpp"
#include "train/files/png.hpp"
#include "train/files/safetensors.hpp"

namespace train {
namespace {

int64_t frames_in(const Shape& shape) { return shape.size() == 5 ? shape[2] : 1; }
int64_t height_of(const Shape& shape) { return shape[shape.size() - 2]; }

std::string frame_name(int64_t index) {
  char name[32];
  std::snprintf(name, sizeof name, "%05lld.png", static_cast<long long>(index));
  return name;
}

MappedArray read_picture(const fs::path& path, const ht_vae_info& vae, const fs::path& scratch) {
  if (!fits_png(vae.input_channels))
    fail("the model takes ", vae.input_channels,
         " channels, but a PNG gives 1 or 3; pass a .safetensors file");
  constexpr int64_t kMostPixels = int64_t{1} << 30;
  std::optional<MappedArray> pixels;
  std::jthread sweeper;
  const auto make_room = [&](PictureSize size) {
    if (size.channels > vae.input_channels)
      fail("is in colour, but the model takes 1 channel; make it grey");
    Shape shape{1, vae.input_channels, size.height, size.width};
    if (vae.is_video != 0) shape.insert(shape.begin() + 2, 1);
    sweeper = pixels.emplace(scratch, shape).keep_out_of_memory();
  };
  const auto keep_row = [&](int64_t y, std::span<const float> rgb) {
    const int64_t height = height_of(pixels->shape()), width = pixels->shape().back();
    for (int64_t channel = 0; channel < vae.input_channels; ++channel)
      for (int64_t x = 0; x < width; ++x)
        pixels->floats()[(channel * height + y) * width + x] = 2 * rgb[3 * x + channel] - 1;
  };
  const File file = open_file(path, "rb");
  try {
    PngReader{kMostPixels, make_room, keep_row}.read(file.get());
  } catch (const Error& error) {
    fail(path, " ", error.what());
  }
  return *pixels;
}

}  // namespace

MappedArray read_vae_input(const fs::path& path, const ht_vae_info& vae, bool encodes,
                           const fs::path& scratch) {
  if (fs::is_directory(path)) fail("IN is ", path, ", which is a folder; name a file");
  if (encodes && extension_of(path) == ".png") return read_picture(path, vae, scratch);
  if (extension_of(path) != ".safetensors")
    fail("IN is ", path, ", but must end in ", encodes ? ".png or " : "", ".safetensors");
  const SafetensorsReader file(path);
  const char* name = encodes ? "pixels" : "latents";
  const auto found = file.entries().find(name);
  if (found == file.entries().end())
    fail(path, " has no tensor named ", name,
         file.entries().empty()
             ? ""
             : "; it has " + file.entries().begin()->first + ", so rename that if it is the one");
  Shape shape = found->second.shape;
  if (std::ssize(shape) == (vae.is_video != 0 ? 4 : 3)) shape.insert(shape.begin(), 1);
  MappedArray array(scratch, shape, found->second.dtype);
  const std::jthread sweeper = array.keep_out_of_memory();
  file.read_into(found->second, array.data());
  return array;
}

MappedArray padded(MappedArray pixels, const ht_vae_info& vae, const fs::path& scratch) {
  const Shape& from = pixels.shape();
  if (std::ssize(from) != (vae.is_video != 0 ? 5 : 4) || element_count(from) == 0) return pixels;
  Shape to = from;
  for (const size_t dim : {to.size() - 2, to.size() - 1}) to[dim] = round_up(to[dim], vae.scale);
  if (vae.is_video != 0) to[2] = 1 + round_up(to[2] - 1, vae.time_scale);
  if (to == from) return pixels;
  say("padding ", shape_text(from), " to ", shape_text(to), " by repeating its last values");

  MappedArray result(scratch, to, pixels.tensor().dtype);
  const std::jthread sweepers[] = {pixels.keep_out_of_memory(), result.keep_out_of_memory()};
  const int64_t size = pixels.element_bytes(), row_bytes = from.back() * size;
  std::byte* out = result.data();
  for (int64_t plane = 0; plane < to[0] * to[1] * frames_in(to); ++plane) {
    const int64_t frame = plane / frames_in(to) * frames_in(from) +
                          std::min(plane % frames_in(to), frames_in(from) - 1);
    for (int64_t y = 0; y < height_of(to); ++y) {
      const std::byte* row =
          pixels.data() + (frame * height_of(from) + std::min(y, height_of(from) - 1)) * row_bytes;
      out = std::copy_n(row, row_bytes, out);
      for (int64_t x = from.back(); x < to.back(); ++x)
        out = std::copy_n(row + row_bytes - size, size, out);
    }
  }
  return result;
}

VaeOutput::VaeOutput(const std::string& path, const ht_vae_info& vae, bool encodes)
    : path_(path),
      kind_(path.ends_with('/') || fs::is_directory(path_) ? Kind::pictures
            : extension_of(path_) == ".png"                ? Kind::picture
                                                           : Kind::tensors),
      tensor_name_(encodes ? "latents" : "pixels"),
      channels_(encodes ? vae.latent_channels : vae.output_channels) {
  if (kind_ == Kind::tensors ? extension_of(path_) != ".safetensors" : encodes)
    fail("OUT is ", path_, ", but must be a file that ends in .safetensors",
         encodes ? "" : " or .png, or a folder/");
  if (kind_ != Kind::tensors && !fits_png(channels_))
    fail("the model makes ", channels_,
         " channels, but a PNG needs 1 or 3; end OUT in .safetensors");
  make_folders(folder());
  open_nameless_file(folder());
}

fs::path VaeOutput::folder() const {
  return kind_ == Kind::pictures ? path_ : path_.has_parent_path() ? path_.parent_path() : ".";
}

void VaeOutput::require_room_for(const Shape& result) const {
  const int64_t count = result[0] * frames_in(result);
  if (kind_ == Kind::pictures && fs::exists(path_ / frame_name(count)))
    fail<SharedError>("the result has ", count, " pictures, but ", path_,
                      " holds more from before; empty it, or choose another");
  if (kind_ == Kind::picture && count > 1)
    fail<SharedError>(
        "the result has ", count,
        " pictures, but OUT is one PNG; end it in .safetensors, or in / for a folder of them");
}

void VaeOutput::write(const MappedArray& result) const {
  const std::jthread sweeper = result.keep_out_of_memory();
  Shape shape = result.shape();
  const int64_t frames = frames_in(shape), plane = height_of(shape) * shape.back();
  const auto sample = [&, each = shape[1] * frames * plane](int64_t index) {
    return result.floats() + index * each;
  };
  if (kind_ == Kind::tensors) {
    shape[1] = channels_;
    SafetensorsWriter file(path_, {{tensor_name_, shape}});
    for (int64_t index = 0; index < shape[0]; ++index)
      for (int64_t each = 0; each < channels_ * frames; ++each)
        file.write_some({sample(index) + each * plane, static_cast<size_t>(plane)});
    file.commit();
    return;
  }
  for (int64_t index = 0; index < shape[0] * frames; ++index) {
    write_png(kind_ == Kind::picture ? path_ : path_ / frame_name(index),
              sample(index / frames) + index % frames * plane,
              {channels_, height_of(shape), shape.back()}, frames * plane);
  }
}

}  // namespace train
