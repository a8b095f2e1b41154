// Carries out a schedule.
#include "vae/run/tape.hpp"

#include <unordered_map>
#include <utility>

#include "comm/algorithms.hpp"
#include "comm/job.hpp"
#include "vae/run/arguments.hpp"
#include "vae/run/checkpoint.hpp"

namespace ht::vae {
namespace {

constexpr size_t kStepsAhead = 32;

class Runner {
 public:
  Runner(Tape& tape, const ht_vae_args& args, Bindings bindings, Stream& stream)
      : tape_(tape),
        program_(*tape.program),
        schedule_(program_.schedule),
        stream_(stream),
        bindings_(std::move(bindings)),
        scratch_(program_.scratch_in(tape.block.get())),
        bench_(schedule_.graph, schedule_.tiling, bindings_, stream, &stream, scratch_),
        checkpoints_(program_, args, bindings_, stream) {
    program_.bind_head(tape.block.get(), bindings_);
  }

  // After a failure, queued work must not outlive the memory that it uses.
  ~Runner() {
    stream_.sync_quietly();
    if (tape_.spill) tape_.spill->sync_quietly();
  }
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  // Each reports its progress within a part of the whole call's.
  void forward(double share) {
    checkpoints_.require_same_inputs();
    map(Formula::fill, {}, bindings_.input_sums);
    map(Formula::fill, {}, bindings_.output_sums);
    for (size_t index = 0; index < bindings_.vectors.size(); ++index)
      if (bindings_.vectors[index])
        map(Formula::copy, {bindings_.weights[index]}, bindings_.vectors[index]);
    run_until(schedule_.steps.forward_count, 0, share, true);
  }

  void backward(double start) {
    checkpoints_.require_same_output_gradient();
    for (const View& gradient : bindings_.gradients)
      if (gradient) map(Formula::fill, {}, gradient);
    run_until(schedule_.steps.all.size(), start, 1 - start, false);
    if (program_.group) add_up_gradients(*program_.group);
    stream_.record().sync();
  }

 private:
  void map(Formula formula, std::vector<View> inputs, const View& output) {
    launch_on(stream_, Elementwise{formula, std::move(inputs), output});
  }

  void run_until(size_t end, double start, double share, bool checks_values) {
    for (size_t& index = tape_.next_step; index < end; ++index) {
      const Step& step = schedule_.steps.all[index];
      // Work that waits in a CPU's queue takes memory too.
      if (index % kStepsAhead == 0 && !stream_.is_gpu())
        std::exchange(behind_, stream_.record()).sync();
      start_stays(index);
      const auto uses = schedule_.steps.uses_of(step);
      for (const Use& use : uses)
        if (const auto load = loads_.extract(use.tile)) Spill::wait(stream_, load.mapped());
      switch (step.kind) {
        case Step::Kind::compute: compute(step, uses); break;
        case Step::Kind::exchange: exchange(step, uses); break;
        case Step::Kind::checkpoint:
          checkpoints_.pass(start + share * step.done, checks_values);
          break;
      }
      for (const Use& use : uses)
        if (const int64_t offset = schedule_.placement.spill_offsets[use.tile];
            use.writes && offset >= 0)
          stores_.emplace(tape_.places[use.tile]->last,
                          tape_.spill->store(all_of(use.tile), offset, stream_));
      // Their memory is the next step's to take.
      for (auto store = stores_.begin(); store != stores_.end() && store->first == index;
           store = stores_.erase(store))
        Spill::wait(stream_, store->second);
    }
    if (tape_.spill) tape_.spill->record().sync();
  }

  void start_stays(size_t step) {
    const std::vector<Stay>& stays = schedule_.placement.stays;
    for (size_t& index = tape_.next_stay;
         index < stays.size() && static_cast<size_t>(stays[index].first) == step; ++index) {
      const int32_t tile = stays[index].tile;
      tape_.places[tile] = &stays[index];
      if (stays[index].is_loaded)
        loads_[tile] =
            tape_.spill->load(all_of(tile), schedule_.placement.spill_offsets[tile], stream_);
    }
  }

  Bytes rows_of(int32_t index, Range rows) const {
    const Tile& tile = schedule_.steps.tiles[index];
    const int64_t row = schedule_.graph[tile.value].extent.row_bytes();
    std::byte* start = scratch_.data() + scratch_.size() + tape_.places[index]->offset;
    return {start + (rows.first - tile.band.rows.first) * row,
            static_cast<size_t>(rows.count * row)};
  }
  Bytes all_of(int32_t tile) const { return rows_of(tile, schedule_.steps.tiles[tile].band.rows); }

  void compute(const Step& step, std::span<const Use> uses) {
    const auto find = [&](Value value, Band band) {
      for (const Use& use : uses) {
        const Tile& tile = schedule_.steps.tiles[use.tile];
        if (tile.value == value && tile.band.frame == band.frame &&
            tile.band.rows.first <= band.rows.first && band.rows.end() <= tile.band.rows.end())
          return band_view(rows_of(use.tile, band.rows).data(), schedule_.graph[value].extent,
                           band.rows.count);
      }
      fail(HT_INTERNAL, "a step of the VAE reads rows that its schedule does not list");
    };
    const bool writes = is_stored(schedule_.graph[step.value].role);
    bench_.compute(step.value, step.sample, step.band,
                   writes ? find(step.value, step.band) : View{}, find);
  }

  void exchange(const Step& step, std::span<const Use> uses) {
    Traffic traffic;
    std::vector<Bytes> outputs;
    for (const Use& use : uses) {
      const Bytes rows = rows_of(use.tile, use.rows);
      (use.writes ? traffic.receives : traffic.sends).push_back({use.peer, rows});
      if (use.writes) outputs.push_back(rows);
    }
    Signature signature{concat("the rows of layer ", step.value, " in ", program_.matter),
                        schedule_.steps.digest};
    program_.group->enqueue(stream_, std::move(signature), std::move(outputs),
                            [traffic](Channel& channel) { channel.exchange(traffic); });
  }

  void add_up_gradients(const Group& group) {
    Signature signature{"the weights' gradients in " + program_.matter};
    std::vector<Split> splits;
    std::vector<Bytes> outputs;
    for (const View& gradient : bindings_.gradients) {
      if (!gradient) continue;
      splits.push_back(Split::in_place(DType::f32, gradient.data,
                                       Partition::even(gradient.elements(), group.size()),
                                       group.rank()));
      outputs.push_back(splits.back().all());
      for (int dim = 0; dim < gradient.rank; ++dim)
        if (gradient.shape[dim] > 1)
          signature.digest = add_to_digest(signature.digest, gradient.strides[dim]);
    }
    if (splits.empty()) return;
    group.enqueue(stream_, std::move(signature), std::move(outputs), [splits](Channel& channel) {
      reduce_to_owners(channel, splits, {.kind = HT_REDUCE_SUM, .to_all = true});
    });
  }

  Tape& tape_;
  const Program& program_;
  const Schedule& schedule_;
  Stream& stream_;
  Bindings bindings_;
  Bytes scratch_;
  Workbench bench_;
  Checkpoints checkpoints_;
  Marker behind_;
  std::unordered_map<int32_t, Marker> loads_;  // by tile
  std::multimap<size_t, Marker> stores_;       // by the last step of the tile's stay
};

// The other ranks would wait for one that stopped alone.
template <class Body>
void or_fail_the_job(const Program& program, const Body& body) {
  try {
    body();
  } catch (const AgreedError&) {
    throw;
  } catch (const std::exception& error) {
    if (program.group) program.group->job().abort(error.what());
    throw;
  }
}

std::unique_ptr<Tape> start_tape(const std::shared_ptr<const Program>& program,
                                 const ht_vae_args& args, const Stream& stream) {
  auto tape = std::make_unique<Tape>();
  tape->program = program;
  or_fail_the_job(*program, [&] {
    if (program->schedule.placement.spill_bytes > 0)
      tape->spill.emplace(*program, args.scratch_file, stream);
    tape->block = program->allocator(stream.device()).allocate(program->block_bytes());
    tape->places.resize(program->schedule.steps.tiles.size());
  });
  return tape;
}

// The job fails before the runner waits for its streams, which may be waiting for other ranks.
template <class Body>
void run(Tape& tape, const ht_vae_args& args, Bindings bindings, Stream& stream, const Body& body) {
  std::optional<Runner> runner;
  or_fail_the_job(*tape.program,
                  [&] { body(runner.emplace(tape, args, std::move(bindings), stream)); });
}

}  // namespace

std::unique_ptr<Tape> run_forward(const std::shared_ptr<const Program>& program,
                                  const ht_vae_args& args, Stream& stream) {
  program->require_like_planned(stream);
  Bindings bindings = bind_arguments(*program, args, stream, false);
  auto tape = start_tape(program, args, stream);
  run(*tape, args, std::move(bindings), stream, [](Runner& runner) { runner.forward(1); });
  return tape;
}

void run_backward(const std::shared_ptr<const Program>& program, const ht_vae_args& args,
                  Tape* tape, Stream& stream) {
  program->require_like_planned(stream);
  Bindings bindings = bind_arguments(*program, args, stream, true);
  if (tape != nullptr && (tape->program != program || tape->is_spent))
    refuse("the tape ", tape->is_spent ? "has served already" : "is another plan's",
           "; pass none, and forward runs again");
  const std::unique_ptr<Tape> own = tape == nullptr ? start_tape(program, args, stream) : nullptr;
  if (own) tape = own.get();
  tape->is_spent = true;
  constexpr double kForwardShare = 1.0 / 3;
  run(*tape, args, std::move(bindings), stream, [&](Runner& runner) {
    if (own) runner.forward(kForwardShare);
    runner.backward(own ? kForwardShare : 0);
  });
}

}  // namespace ht::vae
