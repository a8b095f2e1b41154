#include "train/data/idx.hpp"

#include <zlib.h>

#include <algorithm>

namespace train {
namespace {

// zlib passes a file that is not gzipped straight through.
class Input {
 public:
  explicit Input(const fs::path& path) : path_(path), file_(gzopen(path.c_str(), "rb"), gzclose) {
    if (!file_) fail_on_file("open", path);
  }

  // Returns fewer bytes only at the end.
  int64_t read(uint8_t* to, int64_t count) {
    const int got = gzread(file_.get(), to, static_cast<unsigned>(count));
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_ERRNO) fail_on_file("read", path_);
    if (status != Z_OK)
      fail(path_, " is damaged: its gzip data is ", status == Z_BUF_ERROR ? "cut short" : "corrupt",
           "; fetch it again");
    return got;
  }

 private:
  fs::path path_;
  std::unique_ptr<gzFile_s, decltype(&gzclose)> file_;
};

Shape read_shape(Input& input, const fs::path& path) {
  constexpr uint8_t kUnsignedBytes = 0x08;
  constexpr double kMaxBytes = 0x1p33;
  uint8_t word[4];
  if (input.read(word, 4) != 4 || word[0] != 0 || word[1] != 0 || word[3] < 1 || word[3] > 4)
    fail(path, " is not an IDX file of 1 to 4 dimensions, such as train-images-idx3-ubyte.gz");
  if (word[2] != kUnsignedBytes)
    fail(path, " holds IDX type ", int{word[2]}, ", but must hold unsigned bytes, type 8");
  Shape shape(word[3]);
  double bytes = 1;
  for (int64_t& size : shape) {
    if (input.read(word, 4) != 4) fail(path, " is damaged: it ends inside its header");
    for (const uint8_t digit : word) size = size << 8 | digit;
    bytes *= static_cast<double>(size);
  }
  if (bytes == 0 || bytes > kMaxBytes)
    fail(path, " claims the shape ", shape_text(shape), ", but must hold from 1 byte to 8 GiB");
  return shape;
}

}  // namespace

IdxArray read_idx(const fs::path& path) {
  Input input(path);
  IdxArray array{read_shape(input, path), {}};
  const int64_t total = element_count(array.shape);
  // Memory follows what the file really holds, not what its header claims.
  constexpr int64_t kTrusted = int64_t{1} << 28, kBestGzipRatio = 1032;
  constexpr int64_t kPiece = int64_t{1} << 16;
  std::error_code has_no_size;  // as a pipe has none, which is then trusted
  const auto stored =
      static_cast<int64_t>(std::min<uintmax_t>(fs::file_size(path, has_no_size), kTrusted));
  array.values.reserve(std::min({total, kTrusted, stored * kBestGzipRatio}));
  for (int64_t done = 0; done < total; done += kPiece) {
    const int64_t count = std::min(kPiece, total - done);
    array.values.resize(done + count);
    if (const int64_t got = input.read(&array.values[done], count); got != count)
      fail(path, " is cut short: its shape ", shape_text(array.shape), " needs ", total,
           " bytes, but it has ", done + got, "; fetch it again");
  }
  // This also reaches the gzip checksum.
  if (uint8_t extra = 0; input.read(&extra, 1) != 0)
    fail(path, " is damaged: it has more than the ", total, " bytes of its shape ",
         shape_text(array.shape));
  return array;
}

}  // namespace train
