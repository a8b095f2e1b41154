#include "train/vae/mapped_array.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

namespace train {

MappedArray::MappedArray(const fs::path& folder, Shape shape, ht_dtype dtype)
    : shape_(std::move(shape)), dtype_(dtype) {
  const File file = open_nameless_file(folder);
  const int64_t size = std::max<int64_t>(bytes(), 1);
  // Without room of its own, a full disk would end the program with a signal.
  errno = posix_fallocate(fileno(file.get()), 0, size);
  void* address =
      errno != 0 ? MAP_FAILED
                 : mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fileno(file.get()), 0);
  if (address == MAP_FAILED)
    fail_on_file(concat("take ", size, " bytes for a temporary file in"), folder);
  madvise(address, size, MADV_RANDOM);  // or each touch would map megabytes
  data_.reset(static_cast<std::byte*>(address), [size](std::byte* start) { munmap(start, size); });
}

ht_tensor MappedArray::tensor() const {
  return {data(), {HT_DEVICE_CPU, 0}, static_cast<int32_t>(shape_.size()), dtype_, shape_.data()};
}

std::jthread MappedArray::keep_out_of_memory() const {
  return std::jthread([data = data_, size = bytes()](const std::stop_token& stop) {
    do {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      madvise(data.get(), size, MADV_DONTNEED);
    } while (!stop.stop_requested());
  });
}

}  // namespace train
