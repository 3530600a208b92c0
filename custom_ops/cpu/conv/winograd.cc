// F(2x2, 3x3) takes 16 products for 4 outputs, and F(4x4, 3x3) takes 36 for 16, where the direct
// way takes 9 for each. Their weight transforms have fractions, so we scale them to whole numbers.
// All sums are then exact modulo 2^32, and the true sum times that scale. Dividing is exact as long
// as the true sum fits the bits that the scale's powers of two leave, which Choose checks.
#include "cpu/conv/winograd.h"

namespace qonnx::cpu {
namespace {

size_t SideOf(WinogradForm form) { return form == kFour ? 4 : 2; }
size_t PositionsOf(WinogradForm form) { return form == kFour ? 36 : 16; }

// 2G and 24G. The last row of 24G would overflow int16, so it leaves a factor of 4 to the outputs.
constexpr int16_t kTwoG[4][3] = {{2, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 2}};
constexpr int16_t kFourG[6][3] = {{6, 0, 0}, {-4, -4, -4}, {-4, 4, -4},
                                  {1, 2, 4}, {1, -2, 4},   {0, 0, 6}};

void Mix(const int16_t (&g)[3], const int16_t* from, size_t step, size_t count, int16_t* to) {
  const int16_t a = g[0], b = g[1], c = g[2];
  for (size_t i = 0; i < count; ++i) {
    to[i] = static_cast<int16_t>(a * from[i] + b * from[step + i] + c * from[2 * step + i]);
  }
}

}  // namespace

bool Winograd::Suits(const DenseLayer& layer) {
  constexpr size_t kLeastInputs = 8;
  const auto is_plain = [](const Window& w) { return w.kernel == 3 && w.stride * w.dilation == 1; };
  return is_plain(layer.vertical) && is_plain(layer.horizontal) &&
         layer.panels.inputs() >= kLeastInputs;
}

// A transformed code is a sum of four. A transformed weight is a sum of nine, which seldom agree.
int Winograd::LargestForBytes() const {
  constexpr int kLargestWeight = 16;
  return layer_.gemm.has_quads && layer_.channels.largest_weight() <= kLargestWeight ? 63 : 0;
}

// So many pixels' transformed inputs stay in the second cache.
size_t Winograd::ChunkPixels() const {
  constexpr size_t kCodes = 56 << 10;
  return std::clamp<size_t>(kCodes / layer_.inputs, 256, 448);
}

std::optional<WinogradForm> Winograd::Choose(size_t rows, size_t columns, int largest_code,
                                             bool allows_bytes) const {
  const GemmConfig& gemm = layer_.gemm;
  const size_t vectors = layer_.panels.vectors(), depth = layer_.panels.inputs();
  const float fetches = DivideUp(rows * columns, ChunkPixels());
  const bool is_small = LargestForBytes() && largest_code <= LargestForBytes();
  const Packing quads = is_small && gemm.quads_saturate ? kShortQuads : kQuads;
  const auto products = [&](size_t count, size_t runs, Packing packing) {
    const size_t steps = runs * DivideUp(depth, packing == kPairs ? 2 : 4) * vectors;
    return steps * (count * gemm.step_cost[packing] + fetches * layer_.FetchCost(steps));
  };
  // The estimates are rough, and the direct way needs the least memory.
  constexpr float kMargin = 0.88f;
  const bool has_quads = gemm.has_quads && layer_.channels.weights_fit_bytes();
  float least = products(rows * columns, 9, has_quads ? quads : kPairs) * kMargin;
  std::optional<WinogradForm> best;
  for (const WinogradForm form : {kTwoOnBytes, kTwo, kFour}) {
    const bool on_bytes = form == kTwoOnBytes;
    if (on_bytes && !(is_small && allows_bytes)) continue;
    if (form == kFour && !layer_.channels.weights_fit_bytes()) continue;
    if (255 * layer_.channels.largest_sum() >> (form == kFour ? 25 : 29)) continue;
    const size_t tiles = DivideUp(rows, SideOf(form)) * DivideUp(columns, SideOf(form));
    const size_t input_vectors = DivideUp(layer_.inputs, gemm.lanes * (on_bytes ? 4 : 2));
    const float transforms = (input_vectors + vectors) * (form == kFour ? 6.0f : 5.0f);
    // Transformed bytes are larger, and so their sums leave 16 bits more often.
    const float widening = on_bytes && quads == kShortQuads ? 1.25f : 1;
    const float cost = products(tiles, PositionsOf(form), on_bytes ? quads : kPairs) * widening +
                       tiles * PositionsOf(form) * transforms;
    if (cost < least) least = cost, best = form;
  }
  return best;
}

Cuts Winograd::CutsFor(const Geometry& geometry, size_t cost) const {
  const size_t rows = ChunkPixels() / (16 * DivideUp(geometry.columns.output, 4)) * 4;
  // Parts that run apart would each transform a band of several chunks anew.
  return {std::max<size_t>(rows, 4), 4, rows ? layer_.panels.size() : 1, cost};
}

const Winograd::Weights& Winograd::Transformed(WinogradForm form) const {
  return weights_[form].Get([&] {
    const size_t size = SideOf(form) + 2, depth = layer_.panels.inputs();
    const size_t outputs = layer_.outputs + layer_.gemm.lanes;
    const auto* g = form == kFour ? kFourG : kTwoG;
    std::vector<int16_t> taps(9 * depth), column(3 * depth);
    std::vector<Outlier> outliers;
    std::vector<int32_t> sums(form == kTwoOnBytes ? PositionsOf(form) * outputs : 0);
    const auto read = [&](const Panel& panel, size_t channel, int16_t* to, size_t stride) {
      for (size_t tap = 0; tap < 9; ++tap) {
        layer_.panels.ReadTap(panel, channel, tap, &taps[tap * depth]);
      }
      // Positions run down the columns of a tile.
      for (size_t j = 0; j < size; ++j) {
        for (size_t i = 0; i < 3; ++i) {
          Mix(g[j], &taps[3 * i * depth], depth, depth, &column[i * depth]);
        }
        for (size_t i = 0; i < size; ++i) {
          Mix(g[i], column.data(), depth, depth, to + (j * size + i) * stride);
        }
      }
      for (size_t position = 0; form == kTwoOnBytes && position < size * size; ++position) {
        int16_t* run = to + position * stride;
        int32_t sum = 0;
        for (size_t input = 0; input < depth; ++input) {
          const int weight = run[input], kept = std::clamp(weight, -128, 127);
          if (kept != weight) outliers.push_back({channel, position, input, weight - kept});
          sum += weight, run[input] = static_cast<int16_t>(kept);
        }
        sums[position * outputs + channel] = sum;
      }
    };
    PackedWeights packed(layer_.gemm, layer_.panels, form == kTwoOnBytes ? kQuads : kPairs,
                         size * size, depth, read);
    return Weights{std::move(packed), std::move(outliers), std::move(sums)};
  });
}

bool Winograd::Run(const Band& band, int largest_code) const {
  const size_t rows = band.rows.size(), columns = band.geometry.columns.output;
  // By the whole image, so that its last band needs no packing of its own.
  const size_t height = band.geometry.rows.output;
  std::optional<WinogradForm> form = Choose(height, columns, largest_code);
  std::optional<Method> method = Method{kPairs, 0};
  if (form == kTwoOnBytes) {
    const Weights& weights = Transformed(kTwoOnBytes);
    method = weights.packed.MethodFor(4 * largest_code);
    // An outlier takes as long as some hundred other weights.
    if (!method || weights.outliers.size() * 100 > layer_.outputs * layer_.panels.inputs()) {
      form = Choose(height, columns, largest_code, false), method = Method{kPairs, 0};
    }
  }
  if (!form) return false;

  const Weights& weights = Transformed(*form);
  const bool on_bytes = form == kTwoOnBytes;
  const size_t side = SideOf(*form), down = DivideUp(rows, side), across = DivideUp(columns, side);
  const size_t tiles = down * across, chunks = DivideUp(tiles * side * side, ChunkPixels());
  const size_t per_chunk = DivideUp(tiles, chunks), width = across * side + 2;
  WinogradInput input{};
  input.x = on_bytes ? layer_.Padded<uint8_t>(band, down * side + 2, width)
                     : layer_.Padded<int16_t>(band, down * side + 2, width);
  input.pixel_bytes = layer_.inputs * (on_bytes ? 1 : sizeof(int16_t));
  input.line_bytes = width * input.pixel_bytes, input.tiles_across = across;
  input.offset = on_bytes ? static_cast<uint8_t>(2 * largest_code) : 0;
  // An odd count of cache lines, so that the planes fall into different sets of the cache.
  input.plane_bytes = ((DivideUp(per_chunk * input.pixel_bytes, 64) + 1) | 1) * 64;
  // A float result is turned into planes panel by panel, and so needs all its tiles at once.
  if (!layer_.table) input.plane_bytes *= chunks;
  const size_t step = layer_.table ? per_chunk : tiles;
  input.planes = Scratch(kTransformed, {PositionsOf(*form), input.plane_bytes});
  for (; input.first_tile < tiles; input.first_tile += step) {
    input.tiles = std::min(step, tiles - input.first_tile);
    if (!band.is_prepared || step < tiles) layer_.conv.winograd_input[*form](input);
    for (size_t part = band.parts.first; part < band.parts.end; ++part) {
      layer_.Compute(band, layer_.panels[part], [&](const Results& results) {
        WinogradOutput output{nullptr, 0, 0, 0, 0, across, rows, columns, results};
        Multiply(*form, weights, *method, input, layer_.panels[part], output);
      });
    }
  }
  return true;
}

void Winograd::Multiply(WinogradForm form, const Weights& weights, Method method,
                        const WinogradInput& input, const Panel& panel,
                        WinogradOutput& output) const {
  constexpr size_t kMostTiles = 30, kMostPanel = 64, kOnlySums = 5;
  const size_t per_block = DivideUp(input.tiles, DivideUp(input.tiles, kMostTiles));
  const size_t positions = PositionsOf(form), element = form == kTwoOnBytes ? 1 : sizeof(int16_t);
  output.tile_size = panel.vectors * layer_.gemm.lanes;
  output.plane_size = (DivideUp(per_block * output.tile_size, 16) | 1) * 16;
  int32_t* const products = Scratch<int32_t>(kProducts, {positions, output.plane_size});
  output.planes = products;
  int32_t bias[kMostPanel] = {};
  GemmBlock block{};
  block.rows = {nullptr, 0, input.pixel_bytes,         input.tiles, 0, 1, 0,
                1,       0, weights.packed.run_bytes()};
  block.short_bytes = method.short_bytes;
  block.results.bias = bias, block.results.channels = panel.channels;
  block.results.stride = output.tile_size;
  const auto outliers_from = [&](size_t channel) {
    return std::partition_point(weights.outliers.begin(), weights.outliers.end(),
                                [&](const Outlier& each) { return each.channel < channel; });
  };
  const auto first_outlier = outliers_from(panel.first_channel);
  const auto end_outlier = outliers_from(panel.first_channel + panel.channels);

  for (size_t first = 0; first < input.tiles; first += per_block) {
    output.first_tile = input.first_tile + first;
    output.tiles = block.rows.count = std::min(per_block, input.tiles - first);
    const uint8_t* x = input.planes + first * input.pixel_bytes + panel.first_input * element;
    for (size_t position = 0; position < positions; ++position) {
      if (form == kTwoOnBytes) {
        // This takes the inputs' offset out again. One position has no differences, and so none.
        const int32_t offset = position == kOnlySums ? 0 : input.offset;
        const int32_t* sums = &weights.sums[position * (weights.sums.size() / 16)];
        for (size_t c = 0; c < panel.channels; ++c) {
          bias[c] = -offset * sums[panel.first_channel + c];
        }
      }
      block.rows.first = x + position * input.plane_bytes;
      block.weights = weights.packed.From(panel, position);
      block.results.sums = products + position * output.plane_size;
      layer_.gemm.multiply[method.packing](block);
    }
    for (auto each = first_outlier; each != end_outlier; ++each) {
      int32_t* to =
          products + each->position * output.plane_size + each->channel - panel.first_channel;
      const uint8_t* from = x + each->position * input.plane_bytes + each->input;
      for (size_t tile = 0; tile < output.tiles; ++tile) {
        to[tile * output.tile_size] += each->excess * from[tile * input.pixel_bytes];
      }
    }
    layer_.conv.winograd_output[form](output);
  }
}

}  // namespace qonnx::cpu
