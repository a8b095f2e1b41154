// Entry points of group.h.
#include "capi/handles.hpp"
#include "comm/control/launcher.hpp"
#include "comm/job.hpp"
#include "runtime/sized_struct.hpp"

using ht::guard;
using ht::required;

namespace {

ht::Job& job_of(const ht_group* group) { return required(group, "group").job(); }

}  // namespace

ht_status ht_launcher_read(ht_launcher_info* launcher) {
  return guard(__func__, [&] { ht::write_struct(ht::read_launcher(), launcher, "launcher"); });
}

ht_status ht_group_create(const ht_group_desc* desc, ht_group** group) {
  return guard(__func__, [&] {
    ht_group*& result = required(group, "group");
    result = new ht_group(ht::read_struct(desc, "desc"));
  });
}

ht_status ht_group_subset(const ht_group* parent, const ht_group_subset_desc* desc,
                          ht_group** group) {
  return guard(__func__, [&] {
    ht_group*& result = required(group, "group");
    result = new ht_group(required(parent, "parent"), ht::read_struct(desc, "desc"));
  });
}

ht_status ht_group_destroy(ht_group* group) { return ht::destroy(__func__, group); }

ht_status ht_group_describe(const ht_group* group, ht_group_info* info) {
  return guard(__func__, [&] {
    const ht::Job& job = job_of(group);
    ht::write_struct(ht_group_info{.rank = group->rank(),
                                   .size = group->size(),
                                   .cpu_transport = job.transport_name(false),
                                   .gpu_transport = job.transport_name(true)},
                     info, "info");
  });
}

ht_status ht_group_check(const ht_group* group) {
  return guard(__func__, [&] { job_of(group).failure().throw_if_set(); });
}

ht_status ht_group_abort(ht_group* group, const char* reason) {
  return guard(__func__, [&] { job_of(group).abort(&required(reason, "reason")); });
}

ht_status ht_group_busy(ht_group* group, const char* work) {
  return guard(__func__, [&] {
    ht::Job& job = job_of(group);
    if (work != nullptr && *work == '\0') ht::refuse("work is empty; say what it is, or pass null");
    job.journal().declare(work != nullptr ? work : "");
  });
}

ht_status ht_group_mark(ht_group* group, const char* place) {
  return guard(__func__, [&] { job_of(group).journal().mark(&required(place, "place")); });
}

ht_status ht_group_history(const ht_group* group, char* text, size_t capacity, size_t* bytes) {
  return guard(__func__, [&] {
    ht::Job& job = job_of(group);
    const std::string history = job.journal().history(job.size(), job.failure().is_set());
    required(bytes, "bytes") = history.size();
    if (capacity > 0) history.copy(&required(text, "text"), capacity);
  });
}
