#include "vae/run/spill.hpp"

#include <fcntl.h>

#include <cerrno>
#include <cstring>
#include <system_error>

namespace ht::vae {
namespace {

constexpr size_t kBounceBytes = size_t{32} << 20;

FileDescriptor reserve_in_file(int given, int64_t bytes) {
  const int flags = fcntl(given, F_GETFL);
  if (given <= STDERR_FILENO || flags < 0 || (flags & O_ACCMODE) != O_RDWR ||
      (flags & O_APPEND) != 0)
    refuse("scratch_file is ", given, ", but the plan spills ", bytes,
           " bytes, and needs a file that is open to read and write, without O_APPEND");
  FileDescriptor file(fcntl(given, F_DUPFD_CLOEXEC, 0));
  if (!file) fail_from_errno("duplicate scratch_file");
  // A full disk shows now, and not an hour in. Some file systems cannot reserve.
  if (fallocate(file.get(), 0, 0, bytes) != 0 && errno != EOPNOTSUPP)
    fail(HT_SYSTEM, "could not reserve ", bytes,
         " bytes for the scratch file: ", std::generic_category().message(errno),
         "; put it on another disk, or raise the memory limit");
  return file;
}

}  // namespace

Spill::Spill(const Program& program, int scratch_file, const Stream& main) {
  const int64_t bytes = program.schedule.placement.spill_bytes;
  const ht_device host =
      main.is_gpu() ? ht_device{HT_DEVICE_CUDA_HOST, main.device().index} : main.device();
  const ht_stream_desc on_gpu{.device = main.device()};
  const ht_stream_desc on_cpu{.threads = 1,
                              .shuffle_seed = main.is_gpu() ? 0 : main.desc().shuffle_seed};
  if (program.spill == HT_SPILL_TO_HOST) {
    host_ = program.allocator(host).allocate(bytes);
    side_ = std::make_unique<Stream>(main.is_gpu() ? on_gpu : on_cpu);
    return;
  }
  file_ = reserve_in_file(scratch_file, bytes);
  side_ = std::make_unique<Stream>(on_cpu);
  if (!main.is_gpu()) return;
  host_ = program.allocator(host).allocate(std::min<size_t>(bytes, kBounceBytes));
  bouncer_ = std::make_unique<Stream>(on_gpu);
}

Marker Spill::move(Bytes tile, int64_t offset, bool is_outward, Stream& main) {
  side_->wait(main.record());
  if (file_) {
    side_->launch([=, this] {
      bouncer_ ? move_through_bounce(tile, offset, is_outward)
               : move_with_file(tile, offset, is_outward);
    });
    return side_->record();
  }
  std::byte *to = host_.get() + offset, *from = tile.data();
  if (!is_outward) std::swap(to, from);
  side_->copy(to, from, tile.size());
  return side_->record();
}

void Spill::wait(Stream& main, const Marker& copy) {
  main.is_gpu() && !copy.is_on_gpu() ? copy.sync() : main.wait(copy);
}

void Spill::move_with_file(Bytes host, int64_t offset, bool is_outward) const {
  while (!host.empty()) {
    const ssize_t moved = is_outward ? pwrite(file_.get(), host.data(), host.size(), offset)
                                     : pread(file_.get(), host.data(), host.size(), offset);
    if (moved < 0 && errno == EINTR) continue;
    if (moved < 0) fail_from_errno(is_outward ? "write the scratch file" : "read the scratch file");
    if (moved == 0) fail(HT_SYSTEM, "the scratch file was cut short while it was in use");
    host = host.subspan(moved);
    offset += moved;
  }
}

void Spill::move_through_bounce(Bytes tile, int64_t offset, bool is_outward) const {
  const Blocks pieces{std::ssize(tile), kBounceBytes};
  for (int64_t index = 0; index < pieces.count(); ++index) {
    const Range piece = pieces[index];
    const Bytes bounce(host_.get(), piece.count);
    std::byte* on_gpu = tile.data() + piece.first;
    if (is_outward) copy_now(*bouncer_, bounce.data(), on_gpu, bounce.size());
    move_with_file(bounce, offset + piece.first, is_outward);
    if (!is_outward) copy_now(*bouncer_, on_gpu, bounce.data(), bounce.size());
  }
}

}  // namespace ht::vae
