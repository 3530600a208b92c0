#include "cpu/conv/chain.h"

#include <atomic>
#include <cstring>
#include <utility>

namespace qonnx::cpu {
namespace {

constexpr size_t kEnoughTasks = 8;

Geometry Unchanged(size_t rows, size_t columns) { return {{rows, 0, rows}, {columns, 0, columns}}; }

// What this thread's last task left in its scratch memory. A thread mostly gets consecutive tasks,
// and then need not compute again what they share.
struct Progress {
  uint64_t pass;
  size_t next_task;
  // For each stage but the last, the rows of its result that are at hand.
  Range held[kMostStages];
};

// Some consecutive stages, over all images. A task is a band of rows of the last stage's result,
// or if there are few bands and just one stage, some parts of one.
class Pass {
 public:
  Pass(const PointwiseKernels& kernels, const std::unique_ptr<const Stage>* stages, size_t count,
       const ChainJob& job)
      : kernels_(kernels), stages_(stages), count_(count), last_(*stages[count - 1]), job_(job) {
    MergePixels();
    Cut();
  }

  // Whether there are enough bands to keep a few threads busy.
  bool HasManyBands() const { return 2 * job_.images * bands_ >= kEnoughTasks; }

  void Run(const Context& context) {
    static std::atomic<uint64_t> passes{0};
    id_ = ++passes;
    const size_t bands = job_.images * bands_;
    if (job_.means) sums_ = Scratch<uint32_t>(kChannelSums, {bands, last_.outputs});
    context.ForEach(bands * splits_, [&](size_t task) { RunTask(task); });
    if (splits_ > 1 && (last_.table || last_.channel_tables || job_.residual.codes || job_.means)) {
      context.ForEach(bands, [&](size_t band) { Finish(band); });
    }
    if (job_.means) Average();
  }

 private:
  // Where each stage takes one pixel at a time, any run of pixels will do as a band.
  void MergePixels() {
    bool mixes_images = !job_.means;
    for (size_t i = 0; i < count_; ++i) {
      const Stage& stage = *stages_[i];
      const auto is_plain = [](const Window& window, const Extent& extent) {
        return window.kernel * window.stride == 1 && extent.output == extent.input;
      };
      const Geometry& geometry = job_.geometry[i];
      if (!is_plain(stage.vertical, geometry.rows)) return;
      if (!is_plain(stage.horizontal, geometry.columns)) return;
      mixes_images &= !stage.takes_planes && !stage.takes_gate && !stage.gives_planes;
    }
    size_t pixels = job_.geometry[0].InputPixels();
    if (mixes_images) pixels *= std::exchange(job_.images, 1);
    std::fill_n(job_.geometry, count_, Unchanged(pixels, 1));
  }

  void Cut() {
    const Geometry& geometry = job_.geometry[count_ - 1];
    const Cuts cuts = last_.CutsFor(geometry);
    size_t rows = cuts.rows;
    for (size_t i = count_ - 1, stride = 1; i-- > 0;) {
      stride *= stages_[i + 1]->vertical.stride;
      rows = std::max(rows, stages_[i]->CutsFor(job_.geometry[i]).rows / stride);
    }
    const size_t height = geometry.rows.output;
    rows_ = DivideUp(DivideUp(height, DivideUp(height, rows)), cuts.multiple) * cuts.multiple;
    bands_ = DivideUp(height, rows_);
    if (count_ > 1 || HasManyBands()) return;
    constexpr size_t kLeastCost = 12 << 10;
    const size_t bands = job_.images * bands_;
    // One pixel takes as long as several, since it waits for the weights.
    const size_t cost = (std::min(rows_, height) * geometry.columns.output + 3) * cuts.cost;
    splits_ = std::min({DivideUp(kEnoughTasks, bands), cuts.parts, cost / kLeastCost});
    // An even count, for the usual even counts of threads.
    splits_ = std::max<size_t>(1, splits_ - splits_ * bands % 2);
  }

  Range RowsOf(size_t band) const {
    const size_t first = band % bands_ * rows_;
    return {first, std::min(first + rows_, job_.geometry[count_ - 1].rows.output)};
  }

  // Of the first channel of the band's first pixel.
  size_t PlaceOf(size_t band) const {
    const Geometry& geometry = job_.geometry[count_ - 1];
    const size_t pixel = RowsOf(band).first * geometry.columns.output;
    return band / bands_ * geometry.OutputPixels() * last_.outputs +
           pixel * (last_.gives_planes ? 1 : last_.outputs);
  }

  void RunTask(size_t task) const {
    thread_local Progress progress{};
    const bool follows = progress.pass == id_ && progress.next_task == task;
    progress.pass = id_, progress.next_task = task + 1;
    const size_t index = task / splits_, split = task % splits_;
    if (!follows || index % bands_ == 0) std::fill_n(progress.held, count_, Range{});
    Band band{};
    band.rows = RowsOf(index);
    band.parts = {split * last_.parts / splits_, (split + 1) * last_.parts / splits_};
    band.is_prepared = follows && split > 0;
    band.y = static_cast<uint8_t*>(job_.y) + PlaceOf(index) * last_.OutputSize();
    RunStage(count_ - 1, index / bands_, band, rows_, progress);
    if (splits_ == 1) Finish(index);
  }

  // Gets the band's input, and runs it. No band of this stage has more than `most_rows`.
  void RunStage(size_t index, size_t image, Band band, size_t most_rows, Progress& progress) const {
    const Stage& stage = *stages_[index];
    const Geometry& geometry = band.geometry = job_.geometry[index];
    band.x_rows = RowsUnder(stage.vertical, geometry.rows, band.rows);
    band.run_time = job_.run_time;
    if (stage.takes_gate) band.gate = job_.gate + image * stage.inputs;
    if (index > 0) {
      most_rows = std::min(stage.vertical.Reach(most_rows), geometry.rows.input);
      band.x = Provide(index - 1, image, band.x_rows, most_rows, progress);
    } else {
      const size_t pixel = band.x_rows.first * geometry.columns.input;
      const size_t place = image * geometry.InputPixels() * stage.inputs +
                           pixel * (stage.takes_planes ? 1 : stage.inputs);
      band.x = static_cast<const uint8_t*>(job_.x) + place * stage.input_size;
    }
    stage.Run(band);
  }

  // Those rows of a stage's result. Any that the band before also needed are kept.
  const uint8_t* Provide(size_t index, size_t image, Range rows, size_t most_rows,
                         Progress& progress) const {
    const Stage& stage = *stages_[index];
    const size_t line = job_.geometry[index].columns.output * stage.outputs * stage.OutputSize();
    uint8_t* const first = Scratch(kStageRows + index, {most_rows, line});
    const Range held = std::exchange(progress.held[index], rows);
    const size_t kept = std::max(held.end, rows.first) - rows.first;
    if (kept) std::memmove(first, first + (rows.first - held.first) * line, kept * line);
    if (kept == rows.size()) return first;
    Band band{};
    band.rows = {rows.first + kept, rows.end}, band.parts = {0, stage.parts};
    uint8_t* const y = first + kept * line;
    band.y = y;
    RunStage(index, image, band, most_rows, progress);
    ApplyTables(stage, y, band.rows.size() * job_.geometry[index].columns.output);
    return first;
  }

  void ApplyTables(const Stage& stage, uint8_t* y, size_t pixels) const {
    if (stage.table) Lookup(kernels_, stage.table)(y, y, pixels * stage.outputs);
    if (stage.channel_tables) (*stage.channel_tables)(y, pixels);
  }

  // What follows the last stage, on all channels of a band.
  void Finish(size_t band) const {
    if (last_.gives_floats) return;
    const size_t pixels = RowsOf(band).size() * job_.geometry[count_ - 1].columns.output;
    const size_t channels = last_.outputs, count = pixels * channels, place = PlaceOf(band);
    uint8_t* const y = static_cast<uint8_t*>(job_.y) + place;
    ApplyTables(last_, y, pixels);
    if (const Residual& residual = job_.residual; residual.codes) {
      const uint8_t* other = residual.codes + place;
      kernels_.add(residual.is_first ? other : y, residual.is_first ? y : other, y, count,
                   residual.sum);
      Lookup(kernels_, residual.table)(y, y, count);
    }
    if (sums_) kernels_.sum_codes(y, pixels, channels, channels, sums_ + band * channels);
  }

  void Average() const {
    const size_t channels = last_.outputs, pixels = job_.geometry[count_ - 1].OutputPixels();
    for (size_t image = 0; image < job_.images; ++image) {
      uint32_t* const sums = sums_ + image * bands_ * channels;
      for (size_t band = 1; band < bands_; ++band) {
        for (size_t c = 0; c < channels; ++c) sums[c] += sums[band * channels + c];
      }
      kernels_.average_sums(sums, job_.means + image * channels, channels, pixels, job_.average);
    }
    Lookup(kernels_, job_.means_table)(job_.means, job_.means, job_.images * channels);
  }

  const PointwiseKernels& kernels_;
  const std::unique_ptr<const Stage>* const stages_;
  const size_t count_;
  const Stage& last_;
  ChainJob job_;
  // Rows of a band, bands of an image, and tasks of a band.
  size_t rows_, bands_, splits_ = 1;
  uint64_t id_ = 0;
  uint32_t* sums_ = nullptr;
};

}  // namespace

void Chain::Add(const ConvLayer& layer) {
  if (layer.channels_first && stages_.empty()) Add(MakeInterleaver(layer.inputs, nullptr, nullptr));
  convolutions_.push_back(size());
  Add(layer.is_depthwise ? MakeDepthwise(layer) : MakeDense(layer));
  if (layer.steps.count) Add(MakeFloatSteps(layer.outputs, layer.steps));
}

void Chain::Place(size_t layer, const Images& images, ChainJob& job) const {
  const size_t own = convolutions_[layer];
  if (layer == 0) job.geometry[0] = Unchanged(images.rows.input, images.columns.input);
  job.geometry[own] = {images.rows, images.columns};
  job.geometry[own + 1] = Unchanged(images.rows.output, images.columns.output);
}

void Chain::Run(const Context& context, const ChainJob& job) const {
  Pass whole(kernels_, stages_.data(), size(), job);
  if (size() == 1 || whole.HasManyBands()) return whole.Run(context);
  // Images this small stay in the cache anyway. Stage by stage, threads can share them by channels.
  const void* x = job.x;
  for (size_t i = 0; i < size(); ++i) {
    ChainJob single = i + 1 == size() ? job : ChainJob{};
    single.x = x, single.images = job.images, single.gate = job.gate;
    single.run_time = job.run_time;
    single.geometry[0] = job.geometry[i];
    if (i + 1 < size()) {
      x = single.y = Scratch(kStageRows + i, {job.images, job.geometry[i].OutputPixels(),
                                              stages_[i]->outputs, stages_[i]->OutputSize()});
    }
    Pass(kernels_, &stages_[i], 1, single).Run(context);
  }
}

void Convolution::Run(const Context& context, const Images& images, void* y,
                      const Residual& residual) const {
  ChainJob job{};
  job.x = images.data, job.images = images.count, job.y = y, job.residual = residual;
  job.run_time = images.run_time;
  chain_.Place(0, images, job);
  chain_.Run(context, job);
}

}  // namespace qonnx::cpu
