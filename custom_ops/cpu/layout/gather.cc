#include "cpu/layout/gather.h"

#include "cpu/scratch.h"

namespace qonnx::cpu {
namespace {

constexpr size_t kWidestVector = 64;

}  // namespace

ChannelGather::ChannelGather(Plan plan) : plan_(std::move(plan)), starts_{0} {
  for (const size_t channels : plan_.inputs) {
    const uint8_t* table = plan_.tables + 256 * lookups_.size();
    starts_.push_back(starts_.back() + channels);
    lookups_.emplace_back();
    if (!OnlyClamps(table) || table[0] > 0 || table[255] < 255) {
      lookups_.back().emplace(kernels_, table);
    }
  }
  std::vector<Place> places;
  for (const int64_t source : plan_.sources) {
    const auto channel = static_cast<size_t>(source);
    const size_t input =
        std::upper_bound(starts_.begin(), starts_.end(), channel) - starts_.begin() - 1;
    places.push_back(source < 0 ? Place{kConstant, ~channel}
                                : Place{input, channel - starts_[input]});
  }
  const Place* next = places.data();
  for (const size_t channels : plan_.outputs) {
    moves_.push_back(FindMoves(next, channels));
    next += channels;
  }
  if (plan_.slopes.empty()) return;
  plan_.slopes.resize(places.size() + kWidestVector);
  plan_.offsets.resize(places.size() + kWidestVector);
}

std::vector<ChannelGather::Move> ChannelGather::FindMoves(const Place* places, size_t count) {
  // How many of the places at `from`, `from + step` and so on continue the first.
  const auto run = [&](size_t from, size_t step) {
    size_t length = 0;
    for (size_t i = from; i < count; i += step, ++length) {
      const size_t ahead = places[from].input == kConstant ? 0 : length;
      if (places[i].input != places[from].input) break;
      if (places[i].channel != places[from].channel + ahead) break;
    }
    return length;
  };
  std::vector<Move> moves;
  for (size_t to = 0; to < count;) {
    const size_t pairs = std::min(run(to, 2), run(to + 1, 2));
    if (pairs > 1 && places[to].input != kConstant && places[to + 1].input != kConstant) {
      moves.push_back({places[to], places[to + 1], to, pairs, true});
      to += 2 * pairs;
    } else {
      moves.push_back({places[to], {}, to, run(to, 1), false});
      to += moves.back().count;
    }
  }
  return moves;
}

void ChannelGather::Run(const Context& context, const uint8_t* const* x, uint8_t* const* y,
                        size_t pixels) const {
  constexpr size_t kBlockBytes = 8 << 10, kBlocksOfTask = 8;
  const size_t block = DivideUp(kBlockBytes, std::max(starts_.back(), plan_.sources.size()));
  context.ForBlocks(pixels, block * kBlocksOfTask, [&](size_t begin, size_t end) {
    for (; begin < end; begin += block) RunBlock(x, y, begin, std::min(block, end - begin));
  });
}

void ChannelGather::RunBlock(const uint8_t* const* x, uint8_t* const* y, size_t first,
                             size_t pixels) const {
  uint8_t* const mapped = Scratch(kStageRows, {pixels, starts_.back()});
  const auto source = [&](Place place) {
    const size_t i = place.input, channels = plan_.inputs[i];
    const uint8_t* codes = lookups_[i] ? mapped + starts_[i] * pixels : x[i] + first * channels;
    return Source{codes + place.channel, channels};
  };
  for (size_t i = 0; i < lookups_.size(); ++i) {
    if (!lookups_[i]) continue;
    const size_t channels = plan_.inputs[i];
    (*lookups_[i])(x[i] + first * channels, mapped + starts_[i] * pixels, pixels * channels);
  }
  for (size_t i = 0, done = 0; i < moves_.size(); done += plan_.outputs[i++]) {
    const size_t channels = plan_.outputs[i];
    uint8_t* const result = y[i] + first * channels;
    uint8_t* const gathered = plan_.slopes.empty()
                                  ? result
                                  : Scratch(kStageRows + 1, {pixels * channels + kWidestVector});
    for (const Move& move : moves_[i]) {
      const Destination to{gathered + move.to, channels};
      if (move.first.input == kConstant) {
        for (size_t pixel = 0; pixel < pixels; ++pixel) {
          std::fill_n(to.data + pixel * channels, move.count, uint8_t(move.first.channel));
        }
      } else if (move.is_zipped) {
        layout_.zip(source(move.first), source(move.second), to, move.count, pixels);
      } else {
        layout_.copy(source(move.first), to, move.count, pixels);
      }
    }
    if (plan_.slopes.empty()) continue;
    layout_.lines(gathered, result, channels, pixels,
                  {&plan_.slopes[done], &plan_.offsets[done], plan_.least, plan_.most});
  }
}

}  // namespace qonnx::cpu
