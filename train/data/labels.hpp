// Numbers for the samples' labels, or else for their folders.
#pragma once

#include "train/data/listing.hpp"

namespace train {

struct Labelling {
  std::vector<int64_t> labels;       // one each, or none
  std::vector<std::string> classes;  // if labels have names
};

// Held-out samples take the classes of the training ones.
Labelling number_labels(const std::vector<Sample>& samples, bool are_required,
                        const std::vector<std::string>* training_classes);

}  // namespace train
