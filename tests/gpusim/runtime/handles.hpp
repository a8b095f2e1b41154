// The objects behind one kind of handle. No address is used twice, so a stale handle never names a
// newer object by chance.
#pragma once

#include <deque>
#include <set>

#include "tests/gpusim/base/fault.hpp"

namespace gpusim {

template <class Object>
class Handles {
 public:
  explicit Handles(const char* noun) : noun_(noun) {}

  Object* make(Object object) { return *live_.insert(&all_.emplace_back(std::move(object))).first; }
  Object& find(Object* handle) const {
    if (!live_.contains(handle))
      stop(text("stale handle: ", noun_, " that is destroyed, or never was"));
    return *handle;
  }
  // The object stays, and the caller may empty it.
  Object& destroy(Object* handle) {
    Object& object = find(handle);
    live_.erase(handle);
    return object;
  }

 private:
  const char* noun_;
  std::deque<Object> all_;
  std::set<Object*> live_;
};

}  // namespace gpusim
